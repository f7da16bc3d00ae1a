"""Recorded work on a GPU: a CUDA graph, captured on streams of its own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from sys import is_finalizing

import numpy as np

from ..._errors import DeviceError
from ..._native import RECORD_NODE, RECORD_WORDS, GraphCommand, Template, Work
from ..._task import graph
from ..._task.progress_thread import progress_thread
from ..device_graph import DeviceGraph, GraphNode, NodeError
from .driver import DriverError, api, call, code_of
from .executor import MAX_PENDING_CALLS
from .gpu import Gpu

#: The most of a stream's pending calls that one task may take, and the most passes that it
#: launches.
_CALLS_PER_TASK = MAX_PENDING_CALLS // 4
_LAUNCHES_PER_TASK = 32
#: More branches than this share streams, which adds edges between them. No GPU runs more at once.
_MAX_BRANCHES = 128
#: Another thread's wait for the whole device spoils a capture, whatever its mode.
_CAPTURE_ATTEMPTS = 5


class CudaGraph(DeviceGraph):
    """Building one may block. The nodes' priorities are those of streams."""

    def __init__(self, gpu: Gpu, nodes: Sequence[GraphNode]) -> None:
        # Each node may take the room of a launch in the stream.
        calls = min(sum(node.work.calls for node in nodes), _CALLS_PER_TASK)
        self.most_passes = min(_CALLS_PER_TASK // max(calls, 1), _LAUNCHES_PER_TASK)
        self._gpu, self._nodes, self._can_fail = gpu, nodes, False
        self._commands: list[GraphCommand] = []
        if calls:
            self._can_fail = any(node.work.can_fail() for node in nodes)
            record = gpu.scratch((RECORD_WORDS,), np.dtype(np.int64)) if self._can_fail else None
            address = 0 if record is None else record.data.ptr
            with gpu.current():
                executable = _build(gpu, nodes, address)
            owner = _InUse(executable, (nodes, record))
            self._commands = [GraphCommand(executable.handle, calls, address, owner)]
        self._template = Template("graph launch", self._commands)

    def launch(self, passes: int, priority: int) -> Work:
        if not self._can_fail:
            return Work(self._template, passes)
        failure, scratch = _Failure(self._nodes), [self._gpu.failure_record(1)]
        template = Template("graph launch", self._commands, scratch=scratch, explain=failure)
        return Work(template, passes)

    def culprit(self, launch: Work) -> tuple[int, int | None] | None:
        failure = launch.template.explain
        if isinstance(failure, _Failure) and failure.position is not None:
            return failure.position, None  # all passes ran, as a stream cannot stop
        return None


class _Failure:
    """Explains the record of one launch of a graph, and remembers which node filled it in."""

    def __init__(self, nodes: Sequence[GraphNode]) -> None:
        self._nodes = nodes
        self.position: int | None = None

    def __call__(self, record: tuple[int, ...]) -> BaseException:
        self.position = record[RECORD_NODE]
        explain = self._nodes[self.position].work.template.explain
        assert explain is not None
        return explain(record)


class _InUse:
    """Keeps the memory and modules that a graph refers to, and has it destroyed off the loop."""

    def __init__(self, executable: _Executable, used: object) -> None:
        self._executable, self._used = executable, used
        self._discard = progress_thread.deferred_frees.append

    def __del__(self) -> None:
        self._discard(self._executable)


class _Executable:
    """Destroys its graph when it is dropped, which may block."""

    def __init__(self, gpu: Gpu, handle: int) -> None:
        self._gpu, self.handle, self._generation = gpu, handle, graph.generation()

    def __del__(self) -> None:
        # Neither an exiting interpreter nor a forked child may call the driver.
        if not is_finalizing() and not graph.is_closed() and self._generation == graph.generation():
            with suppress(DeviceError), self._gpu.current():
                api.cuGraphExecDestroy(self.handle)


def _build(gpu: Gpu, nodes: Sequence[GraphNode], record: int) -> _Executable:
    for _ in range(_CAPTURE_ATTEMPTS - 1):
        try:
            return _build_once(gpu, nodes, record)
        except (NodeError, DriverError) as error:
            cause = error.error if isinstance(error, NodeError) else error
            if code_of(cause) != api.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
                raise
    return _build_once(gpu, nodes, record)


def _build_once(gpu: Gpu, nodes: Sequence[GraphNode], record: int) -> _Executable:
    with ExitStack() as cleanup:
        capture = _Capture(cleanup, record)
        captured = capture.run(nodes)
        cleanup.callback(api.cuGraphDestroy, captured)
        # Otherwise all nodes have the priority of the stream that the graph is launched on.
        own_priorities = api.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY
        flags = own_priorities if len({node.priority for node in nodes}) > 1 else 0
        executable = _Executable(gpu, int(call(api.cuGraphInstantiate, captured, flags)))
        # This spares the first launch the upload, which it would do on the submitting thread.
        call(api.cuGraphUpload, executable.handle, capture.origin)
        if record:
            call(api.cuMemsetD32Async, record, 0, 2 * RECORD_WORDS, capture.origin)
        call(api.cuStreamSynchronize, capture.origin)
        return executable


class _Capture:
    """Lays a graph out on streams. A node goes on behind one that it follows, or else forks."""

    def __init__(self, cleanup: ExitStack, record: int) -> None:
        self._cleanup, self._record = cleanup, record
        self.origin = self._new_stream(0)
        #: For each priority, the streams and the last node of each; the least recent comes first.
        self._branches: defaultdict[int, dict[int, int]] = defaultdict(dict)
        #: For each node so far, its stream and the event after it.
        self._placed: list[tuple[int, int]] = []

    def run(self, nodes: Sequence[GraphNode]) -> int:
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        call(api.cuStreamBeginCapture, self.origin, relaxed)
        try:
            self._add_all(nodes)
        except BaseException:
            with suppress(DeviceError):
                api.cuGraphDestroy(call(api.cuStreamEndCapture, self.origin))
            raise
        return int(call(api.cuStreamEndCapture, self.origin))

    def _add_all(self, nodes: Sequence[GraphNode]) -> None:
        fork = self._mark(self.origin)
        for position, (work, earlier, priority) in enumerate(nodes):
            stream = self._branch_for(position, earlier, priority, fork)
            for other, event in (self._placed[before] for before in earlier):
                if other != stream:
                    call(api.cuStreamWaitEvent, stream, event, 0)
            try:
                work.enqueue(stream, self._record, position)
            except Exception as error:
                raise NodeError(position, error) from None
            self._placed.append((stream, self._mark(stream)))
        for branches in self._branches.values():
            for last in branches.values():
                call(api.cuStreamWaitEvent, self.origin, self._placed[last][1], 0)

    def _branch_for(self, position: int, earlier: tuple[int, ...], priority: int, fork: int) -> int:
        branches = self._branches[priority]
        for before in reversed(earlier):
            stream = self._placed[before][0]
            if branches.get(stream) == before:
                break
        else:
            if len(branches) < _MAX_BRANCHES:
                stream = self._new_stream(priority)
                call(api.cuStreamWaitEvent, stream, fork, 0)
            else:
                stream = next(iter(branches))
        branches.pop(stream, None)
        branches[stream] = position
        return stream

    def _new_stream(self, priority: int) -> int:
        flags = api.CUstream_flags.CU_STREAM_NON_BLOCKING
        stream = int(call(api.cuStreamCreateWithPriority, flags, priority))
        self._cleanup.callback(api.cuStreamDestroy, stream)
        return stream

    def _mark(self, stream: int) -> int:
        event = int(call(api.cuEventCreate, api.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self._cleanup.callback(api.cuEventDestroy, event)
        call(api.cuEventRecord, event, stream)
        return event
