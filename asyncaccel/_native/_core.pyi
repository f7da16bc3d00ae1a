# Only the types: the .pxi files beside this one say what each name means.

import enum
import logging
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from types import CodeType
from typing import Any, Self, TypeVar, final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._array.regions import Region
from .._errors import Error
from .._task import After, Observer, Task
from .._task.protocols import GroupListener, OutsideOrder

_T = TypeVar("_T")
_AnyTask = TypeVar("_AnyTask", bound=Task[Any])
_Tasks = tuple[Task[Any], ...]

def getenv(name: str) -> str | None: ...
def reset_after_fork() -> None: ...

# ---- lock.pxi ----

@final
class GraphLock:
    def acquire(self, seconds: float = -1) -> bool: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...
    def is_held(self) -> bool: ...

lock: GraphLock

def release(held: object) -> None: ...
def after_unlock(call: Callable[[], object]) -> None: ...
def defer_signals() -> None: ...
def restore_signals() -> None: ...
def interrupts() -> int: ...

# ---- operation.pxi ----

class Withdrawal(enum.IntEnum):
    TOO_LATE = 0
    PARTLY = 1
    WHOLLY = 2

class Operation:
    on_device: bool
    runs_after_failure: bool
    external: bool
    cancellable: bool
    is_message: bool
    is_communication: bool
    is_copy: bool
    replayable: bool
    follows_all: bool
    precedes_all: bool
    has_unknown_accesses: bool
    is_thread_bound: bool
    prerequisites: _Tasks
    guard: GuardState | None
    @property
    def outside_order(self) -> OutsideOrder | None: ...
    def as_program(self) -> Operation | None: ...
    def failed(self, task: Task[Any], error: BaseException) -> None: ...
    @property
    def label(self) -> str: ...
    def start(self, task: Task[Any]) -> None: ...
    def withdraw(self, task: Task[Any], reason: str, abandon: bool) -> Withdrawal: ...
    def accesses(self) -> tuple[Sequence[Any], Sequence[Any]]: ...
    def indirect_arrays(self) -> Sequence[Any]: ...
    def holders(self) -> Sequence[Any]: ...
    def new_arrays(self) -> Sequence[Any]: ...
    def evident_writes(self) -> Sequence[Any]: ...
    def task_arguments(self) -> Sequence[Task[Any]]: ...
    def result_arrays(self) -> Sequence[Any]: ...
    def operands(self) -> Sequence[Any]: ...
    def as_work(self) -> Work | None: ...
    def joins(self) -> Sequence[Task[Any] | Group]: ...
    def bytes_moved(self, task: Task[Any]) -> int: ...
    def waits_for(self, task: Task[Any]) -> str | None: ...
    def needs_this_thread(self, task: Task[Any], forever: bool) -> str | None: ...
    def submitted(self, task: Task[Any]) -> None: ...
    def ended_early(self, task: Task[Any]) -> None: ...
    def lost_last_waiter(self, task: Task[Any]) -> None: ...

# ---- failure.pxi ----

log: logging.Logger
unseen_failures: weakref.WeakSet[Failure]
watching_reports: list[Report]

def add_note(error: BaseException, note: str) -> None: ...

class Report:
    @property
    def unseen(self) -> dict[Failure, BaseException]: ...
    def add(self, failure: Failure, error: BaseException) -> None: ...
    def raise_first(self) -> None: ...

@final
class Failure:
    @property
    def error(self) -> BaseException: ...
    @property
    def culprit(self) -> str: ...
    @property
    def seen(self) -> bool: ...
    def __init__(self, error: BaseException, culprit: str, *, seen: bool = False) -> None: ...
    def see(self) -> None: ...
    def log_if_unseen(self) -> None: ...

# ---- task.pxi ----

class State(enum.IntEnum):
    HELD = 0
    STARTED = 1
    SUSPENDED = 2
    ISSUED = 3
    SETTLED = 4

class TaskState: ...

class Group(Report):
    description: str
    rank: int | None
    acts_for: Task[Any] | None
    listener: GroupListener | None
    def __init__(self, description: str, *, internal: bool = False) -> None: ...
    def unfinished_since(self, serial: int) -> list[Task[Any]]: ...
    @property
    def internal(self) -> bool: ...
    @property
    def submitted(self) -> int: ...
    @property
    def pending(self) -> int: ...
    @property
    def held(self) -> int: ...
    @property
    def failed(self) -> int: ...
    @property
    def unfinished(self) -> list[Task[Any]]: ...
    @property
    def oldest(self) -> Task[Any] | None: ...

@final
class TaskInfo:
    @property
    def operation(self) -> Operation: ...
    @property
    def group(self) -> Group: ...
    @property
    def executor(self) -> Executor | None: ...
    @property
    def state(self) -> State: ...
    @property
    def is_resolved(self) -> bool: ...
    @property
    def is_essential(self) -> bool: ...
    @property
    def is_detached(self) -> bool: ...
    @property
    def is_on_device(self) -> bool: ...
    @property
    def may_wait_for_peer(self) -> bool: ...
    @property
    def waits_for_room(self) -> bool: ...
    @property
    def value(self) -> Any: ...
    @property
    def failure(self) -> Failure | None: ...
    @property
    def blocking_failure(self) -> Failure | None: ...
    @property
    def ordered_after(self) -> _Tasks: ...
    @property
    def dependencies(self) -> _Tasks: ...
    @property
    def predecessors(self) -> _Tasks: ...
    @property
    def followers(self) -> _Tasks: ...
    @property
    def waiters(self) -> tuple[Callable[[], object], ...]: ...
    @property
    def priority(self) -> int: ...
    @property
    def serial(self) -> int: ...
    @property
    def origin(self) -> tuple[CodeType, int] | None: ...
    @property
    def is_timed(self) -> bool: ...
    @property
    def times(self) -> tuple[float, float] | None: ...
    @property
    def noticed_end(self) -> float: ...

def configure(task_type: type, directory: str, rank: ContextVar[int | None], /) -> None: ...
def new_task(
    operation: Operation,
    group: Group,
    executor: Executor | None = None,
    name: str | None = None,
    timed: bool = False,
    keep: object = None,
    *,
    origin: tuple[CodeType, int] | None = None,
    priority: int = 0,
    essential: bool = False,
) -> Task[Any]: ...
def recorded_task(
    kind: type[_AnyTask], operation: Operation, group: Group, name: str | None
) -> _AnyTask: ...
def source_line(code: CodeType, offset: int) -> str: ...
def name_of(task: Task[Any]) -> str: ...
def describe(task: Task[Any]) -> str: ...
def check_real(task: Task[Any]) -> None: ...
def unresolved(tasks: _Tasks) -> list[Task[Any]]: ...
def first_failed(tasks: _Tasks) -> Task[Any] | None: ...
def info(task: Task[Any]) -> TaskInfo: ...

# ---- graph.pxi ----

busy: dict[Group, None]
thread_bound: dict[Task[Any], None]
observers: list[Observer]

def generation() -> int: ...
def submissions() -> int: ...
def inherited(what: str) -> Error: ...
def call_when_busy(call: Callable[[], None] | None) -> None: ...
def is_parked() -> bool: ...
def shut_down() -> None: ...
def is_closed() -> bool: ...
def submit(task: Task[Any], order: _Tasks, after: _Tasks) -> None: ...
def submit_drain(task: Task[Any], group: Group) -> None: ...
def assign(task: Task[Any], executor: Executor, priority: int | None = None) -> None: ...
def measure(task: Task[Any]) -> None: ...
def follow(task: Task[Any], order: _Tasks) -> None: ...
def note_steps(task: Task[Any], steps: _Tasks) -> None: ...
def restart_as(task: Task[Any], operation: Operation, after: _Tasks, keep: object) -> None: ...
def replace_with(task: Task[Any], heir: Task[Any]) -> None: ...
def suspend(task: Task[Any], until: Task[Any], resume: Callable[[], None]) -> None: ...
def issued_predecessors(task: Task[Any]) -> _Tasks: ...
def finish(task: Task[Any], value: object = None) -> None: ...
def release_arguments(task: Task[Any]) -> None: ...
def fail(task: Task[Any], error: BaseException) -> None: ...
def fail_with(task: Task[Any], failure: Failure, error: BaseException) -> None: ...
def skip_started(task: Task[Any], failure: Failure) -> None: ...
def withdraw(tasks: Iterable[Task[Any]], reason: str, *, abandon: bool = False) -> int: ...
def add_waiter(task: Task[Any], wake: Callable[[], object]) -> bool: ...
def remove_waiter(task: Task[Any], wake: Callable[[], object], *, cancelled: bool) -> None: ...
def is_needed(task: Task[Any], apart_from: Container[Task[Any]] = ()) -> bool: ...
def is_done(task: Task[Any]) -> bool: ...
def exception_of(task: Task[Any]) -> BaseException | None: ...
def result_of(task: Task[_T]) -> _T: ...

# ---- progress.pxi ----

def progress() -> None: ...
def start_polling(poll: Callable[[], bool]) -> None: ...
def stop_polling(poll: Callable[[], bool]) -> None: ...
def poll_delay() -> float | None: ...
def pause_between_polls() -> None: ...
def set_own_cores(cores: int) -> None: ...
def busy_cores() -> int: ...
def notify() -> None: ...
def notifications() -> int: ...
def wakeup_descriptor() -> int: ...
def clear_wakeup() -> None: ...
def wait_for_notification(seen: int, seconds: float) -> None: ...
def spin_on(task: Task[Any]) -> bool: ...
def call_before_polling(call: Callable[[], None] | None) -> None: ...
def end_turn_at(monotonic: float, may_spin: bool = False) -> None: ...

# ---- arrays.pxi ----

C_CONTIGUOUS: int
F_CONTIGUOUS: int
READ_ONLY: int
UNALIGNED: int
UNPOOLED: int

@final
class ArrayRef:
    owner: Any
    device: Any
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    flags: int
    stream: tuple[int, int] | None
    size: int
    region: Region
    def at(self, pointer: int) -> ArrayRef: ...

class ArrayReader: ...

@final
class Declared:
    array: Any
    parts: Sequence[Any]
    writes: bool
    def __init__(self, array: object, parts: Sequence[object], writes: bool) -> None: ...

def register_reader(kind: type, reader: ArrayReader) -> None: ...
def set_array_hooks(*hooks: Callable[..., object]) -> None: ...
def has_buffer(value: object) -> bool: ...
def is_device_array(value: object) -> bool: ...
def array_ref(value: object, role: str = "the argument") -> ArrayRef: ...
def region_of(array: object) -> Region: ...
def check_writable(array: ArrayRef, is_fill: bool = False) -> None: ...
def split_operands(
    operands: Sequence[object], written: Sequence[bool]
) -> tuple[list[Any], list[Any]]: ...
def fill_item(value: object, dtype: DTypeLike | None) -> NDArray[Any]: ...
def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]: ...

# ---- dlpack.pxi ----

@final
class DLPackTensor:
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    code: int
    bits: int
    lanes: int
    is_read_only: bool | None
    def __init__(self, capsule: object) -> None: ...

# ---- template.pxi ----

@final
class Scratch:
    def __init__(
        self, word: int, allocate: Callable[[], object], spares: list[Any] | None = None
    ) -> None: ...

@final
class Conversion:
    def __init__(
        self, source: int, given: np.dtype[Any], word: int, target: np.dtype[Any], what: str
    ) -> None: ...

class Command: ...

@final
class Template:
    reduction: Any
    explain: Callable[[tuple[int, ...]], BaseException] | None
    def __init__(
        self,
        label: str,
        commands: Iterable[Command] = (),
        written: Sequence[bool] | Callable[[], Sequence[bool]] = (),
        *,
        constants: Iterable[tuple[int, bytes]] = (),
        conversions: Iterable[Conversion] = (),
        scratch: Iterable[Scratch] = (),
        decode: Callable[..., object] | None = None,
        reduction: object = None,
        explain: Callable[[tuple[int, ...]], BaseException] | None = None,
        max_count: int = ...,
        build: Callable[[], Template] | None = None,
        prerequisites: _Tasks = (),
        is_copy: bool = False,
        is_fence: bool = False,
        is_cancellable: bool = True,
        is_capturable: bool = True,
        is_reusable: bool = True,
    ) -> None: ...

class Work(Operation):
    template: Template
    calls: int
    count: int
    def __init__(
        self, template: Template, count: int = 1, arrays: Iterable[object] = ()
    ) -> None: ...
    def result(self) -> object: ...
    def can_fail(self) -> bool: ...
    def enqueue(self, stream: int, record: int = 0, node: int = 0) -> None: ...

RECORD_WORDS: int
RECORD_NODE: int

# ---- captures.pxi ----

MISSING: object

@final
class Slot:
    number: int
    kind: type
    is_negative: bool
    def __init__(self, number: int, value: object) -> None: ...

@final
class Watch:
    def __init__(self, holder: object, key: str | None, expected: object) -> None: ...

@final
class Captures:
    source: Any
    is_outdated: bool
    copies: dict[Hashable, HostCopy]
    def __init__(self, source: object, watches: Iterable[Watch], slot_count: int) -> None: ...

@final
class HostCopy:
    original: Any
    array: Any
    upload: Any
    def __init__(self, original: object, array: object, upload: object) -> None: ...

# ---- binder.pxi ----

DST_WORD: int
SRC_WORD: int
LAYOUT_WORD: int
ITEM_WORD: int
INDEX_LIMIT: int

class TaskArgument(TypeError): ...

def pack(
    values: tuple[object, ...], device: Binder | None = None
) -> tuple[tuple[Any, ...], bytes]: ...

@final
class LaunchConfig:
    kernel: Any
    extent: object
    block: object
    grain: int | None
    shared_bytes: int
    args: tuple[object, ...]
    arrays: list[Any]
    signature: tuple[Any, ...]
    hidden_params: tuple[Any, ...]
    captures: Captures
    captured: list[Any]
    captured_signature: tuple[Any, ...]
    uploads: list[Any]
    ops: Any
    outs: list[ArrayRef]
    result: object
    is_partial: bool
    along: Any
    size_bits: list[int]
    count: int
    extent_word: int
    word_count: int
    executor: Executor

class Binder:
    templates: dict[Hashable, Template]
    def __init__(self, kernel_type: type, listed_extent_type: type, is_host: bool) -> None: ...
    def capture(
        self, executor: Executor, kernel: object, ops: object
    ) -> tuple[Captures, list[Any]]: ...
    def launch(
        self,
        executor: Executor,
        kernel: object,
        extent: object,
        args: tuple[object, ...],
        block: object = None,
        grain: object = None,
        shared_bytes: object = 0,
        ops: object = None,
        out: object = None,
        is_partial: bool = False,
        along: object = None,
        captured: tuple[Captures, list[Any]] | None = None,
    ) -> Operation: ...
    def memcpy(self, dst: object, src: object, *, result: object = None) -> Operation: ...
    def copy(
        self, dst: object, src: object, *, fresh: bool = False, result: object = None
    ) -> Operation: ...
    def copy_rows(
        self,
        dst: object,
        src: object,
        *,
        dst_rows: object = None,
        src_rows: object = None,
        op: object = None,
    ) -> Operation: ...
    def fill(self, array: object, value: object, *, is_raw: bool = False) -> Operation: ...

# ---- executor.pxi ----

@final
class Worker: ...

class Executor:
    backend: Any
    device: Any
    priority: int
    threads: int
    rank: int | None
    interprets: bool
    is_yet_to_write: Callable[[Any], bool] | None
    max_in_flight: int
    is_idle: bool
    #: Each subclass has these two.
    native: Any
    def close(self) -> None: ...
    def issue(
        self,
        task: Task[Any],
        work: Work,
        callback: Callable[[BaseException | None], object] | None = None,
        followable: bool = True,
    ) -> None: ...
    def caller_work(
        self, operation: Operation, keep: object, in_call: bool = True
    ) -> tuple[_Tasks, object]: ...

def has_pending_jobs() -> bool: ...
def halt(seconds: float) -> None: ...

# ---- cpu.pxi ----

@final
class Routine:
    def __init__(
        self, chunk: int, merge: int = 0, partial_bytes: int = 0, code: object = None
    ) -> None: ...

COPY: Routine
ACCUMULATE: Routine

@final
class CpuCommand(Command):
    def __init__(
        self, routine: Routine, grain: int = 0, phases: bytes | None = None, keep: object = None
    ) -> None: ...

class CpuExecutor(Executor):
    width: int
    def __init__(self, backend: object, priority: int, threads: int, width: int = 1) -> None: ...

@final
class CpuGraph:
    def __init__(
        self, nodes: Sequence[tuple[Work, tuple[int, ...], int]], threads: int, team_size: int
    ) -> None: ...

@final
class CpuGraphLaunch(Work):
    def __init__(self, graph: CpuGraph, count: int, priority: int) -> None: ...
    def withdraw_rest(self) -> bool: ...
    def culprit(self) -> tuple[int, int] | None: ...

# ---- cuda.pxi ----

ADD_WORD: int

def load_driver(
    address_of: Callable[[str], int],
    error_for: Callable[[int, str], Exception],
    current_stream: Callable[[int], object],
) -> None: ...
def capture_error(role: str) -> Error: ...

@final
class CupyReader(ArrayReader):
    def __init__(self, backends: Sequence[object], pooled_memory: tuple[type, ...]) -> None: ...

class KernelCommand(Command):
    def __init__(
        self,
        function: int,
        blocks: tuple[int, int, int],
        threads: tuple[int, int, int],
        parameters: bytes,
        moves: Sequence[tuple[int, int, int]],
        *,
        per_block: int = 0,
        shared_bytes: int = 0,
        owner: object = None,
        advice: str | None = None,
    ) -> None: ...

@final
class CopyCommand(Command):
    def __init__(
        self, dst_word: int, src_word: int, item_bytes: int, contexts: tuple[int, int] = (0, 0)
    ) -> None: ...

@final
class MemsetCommand(Command):
    def __init__(self, period: int, item_bytes: int) -> None: ...

@final
class GraphCommand(Command):
    def __init__(self, executable: int, calls: int, record: int, owner: object) -> None: ...

@final
class PythonCommand(Command):
    def __init__(self, function: Callable[[int], None]) -> None: ...

# ---- cuda_loop.pxi ----

class ProofStep(enum.IntEnum):
    CONSTANT = 0
    INPUT = 1
    ADD = 2
    SUBTRACT = 3
    MULTIPLY = 4
    SHIFT_RIGHT = 5
    LEAST = 6
    GREATEST = 7
    REQUIRE_LESS = 8

MAX_PROOF_STEPS: int

@final
class LoopCommand(KernelCommand):
    def __init__(
        self,
        checked: int,
        proved: int,
        proof: Sequence[tuple[int, int, int]],
        proved_can_fail: bool,
        threads: int,
        parameters: bytes,
        moves: Sequence[tuple[int, int, int]],
        *,
        blocks: int = 0,
        count: int = 0,
        size_words: Sequence[int] = (),
        grain: int = 1,
        owner: object = None,
    ) -> None: ...

# ---- cuda_context.pxi ----

class StreamState(enum.IntEnum):
    IDLE = 0
    BUSY = 1
    CAPTURING = 2

class Context:
    index: int
    fault: str | None
    stranded: list[object]
    context: int
    def __init__(self, index: int) -> None: ...
    def enter(self) -> bool: ...
    def leave(self) -> None: ...
    def exchange_capture_mode(self, mode: int = ...) -> int: ...
    def check_usable(self) -> None: ...
    def new_worker(self) -> Worker: ...
    def take_event(self, timed: bool = False) -> int: ...
    def return_event(self, event: int) -> None: ...
    def stream_state(self, stream: int) -> StreamState: ...
    def mapped_pointer(self, array: ArrayRef) -> int: ...

class CurrentContext:
    def __init__(self, gpu: Context) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...

class StreamExecutor(Executor):
    pointer: int
    is_adopted: bool
    def __init__(
        self,
        backend: object,
        gpu: Context,
        priority: int,
        pointer: int,
        worker: Worker,
        capacity: int,
        is_adopted: bool,
    ) -> None: ...
    def begin(self, task: Task[Any]) -> bool: ...
    def record(self, task: Task[Any], calls: int) -> None: ...
    def watch(
        self,
        task: Task[Any],
        callback: Callable[[BaseException | None], object],
        error: BaseException | None = None,
    ) -> None: ...

# ---- submit.pxi ----

def convert_dependencies_with(convert: Callable[[object], Task[Any]]) -> None: ...
def dependencies(after: After, recorded: bool = False) -> _Tasks: ...
def tasks_in(values: tuple[object, ...]) -> list[Task[Any]]: ...
def with_results(value: _T) -> _T: ...

class Submitter:
    _group: Group
    _executor: Executor
    _schedule: Any
    _recording: Any
    _closed: bool
    _blocking: bool
    _is_inherited: bool
    def __init__(self, group: Group, executor: Executor) -> None: ...
    def _check_usable(self) -> None: ...
    def _close_if_idle(self) -> bool: ...
    def _submit(
        self,
        operation: Operation,
        after: After = None,
        name: str | None = None,
        timed: bool = False,
        keep: object = None,
        priority: int = 0,
        detached: bool = False,
        essential: bool = False,
    ) -> Task[Any]: ...

# ---- requests.pxi ----

MPI_FUNCTIONS: list[str]
MAX_CELLS: int
LABEL_BYTES: int
RANK_BITS: int

class RequestKind(enum.IntEnum):
    TURN = ...
    SEND = ...
    RECEIVE = ...
    COLLECTIVE = ...
    FOREIGN = ...

class RequestError(enum.IntEnum):
    MPI_ERROR = ...
    CANCELLED = ...
    BROKEN = ...
    MISFIT = ...
    DISAGREEMENT = ...
    OUT_OF_MEMORY = ...
    UNMATCHED = ...
    FINALISED = ...

def set_mpi_table(
    functions: Sequence[int | None], byte: int, any_source: int, any_tag: int, *layout: int
) -> None: ...
def set_max_count(count: int) -> None: ...

@final
class MpiLock:
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

mpi_lock: MpiLock

def poll_requests() -> None: ...
def owes_peers() -> bool: ...
def leave_mpi(for_good: bool) -> None: ...

@final
class Communicator:
    def __init__(
        self, main: int, rank: int, size: int, first_body_tag: int, max_tag: int
    ) -> None: ...
    def set_side(self, side: int) -> None: ...
    def count_messages(self, sent: int) -> int: ...

@final
class Signature:
    def __init__(
        self, keys: Sequence[int], texts: Sequence[str], fields: Sequence[object], *reduction: int
    ) -> None: ...

@final
class RequestSpec:
    kind: RequestKind
    comm: Communicator | None
    order: PostingOrder | None
    endpoint: Any
    detail: Any
    peer: int
    tag: int
    peer_depends_on_it: bool
    def __init__(
        self,
        kind: RequestKind,
        comm: Communicator | None = None,
        peer: int = 0,
        tag: int = 0,
        nbytes: int = 0,
        *,
        order: PostingOrder | None = None,
        endpoint: EndpointState | None = None,
        detail: object = None,
        peer_depends_on_it: bool = False,
        on_wire: tuple[int, int] | None = None,
        source: int = 0,
        label: bytes = b"",
        item_bytes: int = 1,
        signature: Signature | None = None,
        gpu: Context | None = None,
        on_side: bool = False,
        is_checked: bool = False,
        is_body: bool = False,
        header_only: bool = False,
        must_fill: bool = False,
        in_background: bool = False,
    ) -> None: ...

@final
class PostingOrder:
    last: dict[int, Request]
    def __init__(self, size: int, by_tag: bool) -> None: ...
    def set_broken(self, is_broken: bool) -> None: ...

def patterns_overlap(first: tuple[int, int], second: tuple[int, int]) -> bool: ...

class Request:
    spec: RequestSpec
    owner: Task[Any]
    error: BaseException | None
    has_begun: bool
    awaits_turn: bool
    has_ended: bool
    @property
    def is_unposted(self) -> bool: ...
    was_cancelled: bool
    begun_at: float
    failure: tuple[int, int]
    owner_references: int
    header: tuple[int, int, int, int, bytes, int]
    inline_body: bytes
    disagreement: list[str]
    def __init__(self, spec: RequestSpec, owner: Task[Any] | None = None) -> None: ...
    def start(
        self,
        callback: Callable[[Self], object] | None,
        data: object = None,
        result: object = None,
        keep: object = None,
        handle: int = 0,
    ) -> None: ...
    def end_turn(self) -> None: ...
    def cancel(self) -> bool: ...
    def abandon(self) -> None: ...
    @property
    def is_unmatched(self) -> bool: ...
    def is_behind(self, earlier: Request) -> bool: ...

# ---- program.pxi ----

class StepKind(enum.IntEnum):
    KERNEL = ...
    COPY_STEP = ...
    BEGIN = ...
    AWAIT = ...
    TAKE_BUFFER = ...
    RETURN_BUFFER = ...

def configure_programs(program: type[Program], ticket: type[Request], status: type) -> None: ...

@final
class Buffers:
    def __init__(self, nbytes: int) -> None: ...

@final
class Copy:
    def __init__(self, work: Work) -> None: ...

@final
class Plan:
    steps: tuple[Any, ...]
    specs: tuple[RequestSpec, ...]
    endpoints: tuple[Any, ...]
    base_count: int
    accesses: Callable[[Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]]
    explain: Callable[[Sequence[Any]], str | None] | None
    timeout: float | None
    guard: GuardState | None
    bytes_moved: int
    cancellable: bool
    replayable: bool
    def __init__(
        self,
        label: str,
        steps: Iterable[tuple[object, ...]],
        base_count: int,
        accesses: Callable[[Sequence[Any]], tuple[Sequence[Any], Sequence[Any]]],
        side: CpuExecutor,
        **options: object,
    ) -> None: ...
    def bind(
        self, arrays: Iterable[object], out: object = None, kernel: Work | None = None
    ) -> Program: ...
    def repeat(self, bases: list[Any], kernels: tuple[Work, ...], passes: int) -> Program: ...

class Program(Operation):
    plan: Plan
    bases: list[Any]
    kernels: tuple[Work, ...]

@final
class Run:
    requests: list[Any]
    only_sends: bool
    position: tuple[int, int]
    def withdraw_job(self) -> bool: ...
    def stop(self) -> bool: ...
    def pass_to(self, heir: Task[Any]) -> None: ...
    def retire(self, task: Task[Any]) -> None: ...

def run_of(task: Task[Any]) -> Run | None: ...

@final
class Plans:
    def clear(self) -> None: ...
    def bind(
        self,
        describe: Callable[..., Operation],
        owner: object,
        arrays: tuple[object, ...],
        params: tuple[object, ...],
        options: Mapping[str, object],
        out: object = None,
    ) -> Operation: ...
    def bind_reduction(
        self,
        describe: Callable[..., Operation],
        owner: object,
        queue: Submitter,
        local: Operation,
        op: object,
        out: object,
    ) -> Operation: ...

class EndpointState:
    group: Group
    tickets: dict[Task[Any], Sequence[Any]]
    plans: Plans
    is_closed: bool
    is_broken: bool
    generation: int
    def __init__(self, group: Group) -> None: ...
    def begin_call(self, guard: GuardState | None) -> None: ...
    def submit(self, operation: Operation, options: Mapping[str, object]) -> Task[Any]: ...

def submit_as(
    group: Group, operation: Operation, executor: Executor | None, options: Mapping[str, object]
) -> Task[Any]: ...
def configure_guards(
    latest_call_variable: ContextVar[int],
    numbers: Iterable[int],
) -> None: ...
def calling_line() -> str | None: ...

class GuardState:
    holder: weakref.ref[Any] | None
    latest_call: int
    first_call_of_turn: int
    running: weakref.ref[Any] | None
    thread: int
    awaits_census: bool
    place: str | None
    def claim(self) -> None: ...
