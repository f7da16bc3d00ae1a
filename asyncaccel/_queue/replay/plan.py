"""Cuts a recording into stretches that the device runs by itself, and the steps between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backend import DeviceLane
from ..._backend.stretch import Member, MemberError, Stretch
from ..._task import Operation, Task, graph
from .nodes import Node


class Step(NamedTuple):
    """One task of a pass: a stretch, or else an operation."""

    stretch: Stretch | None
    operation: Operation | None
    #: Its nodes' positions in the recording.
    positions: tuple[int, ...]
    #: The steps that it follows, and for a function those whose results are among its arguments.
    earlier: tuple[int, ...]
    results: dict[int, int]
    priority: int


class _ResultOf(Operation):
    """Gives what a member of a stretch would have given as a task of its own."""

    label = "result"

    def __init__(self, member: Any) -> None:
        self._member = member

    def start(self, task: Task[Any]) -> None:
        graph.finish(task, self._member.result())


class Plan:
    """Building one may block. The nodes' prerequisites must have ended."""

    def __init__(self, nodes: Sequence[Node], lane: DeviceLane) -> None:
        self.steps: list[Step] = []
        self._step_of: dict[int, int] = {}
        on_device = [_make_ready(node, lane) for node in nodes]
        for positions in partition([node.earlier for node in nodes], on_device):
            if on_device[positions[0]]:
                self._add_stretch(nodes, positions, lane)
            else:
                self._add_operation(nodes, positions[0])
            self._step_of.update(dict.fromkeys(positions, len(self.steps) - 1))
        followed = {earlier for step in self.steps for earlier in step.earlier}
        #: The steps that no other follows.
        self.last_steps = [k for k in range(len(self.steps)) if k not in followed]
        #: The stretch, if that is all there is.
        self.whole = self.steps[0].stretch if len(self.steps) == 1 else None

    def _add_stretch(self, nodes: Sequence[Node], positions: list[int], lane: DeviceLane) -> None:
        places = {position: place for place, position in enumerate(positions)}
        members: list[Member] = []
        outside: set[int] = set()
        for node in (nodes[position] for position in positions):
            inside = tuple(places[before] for before in node.earlier if before in places)
            members.append(Member(node.operation, inside, node.priority))
            outside.update(self._step_of[before] for before in node.earlier if before not in places)
        try:
            stretch = lane.backend.stretch(members, lane)
        except MemberError as failure:
            error = _blamed_on(nodes[positions[failure.position]], failure.error)
            raise error from error.__cause__
        priority = min(member.priority for member in members)
        self.steps.append(Step(stretch, None, (*positions,), (*sorted(outside),), {}, priority))

    def _add_operation(self, nodes: Sequence[Node], position: int) -> None:
        node = nodes[position]
        results = {place: self._giving(nodes, source) for place, source in node.results.items()}
        earlier = {self._step_of[before] for before in node.earlier}.union(results.values())
        self.steps.append(
            Step(None, node.operation, (position,), (*sorted(earlier),), results, node.priority)
        )

    def _giving(self, nodes: Sequence[Node], position: int) -> int:
        """A step whose result is that of the node at `position`."""
        step, node = self._step_of[position], nodes[position]
        if self.steps[step].stretch is None:
            return step
        result = _ResultOf(node.operation)
        self.steps.append(Step(None, result, (position,), (step,), {}, node.priority))
        return len(self.steps) - 1


def _make_ready(node: Node, lane: DeviceLane) -> bool:
    try:
        with graph.lock:  # graphs that were recorded into each other share operations
            return lane.backend.make_ready(node.operation)
    except Exception as error:
        _blamed_on(node, error)
        raise


def _blamed_on(node: Node, error: Exception) -> Exception:
    error.add_note(f"raised by {node.describe()}")
    return error


def partition(earlier: Sequence[tuple[int, ...]], on_device: Sequence[bool]) -> list[list[int]]:
    """Groups of positions, each after those that it depends on. A host node is alone in its group.

    Device nodes go together if the same host nodes come before them, and the same after. So no
    node waits for a host node that it did not wait for, nor the other way round: what overlapped
    with a message still does, and no deadlock is added.
    """
    count = len(earlier)
    # Sets of host nodes are bits. They include the node itself, which sets each host node apart.
    own, hosts = [0] * count, 0
    for position in range(count):
        if not on_device[position]:
            own[position], hosts = 1 << hosts, hosts + 1
    before, after = own.copy(), own.copy()
    for position in range(count):
        for other in earlier[position]:
            before[position] |= before[other]
    for position in reversed(range(count)):
        for other in earlier[position]:
            after[other] |= after[position]
    groups: dict[tuple[int, int], list[int]] = {}
    for position in range(count):
        groups.setdefault((before[position], after[position]), []).append(position)

    # Host nodes keep the order of their recording, which is that of their messages. A group comes
    # right after the last host node before it. Among those that share that node, the first set
    # grows or the second shrinks along every edge.
    def rank(key: tuple[int, int]) -> tuple[int, int]:
        return key[0].bit_length(), key[0].bit_count() - key[1].bit_count()

    return [groups[key] for key in sorted(groups, key=rank)]
