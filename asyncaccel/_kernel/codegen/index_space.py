"""From positions in an extent to the coordinates of the kernel's index."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any

from numba import types

from ..._native import ProofStep
from ..extents import LIMIT, Grouped, Listed
from ..signature import Array, Packed, Scalar, Tuple
from .emitter import WORD, Emitter, word
from .hints import Hint
from .kernel_types import numba_type
from .proofs import Interval, Program

Coordinates = list[Any]
Visit = Callable[[Coordinates], object]
#: Emits a loop that visits `at(k)` for each k below `count`: (count, at, is_row). In a row, only
#: the last coordinate changes, and only in one direction.
Run = Callable[[Any, Callable[[Any], Coordinates], bool], None]


def index_type(extent: Packed) -> Any:
    """The type of the kernel's first argument."""
    assert isinstance(extent, Tuple)
    axes = extent.items[0] if extent.kind is Listed else extent
    if isinstance(axes, Tuple) and axes.kind is tuple and not isinstance(axes.items[0], Scalar):
        return types.UniTuple(types.int64, len(axes.items))
    return types.int64


def box_axes(extent: Packed) -> list[range]:
    """For each axis, where its start, its size and any step are among the extent's words."""
    assert isinstance(extent, Tuple)
    if extent.kind is not tuple:
        return []
    axes = (extent,) if index_type(extent) == types.int64 else extent.items
    ends = accumulate(axis.words for axis in axes)
    return [range(end - axis.words, end) for axis, end in zip(axes, ends, strict=True)]


def box_intervals(program: Program, extent: Packed, first_word: int) -> list[Interval]:
    """What each coordinate lies in, over the whole of a box."""
    intervals = []
    for axis in box_axes(extent):
        start, size, *step = (program.input(first_word + place) for place in axis)
        steps = program.apply(ProofStep.SUBTRACT, size, program.constant(1))
        reach = program.apply(ProofStep.MULTIPLY, steps, *step) if step else steps
        last = program.apply(ProofStep.ADD, start, reach)
        intervals.append(program.between(start, last) if step else (start, last))
    return intervals


class IndexSpace(ABC):
    """An extent, read from its words."""

    #: Those of a box. Other extents have one axis of positions, whose size the launcher gives.
    sizes: list[Any] | None = None

    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter

    @staticmethod
    def read(emitter: Emitter, extent: Packed, words: Iterator[Any]) -> IndexSpace:
        assert isinstance(extent, Tuple)
        if extent.kind is Grouped:
            return _Groups(emitter, extent, words)
        return (_List if extent.kind is Listed else Box)(emitter, extent, words)

    @abstractmethod
    def one(self, offsets: list[Any], visit: Visit) -> None:
        """Visit what one position on each axis stands for, as a GPU thread does."""

    @abstractmethod
    def many(self, begin: Any, end: Any, run: Run) -> None:
        """Cover a non-empty range of flat positions with simple loops, as a CPU thread does."""

    def _not_negative(self, index: Any) -> Any:
        """Changes nothing, but tells LLVM that a test for a negative index is needless."""
        return self.emitter.builder.and_(index, word(LIMIT - 1))

    def _table(self, packed: Packed, words: Iterator[Any]) -> Callable[[Any], Any]:
        """A reader for a contiguous array of integers."""
        assert isinstance(packed, Array)
        emitter, dtype = self.emitter, numba_type(packed).dtype
        address, _, _ = emitter.array_parts(packed, words)
        return lambda k: emitter.builder.sext(
            emitter.load(emitter.at(address, k, packed.dtype.itemsize), dtype), WORD
        )


class Box(IndexSpace):
    sizes: list[Any]

    def __init__(self, emitter: Emitter, extent: Tuple, words: Iterator[Any]) -> None:
        super().__init__(emitter)
        self._axes = [[next(words) for _ in axis] for axis in box_axes(extent)]
        self.sizes = [axis[1] for axis in self._axes]

    def _along(self, axis: list[Any], offset: Any) -> Any:
        start, _, *step = axis
        distance = self.emitter.builder.mul(offset, *step, flags=["nsw"]) if step else offset
        return self.emitter.add(start, distance)

    def at(self, offsets: list[Any]) -> Coordinates:
        return list(map(self._along, self._axes, offsets))

    def one(self, offsets: list[Any], visit: Visit) -> None:
        visit(self.at(offsets))

    def many(self, begin: Any, end: Any, run: Run) -> None:
        emitter, builder = self.emitter, self.emitter.builder
        if len(self._axes) == 1:
            self._row([], begin, builder.sub(end, begin), run)
            return
        width = self.sizes[-1]
        *outer, column = emitter.unravel(begin, self.sizes)
        counters = [emitter.variable(offset) for offset in outer]
        with emitter.loop(builder.sub(begin, column), end, width, hint=Hint.COLD) as row:
            skipped = builder.sub(begin, emitter.least(row, begin))
            count = builder.sub(emitter.least(width, builder.sub(end, row)), skipped)
            offsets = [builder.load(counter) for counter in counters]
            self._row(self.at(offsets), skipped, count, run)
            carry = word(1)
            for axis in reversed(range(len(counters))):
                stepped = builder.add(offsets[axis], carry)
                wraps = builder.icmp_signed("==", stepped, self.sizes[axis])
                builder.store(builder.select(wraps, word(0), stepped), counters[axis])
                carry = builder.zext(wraps, WORD)

    def _row(self, outer: Coordinates, offset: Any, count: Any, run: Run) -> None:
        add = self.emitter.add
        run(count, lambda k: [*outer, self._along(self._axes[-1], add(offset, k))], True)


class _List(IndexSpace):
    def __init__(self, emitter: Emitter, extent: Tuple, words: Iterator[Any]) -> None:
        super().__init__(emitter)
        ids = extent.items[0]
        columns = ids.items if isinstance(ids, Tuple) else (ids,)
        self._columns = [self._table(column, words) for column in columns]

    def _at(self, position: Any) -> Coordinates:
        return [column(position) for column in self._columns]

    def one(self, offsets: list[Any], visit: Visit) -> None:
        visit(self._at(*offsets))

    def many(self, begin: Any, end: Any, run: Run) -> None:
        count = self.emitter.builder.sub(end, begin)
        run(count, lambda k: self._at(self.emitter.add(begin, k)), False)


class _Groups(IndexSpace):
    def __init__(self, emitter: Emitter, extent: Tuple, words: Iterator[Any]) -> None:
        super().__init__(emitter)
        spans, ids = extent.items
        self._spans = self._table(spans, words)
        address, length, stride = (next(words) for _ in range(ids.words))
        self._ids = self._table(ids, iter((address, length, stride)))
        self._in_own_order = emitter.equal(length, 0)

    def _span(self, position: Any) -> tuple[Any, Any]:
        """Where a group starts, and its size."""
        emitter = self.emitter
        row = emitter.add(position, position)
        first, last = self._spans(row), self._spans(emitter.add(row, word(1)))
        return self._not_negative(first), emitter.builder.sub(last, first)

    def one(self, offsets: list[Any], visit: Visit) -> None:
        emitter, builder = self.emitter, self.emitter.builder
        start, count = self._span(*offsets)
        with emitter.loop(start, emitter.add(start, count), hint=Hint.COLD) as place:
            index = emitter.variable(place)
            with builder.if_then(builder.not_(self._in_own_order)):
                builder.store(self._ids(place), index)
            visit([self._not_negative(builder.load(index))])

    def many(self, begin: Any, end: Any, run: Run) -> None:
        emitter = self.emitter
        with emitter.loop(begin, end, hint=Hint.COLD) as position:
            start, count = self._span(position)

            def listed(k: Any) -> Coordinates:
                return [self._not_negative(self._ids(emitter.add(start, k)))]

            with emitter.builder.if_else(self._in_own_order) as (consecutive, scattered):
                with consecutive:
                    run(count, lambda k: [emitter.add(start, k)], True)
                with scattered:
                    run(count, listed, False)
