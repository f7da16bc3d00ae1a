"""Translates PTX into a shared object that runs its kernels on the CPU (see ../kernel_abi.h).

Usage: python3 translate.py OUT.so IN.ptx [MORE.ptx ...]

The inputs are linked as one module. The runtime that every module contains is compiled once and
kept in $CUDASIM_KERNELS, or else beside OUT.so. If OUT ends in .c, the C is written instead.

Blocks run one after another, so a block that waits for a later one of the same grid hangs.
Refused by name: textures and surfaces, tensor-core, cluster, mbarrier and video instructions, 8-bit
floats, vector and 128-bit atomics, alloca, device malloc, grid sync and dynamic parallelism.
"""

from __future__ import annotations

import os
import subprocess
import sys
import zlib
from pathlib import Path

from emit import emit
from parse import parse
from syntax import Unsupported

HERE = Path(__file__).resolve().parent
RUNTIME_SOURCES = [
    HERE / name for name in ("launch.c", "access.c", "warp.c", "services.c", "numeric.c")
]
FLAGS = [
    *("-std=gnu11", "-O1", "-w", "-pipe", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-fno-strict-aliasing", "-fwrapv", "-fno-math-errno"),
    *(f"-I{HERE}", f"-I{HERE.parent}"),
]


def compile_c(source: str, output: Path, *arguments: str) -> None:
    """Compiles to a temporary name first, so that no other process sees half a file."""
    partial = output.with_name(f"{output.name}.{os.getpid()}.partial")
    command = ["cc", *FLAGS, "-o", str(partial), "-x", "c", "-", "-x", "none", *arguments]
    result = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
    if result.returncode:
        partial.unlink(missing_ok=True)
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        raise Unsupported(
            f"cc failed: {next((line for line in lines if 'error' in line), lines[0])}"
        )
    partial.replace(output)


def runtime_object(folder: Path) -> Path:
    inputs = [
        *RUNTIME_SOURCES,
        *sorted(HERE.glob("*.h")),
        HERE.parent / "kernel_abi.h",
        Path(__file__),
    ]
    path = folder / f"runtime-{zlib.crc32(b''.join(p.read_bytes() for p in inputs)):08x}.o"
    if not path.exists():
        compile_c("".join(f'#include "{p.name}"\n' for p in RUNTIME_SOURCES), path, "-c")
    return path


def translate(output: Path, inputs: list[Path]) -> None:
    source = emit(parse([path.read_text("latin-1").rstrip("\0") for path in inputs]))
    if output.suffix == ".c":
        output.write_text(source)
    else:
        runtime = runtime_object(Path(os.environ.get("CUDASIM_KERNELS", output.parent)))
        compile_c(source, output, "-shared", str(runtime), "-lm")


def main(arguments: list[str]) -> str | None:
    if len(arguments) < 2:
        return "usage: translate.py OUT.so IN.ptx [MORE.ptx ...]"
    try:
        translate(Path(arguments[0]).absolute(), [Path(name) for name in arguments[1:]])
    except (Unsupported, OSError) as error:
        return f"cudasim: {error}"
    return None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
