"""The race checker's record of a task, and whether one task follows another."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from .._array import region_of
from .._array.regions import Layout, Region, owner_of
from .._task import Operation, Task, graph

_serials = itertools.count()
#: For more tasks than this, one walk over all predecessors is cheaper than a search for each.
_MAX_SEARCHES = 32


class Use(NamedTuple):
    """One array of a task. It does not keep the array alive."""

    region: Region
    writes: bool
    dtype: object
    owner: Callable[[], Any]
    #: A function merely could reach it. Two that share an object need not use all its arrays.
    is_indirect: bool

    def conflicts_with(self, other: Use) -> bool:
        if self.is_indirect and other.is_indirect:
            return False
        if not (self.writes or other.writes) or 0 in self.region[1] or 0 in other.region[1]:
            return False
        return Layout(self.region).overlaps(Layout(other.region))


def uses_of(operation: Operation) -> list[Use]:
    reads, writes = operation.accesses()
    indirect = set(map(id, operation.indirect_arrays()))
    return [
        Use(region_of(each), is_written, _dtype_of(each), owner_of(each), id(each) in indirect)
        for is_written, arrays in ((True, writes), (False, reads))
        for each in arrays
    ]


def _dtype_of(array: object) -> object:
    return getattr(array, "dtype", None)


class _Chain:
    """Tasks that each follow the one before, so that comparing two of them takes no search."""

    __slots__ = ("__weakref__", "last", "shortcuts")

    def __init__(self) -> None:
        self.last = -1
        #: For another chain, (since, until): from the serial `since` on, this one's tasks follow
        #: the other's up to `until`. These are what searches have found.
        self.shortcuts: weakref.WeakKeyDictionary[_Chain, tuple[int, int]] | None = None


class Node:
    __slots__ = (
        "_chain",
        "_origin",
        "earlier",
        "forgetters",
        "group",
        "has_ended",
        "is_detached",
        "is_retired",
        "name",
        "serial",
        "task",
        "uses",
    )

    def __init__(self, task: Task[Any], earlier: list[Node], uses: list[Use]) -> None:
        self.task = weakref.ref(task)
        self.name, self.group = task.name, graph.info(task).group.description
        self._origin = graph.info(task).origin
        self.serial = next(_serials)
        self.earlier, self.uses = earlier, uses
        self.has_ended = self.is_detached = self.is_retired = False
        #: To be called when it is retired.
        self.forgetters: list[Callable[[Node], object]] = []
        open_chains = (node._chain for node in earlier if node._chain.last == node.serial)
        self._chain: _Chain = next(open_chains, None) or _Chain()
        self._chain.last = self.serial

    @property
    def origin(self) -> str:
        return "an unknown line" if self._origin is None else graph.source_line(*self._origin)

    def retire(self) -> None:
        """From now on it precedes everything."""
        for forget in self.forgetters:
            forget(self)
        self.is_retired = True
        self.earlier, self.uses, self.forgetters = [], [], []

    def follows(self, other: Node, visited: set[Node] | None = None) -> bool:
        """Whether it is `other`, or is ordered after it. The `visited` are known not to be."""
        stack, visited = [self], set() if visited is None else visited
        while stack:
            node = stack.pop()
            reached = node._reach_on(other._chain)
            if reached >= other.serial:
                if node is not self:
                    self._note_reach(other._chain, reached)
                return True
            for before in node.earlier:
                if before.serial >= other.serial and before not in visited:
                    visited.add(before)
                    stack.append(before)
        return False

    def _reach_on(self, chain: _Chain) -> int:
        """A serial up to which this is known to follow the tasks of `chain`."""
        if chain is self._chain:
            return self.serial
        if self._chain.shortcuts is None:
            return -1
        since, until = self._chain.shortcuts.get(chain, (0, -1))
        return until if since <= self.serial else -1

    def _note_reach(self, chain: _Chain, until: int) -> None:
        if self._chain.shortcuts is None:
            self._chain.shortcuts = weakref.WeakKeyDictionary()
        self._chain.shortcuts[chain] = (self.serial, until)


def not_followed(rivals: Collection[Node], earlier: Sequence[Node]) -> list[Node]:
    """The rivals that a task after `earlier` would not follow, latest first."""
    direct = set(earlier)
    open_rivals = sorted(set(rivals) - direct, key=lambda node: -node.serial)
    #: For each chain, the serial up to which its tasks are followed.
    reach: dict[_Chain, int] = {}
    if len({rival._chain for rival in open_rivals}) > _MAX_SEARCHES:
        stack, oldest = list(direct), open_rivals[-1].serial
        while stack:
            node = stack.pop()
            reach[node._chain] = max(node.serial, reach.get(node._chain, -1))
            fresh = [each for each in node.earlier if each.serial >= oldest and each not in direct]
            direct.update(fresh)
            stack += fresh
    else:
        for rival in open_rivals:
            visited: set[Node] = set()
            if rival._chain not in reach and any(node.follows(rival, visited) for node in earlier):
                reach[rival._chain] = rival.serial
    return [rival for rival in open_rivals if reach.get(rival._chain, -1) < rival.serial]
