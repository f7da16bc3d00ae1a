"""The types of packed arguments, read back from the flat signature that `_native.pack` gives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from .._native import C_CONTIGUOUS as C_CONTIGUOUS
from .._native import F_CONTIGUOUS as F_CONTIGUOUS
from .._native import READ_ONLY as READ_ONLY
from .._native import UNALIGNED as UNALIGNED


@dataclass(frozen=True)
class Scalar:
    dtype: np.dtype[Any] | None  # None stands for the value None.
    #: It was an int, a float or the like, and so has no width of its own.
    is_pythons: bool = field(default=False, compare=False, repr=False)

    @property
    def words(self) -> int:
        return 0 if self.dtype is None else -(-self.dtype.itemsize // 8)

    def __str__(self) -> str:
        return str(self.dtype)


@dataclass(frozen=True)
class Array:
    dtype: np.dtype[Any]
    ndim: int
    flags: int

    @property
    def words(self) -> int:
        return 1 + 2 * self.ndim

    def __str__(self) -> str:
        access = "read-only " if self.flags & READ_ONLY else ""
        return f"{access}{self.dtype}[{', '.join(':' * self.ndim)}]"


@dataclass(frozen=True)
class Tuple:
    kind: type
    fields: tuple[str, ...] | None  # Those of a named tuple.
    items: tuple[Packed, ...]

    @property
    def words(self) -> int:
        return sum(item.words for item in self.items)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.items))})"


Packed: TypeAlias = Scalar | Array | Tuple


def parse(signature: tuple[Any, ...]) -> tuple[Packed, ...]:
    """One type for each packed value."""
    rest = iter(signature)
    return tuple(_read(head, rest) for head in rest)


def _read(head: Any, rest: Iterator[Any]) -> Packed:
    if isinstance(head, np.dtype):
        return Array(head, next(rest), next(rest))
    if issubclass(head, tuple):
        items = tuple(_read(next(rest), rest) for _ in range(next(rest)))
        return Tuple(head, getattr(head, "_fields", None), items)
    if head is type(None):
        return Scalar(None)
    return Scalar(
        next(rest) if head is np.void else np.dtype(head), not issubclass(head, np.generic)
    )


def unsupported_dtype(packed: Packed) -> np.dtype[Any] | None:
    """The first dtype in `packed` that kernels cannot compute with, if there is one."""
    if isinstance(packed, Tuple):
        found = (unsupported_dtype(item) for item in packed.items)
        return next((dtype for dtype in found if dtype is not None), None)
    return None if packed.dtype is None or _is_supported(packed.dtype) else packed.dtype


def _is_supported(dtype: np.dtype[Any], floats: str = "efdFD") -> bool:
    if dtype.names is not None:
        return all(_is_supported(dtype[name].base, "fdFD") for name in dtype.names)
    return dtype.isnative and (dtype.kind in "biu" or dtype.char in floats)
