"""From positions in an extent to the indices that the kernel gets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import cgutils, types

from ..extents import LIMIT, Grouped, Listed
from ..signature import Array, Packed, Scalar, Tuple
from . import wraparound
from .emitter import WORD, Emitter, numba_type, word
from .hints import Hint

Visit = Callable[[Any], None]
# Emits a loop that visits `index_at(k)` for each k below `count`: (count, index_at, cold).
Run = Callable[[Any, Callable[[Any], Any], bool], None]


def index_type(extent: Packed) -> Any:
    """The type of the kernel's first argument."""
    assert isinstance(extent, Tuple)
    axes = extent.items[0] if extent.kind is Listed else extent
    if isinstance(axes, Tuple) and axes.kind is tuple and not isinstance(axes.items[0], Scalar):
        return types.UniTuple(types.int64, len(axes.items))
    return types.int64


class IndexSpace(ABC):
    """An extent, read from its words."""

    def __init__(self, emitter: Emitter, extent: Tuple) -> None:
        self.emitter = emitter
        self._is_tuple = isinstance(index_type(extent), types.UniTuple)

    @staticmethod
    def read(emitter: Emitter, extent: Packed, words: Iterator[Any]) -> IndexSpace:
        assert isinstance(extent, Tuple)
        if extent.kind is Grouped:
            return _Groups(emitter, extent, words)
        return (_List if extent.kind is Listed else _Box)(emitter, extent, words)

    @abstractmethod
    def one(self, position: Any, visit: Visit) -> None:
        """Visit what one position stands for, as a GPU thread does."""

    @abstractmethod
    def many(self, begin: Any, end: Any, run: Run) -> None:
        """Cover a non-empty range of positions with simple loops, as a CPU thread does."""

    def _index(self, coordinates: list[Any]) -> Any:
        if self._is_tuple:
            return cgutils.pack_array(self.emitter.builder, coordinates, WORD)
        return coordinates[0]

    def _not_negative(self, index: Any) -> Any:
        """Changes nothing, but tells LLVM that Numba's test for a negative index is needless."""
        return self.emitter.builder.and_(index, word(LIMIT - 1))

    def _table(self, packed: Packed, words: Iterator[Any]) -> Callable[[Any], Any]:
        """A reader for a contiguous array of integers."""
        assert isinstance(packed, Array)
        emitter, dtype = self.emitter, numba_type(packed).dtype
        address, _, _ = emitter.array_parts(packed, words)
        return lambda k: emitter.builder.sext(
            emitter.load(emitter.at(address, k, packed.dtype.itemsize), dtype), WORD
        )


class _Box(IndexSpace):
    def __init__(self, emitter: Emitter, extent: Tuple, words: Iterator[Any]) -> None:
        super().__init__(emitter, extent)
        axes = extent.items if self._is_tuple else (extent,)
        self._axes = [[next(words) for _ in range(axis.words)] for axis in axes]
        self._sizes = [axis[1] for axis in self._axes]

    def _along(self, axis: list[Any], offset: Any) -> Any:
        start, _, *step = axis
        return self.emitter.add(start, self.emitter.builder.mul(offset, *step) if step else offset)

    def one(self, position: Any, visit: Visit) -> None:
        offsets = self.emitter.unravel(position, self._sizes)
        visit(self._index(list(map(self._along, self._axes, offsets))))

    def many(self, begin: Any, end: Any, run: Run) -> None:
        emitter, builder = self.emitter, self.emitter.builder
        if len(self._axes) == 1:
            self._row([], begin, builder.sub(end, begin), run)
            return
        width = self._sizes[-1]
        *outer, column = emitter.unravel(begin, self._sizes)
        counters = [emitter.variable(offset) for offset in outer]
        with emitter.loop(builder.sub(begin, column), end, width, hint=Hint.COLD) as row:
            skipped = builder.sub(begin, emitter.least(row, begin))
            count = builder.sub(emitter.least(width, builder.sub(end, row)), skipped)
            offsets = [builder.load(counter) for counter in counters]
            self._row(list(map(self._along, self._axes, offsets)), skipped, count, run)
            carry = word(1)
            for axis in reversed(range(len(counters))):
                stepped = builder.add(offsets[axis], carry)
                wraps = builder.icmp_signed("==", stepped, self._sizes[axis])
                builder.store(builder.select(wraps, word(0), stepped), counters[axis])
                carry = builder.zext(wraps, WORD)

    def _row(self, outer: list[Any], offset: Any, count: Any, run: Run) -> None:
        emitter, builder, axis = self.emitter, self.emitter.builder, self._axes[-1]

        def anywhere(k: Any) -> Any:
            return self._index([*outer, self._along(axis, emitter.add(offset, k))])

        if len(axis) == 3:
            run(count, anywhere, False)
            return
        margin = wraparound.margin(builder)
        past_margin = builder.sub(self._along(axis, offset), margin)
        head = emitter.least(builder.neg(emitter.least(past_margin, word(0))), count)
        run(head, anywhere, True)
        base = self._not_negative(builder.add(past_margin, head))
        run(
            builder.sub(count, head),
            lambda k: self._index([*outer, emitter.add(emitter.add(base, k), margin)]),
            False,
        )


class _List(IndexSpace):
    def __init__(self, emitter: Emitter, extent: Tuple, words: Iterator[Any]) -> None:
        super().__init__(emitter, extent)
        ids = extent.items[0]
        columns = ids.items if isinstance(ids, Tuple) else (ids,)
        self._columns = [self._table(column, words) for column in columns]

    def _index_at(self, position: Any) -> Any:
        return self._index([column(position) for column in self._columns])

    def one(self, position: Any, visit: Visit) -> None:
        visit(self._index_at(position))

    def many(self, begin: Any, end: Any, run: Run) -> None:
        count = self.emitter.builder.sub(end, begin)
        run(count, lambda k: self._index_at(self.emitter.add(begin, k)), False)


class _Groups(IndexSpace):
    def __init__(self, emitter: Emitter, extent: Tuple, words: Iterator[Any]) -> None:
        super().__init__(emitter, extent)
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

    def one(self, position: Any, visit: Visit) -> None:
        emitter, builder = self.emitter, self.emitter.builder
        start, count = self._span(position)
        with emitter.loop(start, emitter.add(start, count), hint=Hint.COLD) as place:
            index = emitter.variable(place)
            with builder.if_then(builder.not_(self._in_own_order)):
                builder.store(self._ids(place), index)
            visit(self._not_negative(builder.load(index)))

    def many(self, begin: Any, end: Any, run: Run) -> None:
        emitter = self.emitter
        with emitter.loop(begin, end, hint=Hint.COLD) as position:
            start, count = self._span(position)
            with emitter.builder.if_else(self._in_own_order) as (consecutive, listed):
                with consecutive:
                    run(count, lambda k: emitter.add(start, k), False)
                with listed:
                    run(
                        count, lambda k: self._not_negative(self._ids(emitter.add(start, k))), False
                    )
