"""Compiling an `@aa.kernel` ahead of its first launch."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from .._array import arrays_in
from .._errors import CompileError
from .._kernel import Kernel
from .._task import Operation, Procedure, Steps, Task


class WarmUp(Procedure):
    """Compiles a kernel by making launches of it, which are never started.

    Without an extent it tries the likely kinds of index in turn.
    """

    def __init__(
        self, launch: Callable[..., Operation], name: str, args: tuple[Any, ...], extent: Any
    ) -> None:
        self._name = name
        first, *self._other_extents = _likely_extents(args) if extent is None else [extent]
        self._make = partial(launch, args=args)
        self._first = self._make(first)

    @property
    def label(self) -> str:
        return f"compile {self._name}"

    def steps(self, task: Task[Any]) -> Steps[None]:
        failures: list[CompileError] = []
        for work in self._attempts():
            # Not `yield from`: each task's result is sent back, and a tuple's iterator takes none.
            for prerequisite in work.prerequisites:  # noqa: UP028
                yield prerequisite
            try:
                work.as_work()
            except CompileError as failure:
                failures.append(failure)
            else:
                return
        # The kernel has a mistake, and every attempt failed. With the wrong kind of index it fails
        # at that index's first use, so the failure on the latest line is the one to show.
        raise max(failures, key=lambda failure: vars(failure).get("kernel_line", 0))

    def _attempts(self) -> Iterator[Operation]:
        yield self._first
        yield from map(self._make, self._other_extents)


def returns_a_value(kernel: Kernel) -> bool:
    for before, step in pairwise(dis.get_instructions(kernel.py_func)):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return True
        is_none = before.opname in ("LOAD_CONST", "LOAD_COMMON_CONSTANT") and before.argval is None
        if step.opname == "RETURN_VALUE" and not is_none:
            return True
    return False


def _likely_extents(args: tuple[Any, ...]) -> list[Any]:
    """Tuples as long as the arrays have axes come first: `u[index]` compiles with an int too."""
    ranks = sorted({getattr(array, "ndim", 0) for array in arrays_in(args)} - {0, 1}, reverse=True)
    return [(1,) * rank if rank else 1 for rank in dict.fromkeys([*ranks, 0, 2, 3, 1])]
