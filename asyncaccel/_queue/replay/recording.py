"""Collecting a queue's calls into a graph."""

from __future__ import annotations

import copy
from types import TracebackType
from typing import Any, Self

from ..._backend import MARKER, Device
from ..._errors import ClosedError, Error
from ..._native import check_real
from ..._task import Executor, Group, HostCall, Operation, Task, futures, graph
from ..._task.handle import Handle
from ..._task.progress_thread import progress_thread
from .. import ordering
from ..ordering import Conflicts, Order, footprint_of
from .dot import to_dot
from .nodes import Node, RecordedTask
from .operation import Replay
from .recorded_graph import RecordedGraph

#: A replay inside a recording is written out, so its size has a limit.
_MAX_NESTED_NODES = 100_000
_NO_RESULTS: dict[int, int] = {}


class Graph(Handle):
    """Work that `record` has recorded, for `replay`.

    It keeps its arrays, scalar values and functions until it is closed or collected. As a context
    manager it closes itself.
    """

    def __init__(self, name: str, device: Device) -> None:
        self._name, self._device = name, device
        self._recorded: RecordedGraph | None = None
        self._closed = False

    @property
    def name(self) -> str:
        """The default name of its replays."""
        return self._name

    @property
    def device(self) -> Device:
        """Where it was recorded, and can be replayed."""
        return self._device

    def close(self) -> None:
        """Refuse new replays, and let go of everything once the pending ones end. Never waits."""
        self._closed, self._recorded = True, None
        progress_thread.free_soon()  # a CUDA graph is destroyed off the loop

    def to_dot(self) -> str:
        """The recorded calls and their dependencies, in Graphviz's DOT language."""
        return to_dot(self._name, self._finished().nodes)

    def _finished(self) -> RecordedGraph:
        if self._recorded is not None:
            return self._recorded
        if self._closed:
            raise ClosedError(
                f"graph {self._name!r} is closed, or its `with` block raised; record a new one"
            )
        raise Error(f"graph {self._name!r} is still being recorded; leave its `with` block first")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._recorded is None:
            state = "closed" if self._closed else "being recorded"
        else:
            state = f"{len(self._recorded.nodes)} tasks"
        return f"<Graph {self._name!r} on {self._device}: {state}>"


class Recording:
    """Takes a queue's calls in its stead, and orders them as the queue would."""

    def __init__(
        self, queue: object, description: str, executor: Executor, order: Order[int]
    ) -> None:
        self._queue, self._executor, self._order = queue, executor, order
        self._group = Group(description)
        self._has_ended = False
        self._has_marker = False
        self._nodes: list[Node] = []
        self._awaited: dict[Task[Any], None] = {}
        #: The host arrays that its kernels capture, of which the GPU has copies.
        self.copied: list[Any] = []

    def refuse(self, what: str, cure: str) -> Error:
        return Error(f"{self._group.description} is recording, and {what}; {cure}")

    def add(
        self,
        operation: Operation,
        after: tuple[Task[Any], ...],
        name: str | None,
        keep: object,
        priority: int,
        detached: bool,
        essential: bool,
    ) -> Task[Any]:
        if essential:
            raise self.refuse(f"{operation.label!r} cannot be replayed", "move it out of the block")
        if not operation.replayable:
            raise self.refuse(
                f"this {operation.label} cannot be replayed",
                "a result needs out=, and what has a size or value that is only known later "
                "belongs outside the `with` block",
            )
        if any(graph.info(earlier).group is futures.group for earlier in after):
            raise self.refuse(
                "a future is done only once", "give it to queue.replay as after= instead"
            )
        task = graph.recorded_task(RecordedTask, operation, self._group, name)
        footprint = footprint_of(operation)
        if operation.outside_order is not None:
            keep = keep, operation.outside_order.comm()
        with graph.lock:
            if self._has_ended:
                raise Error(
                    f"the recording of {self._group.description} ended during this call; "
                    "let no other thread submit to a queue while it records"
                )
            for earlier in after:
                if graph.info(earlier).group is not self._group:
                    check_real(earlier)
            if isinstance(operation, Replay):
                self._check_size(operation)
            for observer in graph.observers:
                observer.recording(task, self._queue, detached, after)
            self._has_marker |= operation.follows_all
            self._awaited.update((t, None) for t in after if not isinstance(t, RecordedTask))
            before = {t.position for t in after if isinstance(t, RecordedTask)}
            positions = (*sorted(before.union(self._order.earlier(operation, footprint))),)
            work, results = operation, _NO_RESULTS
            if isinstance(operation, Replay):
                work, positions = self._write_out(operation, positions)
            elif isinstance(operation, HostCall):
                work, results = _without_recorded_tasks(operation)
            task.position = len(self._nodes)
            if not detached:
                self._order.add(task.position, operation, footprint, False)
            origin = graph.info(task).origin
            self._nodes.append(Node(work, task.name, positions, results, priority, keep, origin))
            graph.release_arguments(task)  # the program may keep the task, but not its arrays
        return task

    def _check_size(self, replay: Replay) -> None:
        if (size := replay.times * len(replay.recorded.nodes)) > _MAX_NESTED_NODES:
            raise ValueError(
                f"a replay inside a recording is copied into it, and times={replay.times} would "
                f"make {size:,} tasks, more than {_MAX_NESTED_NODES:,}; replay it outside"
            )

    def _write_out(
        self, replay: Replay, before: tuple[int, ...]
    ) -> tuple[Operation, tuple[int, ...]]:
        """Copy all passes in, and give a marker for their end with the nodes that it follows."""
        inner = replay.recorded.nodes
        followed = {earlier for node in inner for earlier in node.earlier}
        last = [position for position in range(len(inner)) if position not in followed]
        for number in range(replay.times if inner else 0):
            if number and len(before) > 1:
                self._nodes.append(Node(MARKER, "end of pass", before, {}, 0, None, None))
                before = (len(self._nodes) - 1,)
            start = len(self._nodes)
            for node in inner:
                earlier = tuple(start + position for position in node.earlier) or before
                results = {place: start + source for place, source in node.results.items()}
                self._nodes.append(node._replace(earlier=earlier, results=results))
            before = tuple(start + position for position in last)
        return MARKER, before

    def check_copies(self) -> None:
        if not self.copied:
            return
        readers: Conflicts[int] = Conflicts()
        readers.add(0, ordering.footprint(self.copied, ()))
        for node in self._nodes:
            if readers.earlier(ordering.footprint((), node.operation.evident_writes())):
                raise self.refuse(
                    f"{node.name!r} writes a host array that a kernel captures, though the GPU "
                    "copies that only once",
                    "make it a device array, or get it from device.mapped",
                )

    def end(self, target: Graph, *, complete: bool) -> None:
        self._has_ended = True
        if complete and not target._closed:
            awaited = tuple(self._awaited)
            target._recorded = RecordedGraph(
                target.name, self._nodes, awaited, self._has_marker, self._executor
            )
        else:
            target._closed = True


def _without_recorded_tasks(call: HostCall) -> tuple[HostCall, dict[int, int]]:
    results = {k: arg.position for k, arg in enumerate(call.args) if isinstance(arg, RecordedTask)}
    if results:
        call = copy.copy(call)
        call.args = tuple(None if k in results else arg for k, arg in enumerate(call.args))
    return call, results
