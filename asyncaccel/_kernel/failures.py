"""From the record that a failing kernel leaves to its exception.

A record is `RECORD_WORDS` integers, the same on every device. Two of them number the entries of
tables that the compiler made: the line, and the cause. Further ones hold what only the run knew.
"""

from __future__ import annotations

import pickle
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._native import RECORD_NODE, RECORD_WORDS
from .._task.failure import add_note

#: Each counts from 1, and a record whose line is 0 is blank.
LINE, CAUSE = 0, 1
FIRST_DETAIL = RECORD_NODE + 1
#: Raised in Numba's own code, or with objects as arguments. The detail leads to its description.
NUMBAS_CAUSE = -1
MAX_DETAILS = RECORD_WORDS - FIRST_DETAIL

Record: TypeAlias = Sequence[int]


class Line(NamedTuple):
    function: str
    file: str
    number: int


class OutOfBounds(NamedTuple):
    """The details are the index, and as much of the shape as fits."""

    array: str
    axis: int
    ndim: int
    is_signed: bool

    def message(self, details: Iterator[int]) -> str:
        index = next(details) % 2**64 if not self.is_signed else next(details)
        sizes = [str(size) for _, size in zip(range(self.ndim), details, strict=False)]
        shape = ", ".join(sizes + ["..."] * (len(sizes) < self.ndim)) + "," * (self.ndim == 1)
        return (
            f"index {index} is out of bounds for axis {self.axis} of {self.array}, "
            f"which has shape ({shape})"
        )


@dataclass(frozen=True)
class Detail:
    """Stands among an exception's arguments for a number that was computed: the next detail."""

    dtype: str


@dataclass(frozen=True)
class Text:
    """Stands for an f-string of such numbers."""

    parts: tuple[Any, ...]


class Raised(NamedTuple):
    module: str
    qualname: str
    args: tuple[Any, ...]


Cause: TypeAlias = OutOfBounds | Raised
#: Numba's description of an exception: its class, or None for a bare `raise`, and its arguments.
Described: TypeAlias = tuple[type[BaseException] | None, tuple[Any, ...]]


@dataclass
class FailureTables:
    lines: list[Line] = field(default_factory=list)
    causes: list[Cause] = field(default_factory=list)

    def exception(
        self,
        record: Record,
        classes: dict[tuple[str, str], type[BaseException]],
        describe: Callable[[int], Described],
    ) -> BaseException:
        """`classes` are those that the kernel captures, which their names might not lead to."""
        line = self.lines[record[LINE] - 1]
        cause = None if record[CAUSE] == NUMBAS_CAUSE else self.causes[record[CAUSE] - 1]
        details = iter(record[FIRST_DETAIL:])
        error: BaseException
        try:
            if isinstance(cause, OutOfBounds):
                place = f'in {line.function}, file "{line.file}", line {line.number}'
                return IndexError(f"{cause.message(details)}, {place}")
            if isinstance(cause, Raised):
                kind = classes.get(cause[:2]) or pkgutil.resolve_name("{}:{}".format(*cause))
                error = kind(*_filled_in(cause.args, details))
            elif detail := next(details):
                given, args = describe(detail)
                kind = given or RuntimeError
                # A class of `__main__` is pickled by value, and comes back as a mere lookalike.
                error = classes.get((kind.__module__, kind.__qualname__), kind)(*args)
            else:
                error = RuntimeError("the kernel failed inside Numba's runtime")
        except Exception as unbuildable:
            error = unbuildable
        add_note(error, 'Raised in {}, file "{}", line {}'.format(*line))
        return error


def _filled_in(value: Any, details: Iterator[int]) -> Any:
    if isinstance(value, Detail):
        dtype = np.dtype(value.dtype)
        words = np.array([next(details) for _ in range(-(-dtype.itemsize // 8))], np.int64)
        return words.view(dtype)[0].item()
    if isinstance(value, Text):
        return "".join(map(str, _filled_in(value.parts, details)))
    return tuple(_filled_in(item, details) for item in value) if type(value) is tuple else value


def unpickled(description: bytes) -> Described:
    kind, args, _ = pickle.loads(description)
    return kind, args
