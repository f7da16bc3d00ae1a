"""The disk cache of compiled code.

An entry is named by a digest of all that went into it and appears by an atomic rename, so any
number of processes can share the folder without locks. The cache is only ever a shortcut: an
entry that is damaged, or a folder that cannot be written, costs a compilation and nothing more.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import pickle
import re
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .spec import KernelSpec

_TOOLS = ("numba", "llvmlite", "numpy", "nvidia_nvvm", "nvidia_cuda_nvcc")
_CHECKSUM_BYTES = 32
#: Past this size the entries that were used longest ago are deleted, down to three quarters of it.
MAX_BYTES = 256 << 20
#: An entry or a draft of one. The folder may be the user's own, with other files in it.
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]{16})?")

_building = threading.Lock()  # Costs nothing: Numba compiles one function at a time anyway.


class Artefact(NamedTuple):
    """Object code or PTX, with the facts that its loader needs."""

    code: bytes
    facts: Any
    portable: bool = True  # False if it holds addresses, or code that its key does not cover.


def key_for(spec: KernelSpec, *context: object) -> str | None:
    """The name of `spec` when compiled in `context`, or None if it must not be cached."""
    if spec.source.digest is None:
        return None
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    types = (spec.leading, spec.arguments, spec.captured, spec.constants, spec.along)
    return key_of(spec.source.digest, types, context, settings, _toolchain())


def key_of(*parts: object) -> str:
    """The name of what follows from `parts` alone."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def fetch(key: str | None, build: Callable[[], Artefact]) -> Artefact:
    """The cached artefact, or else the one that `build` gives, which is then stored."""
    path = None if key is None else _folder() / key
    if path and (artefact := _read(path)):
        return artefact
    with _building:
        if path and (artefact := _read(path)):  # Another thread has just built the same.
            return artefact
        artefact = build()
        if path and artefact.portable:
            _write(path, artefact)
    return artefact


def _folder() -> Path:
    if chosen := os.environ.get("ASYNCACCEL_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "asyncaccel")


def _read(path: Path) -> Artefact | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if hashlib.sha256(payload).digest() != checksum:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return Artefact(*pickle.loads(payload))


def _write(path: Path, artefact: Artefact) -> None:
    payload = pickle.dumps((artefact.code, artefact.facts))
    draft = path.with_suffix(f".{os.urandom(8).hex()}")
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(payload).digest() + payload)
        draft.replace(path)
        _evict(path.parent)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def _evict(folder: Path) -> None:
    entries = []
    for name in filter(_OURS.fullmatch, os.listdir(folder)):
        with contextlib.suppress(FileNotFoundError):  # Another process is evicting too.
            status = os.stat(folder / name)
            entries.append((status.st_mtime_ns, max(status.st_size, 512 * status.st_blocks), name))
    total = sum(size for _, size, _ in entries)
    if total > MAX_BYTES:
        for _, size, name in sorted(entries):
            if total > MAX_BYTES * 3 // 4:
                (folder / name).unlink(missing_ok=True)
                total -= size


@functools.cache
def _toolchain() -> str:
    """A digest of this package's version and compiler, and of the versions of those it builds on.

    Versions are read from folder names: importing Numba to ask would cost more than a hit saves.
    """
    here = os.path.dirname(__file__)
    facts: list[object] = [sys.version, Path(here, os.pardir, "__init__.py").read_bytes()]
    for folder in (here, os.path.join(here, "codegen")):
        sources = (entry for entry in os.scandir(folder) if entry.name.endswith(".py"))
        facts += sorted(
            (each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in sources
        )
    specs = map(importlib.util.find_spec, ("numba", "llvmlite", "numpy"))
    origins = [found.origin for found in specs if found and found.origin]
    facts += (os.stat(origin).st_mtime_ns for origin in origins)
    for folder in sorted({os.path.dirname(os.path.dirname(origin)) for origin in origins}):
        facts += sorted(name for name in os.listdir(folder) if name.startswith(_TOOLS))
    return hashlib.sha256(repr(facts).encode()).hexdigest()
