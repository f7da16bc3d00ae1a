"""Cuts a recording into segments: graphs that the device runs by itself, and what is between."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._backend.device_graph import DeviceGraph, GraphNode, NodeError
from ..._native import Work
from ..._task import Executor, Operation, Task, graph
from ..._task.protocols import Linked
from .nodes import Node


class Segment(NamedTuple):
    """One task of a pass: a device's graph, or else an operation."""

    device_graph: DeviceGraph | None
    operation: Operation | None
    #: Its nodes' positions in the recording.
    positions: tuple[int, ...]
    #: The segments that it follows, and for a function those whose results are among its arguments.
    earlier: tuple[int, ...]
    results: dict[int, int]
    priority: int


class _ResultOf(Operation):
    """Gives what a node of a device's graph would have given as a task of its own."""

    label = "result"

    def __init__(self, work: Work) -> None:
        self._work = work

    def start(self, task: Task[Any]) -> None:
        graph.finish(task, self._work.result())


class ReplayPlan:
    """Building one may block. The nodes' prerequisites must have ended."""

    def __init__(self, nodes: Sequence[Node], executor: Executor) -> None:
        self.segments: list[Segment] = []
        self._segment_of: dict[int, int] = {}
        self._works = [_as_work(node) for node in nodes]
        on_device = [work is not None for work in self._works]
        for positions in partition([node.earlier for node in nodes], on_device):
            if on_device[positions[0]]:
                self._add_device_graph(nodes, positions, executor)
            else:
                self._add_operation(nodes, positions[0])
            self._segment_of.update(dict.fromkeys(positions, len(self.segments) - 1))
        followed = {earlier for segment in self.segments for earlier in segment.earlier}
        #: The segments that no other follows.
        self.last_segments = [k for k in range(len(self.segments)) if k not in followed]
        #: The device's graph, if that is all there is.
        self.whole = self.segments[0].device_graph if len(self.segments) == 1 else None
        #: All as one job, if it is CPU work and communication that one thread can go through.
        self.linked = self._link(nodes) if getattr(executor, "width", 0) == 1 else None

    def _link(self, nodes: Sequence[Node]) -> Linked | None:
        order = next(filter(None, (node.operation.outside_order for node in nodes)), None)
        with graph.lock:
            operations = [
                work or node.operation.as_program()
                for node, work in zip(nodes, self._works, strict=True)
            ]
        ready = [operation for operation in operations if operation is not None]
        if order is None or len(ready) < len(nodes):
            return None
        return order.link("replay", ready, [node.earlier for node in nodes])

    def _add_device_graph(
        self, nodes: Sequence[Node], positions: list[int], executor: Executor
    ) -> None:
        places = {position: place for place, position in enumerate(positions)}
        inside_nodes: list[GraphNode] = []
        outside: set[int] = set()
        for position in positions:
            node = nodes[position]
            inside = tuple(places[before] for before in node.earlier if before in places)
            inside_nodes.append(GraphNode(self._work_at(position), inside, node.priority))
            outside.update(
                self._segment_of[before] for before in node.earlier if before not in places
            )
        try:
            built = executor.backend.device_graph(inside_nodes, executor)
        except NodeError as failure:
            error = _blamed_on(nodes[positions[failure.position]], failure.error)
            raise error from error.__cause__
        priority = min(each.priority for each in inside_nodes)
        self.segments.append(Segment(built, None, (*positions,), (*sorted(outside),), {}, priority))

    def _add_operation(self, nodes: Sequence[Node], position: int) -> None:
        node = nodes[position]
        results = {place: self._giving(nodes, source) for place, source in node.results.items()}
        earlier = {self._segment_of[before] for before in node.earlier}.union(results.values())
        self.segments.append(
            Segment(None, node.operation, (position,), (*sorted(earlier),), results, node.priority)
        )

    def _giving(self, nodes: Sequence[Node], position: int) -> int:
        """A segment whose result is that of the node at `position`."""
        segment, node = self._segment_of[position], nodes[position]
        if self.segments[segment].device_graph is None:
            return segment
        result = _ResultOf(self._work_at(position))
        self.segments.append(Segment(None, result, (position,), (segment,), {}, node.priority))
        return len(self.segments) - 1

    def _work_at(self, position: int) -> Work:
        work = self._works[position]
        assert work is not None
        return work


def _as_work(node: Node) -> Work | None:
    try:
        with graph.lock:  # graphs that were recorded into each other share operations
            return node.operation.as_work()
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
