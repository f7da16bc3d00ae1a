"""The position of a message or collective in the order of a communicator, and how it can end."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Final, NamedTuple, cast

import numpy as np

from .. import _native
from .._array import Array
from .._errors import CommError, TaskCancelled
from .._native import RequestError, RequestKind, RequestSpec
from .._task import Steps, Task, graph, signal
from .library import mpi

if TYPE_CHECKING:
    from .endpoint import Endpoint

#: Either wildcard, past the argument checks.
ANY: Final = -1
FINALISED = "MPI has been finalised; await or close communication before MPI.Finalize()"
PICKLE = b"an object"


class Mismatch(CommError):
    """A collective has failed on all ranks alike, so the Comm stays usable. Users get CommError."""


class Unmatched(CommError, TaskCancelled):
    """A receive that MPI's end has withdrawn. No message is lost, so closing does not report it."""


def label_for(text: str) -> bytes:
    """What a header says of its message's type. A long one ends in a checksum of the whole."""
    label = text.encode("ascii", "backslashreplace")
    if len(label) > _native.LABEL_BYTES:
        return label[: _native.LABEL_BYTES - 11] + b"...%08x" % zlib.crc32(label)
    return label


@lru_cache(maxsize=256)
def dtype_text(dtype: np.dtype[Any]) -> str:
    """The same for equal dtypes: `str` tells an aligned record from one with the same offsets."""
    if dtype.subdtype is not None:
        return f"{dtype_text(dtype.base)}{list(dtype.shape)}"
    if dtype.fields is None:
        return str(dtype)
    fields = (f"{name}: {dtype_text(f[0])} at {f[1]}" for name, f in dtype.fields.items())
    return f"{{{', '.join(fields)}}} of {dtype.itemsize} bytes"


class Contents(NamedTuple):
    """What a send has, or what a receive takes. `nbytes` is None for an object of any size."""

    label: bytes
    nbytes: int | None
    item_bytes: int = 1
    shape: tuple[int, ...] = ()
    #: For a halo, whose messages must fill their buffers: what to tell the user if one does not.
    advice: str | None = None

    @classmethod
    def of(cls, array: Array) -> Contents:
        return cls(label_for(dtype_text(array.dtype)), array.nbytes, array.itemsize, array.shape)

    def objection(self, size: int | None, label: bytes | None) -> str | None:
        """What is wrong with a message. A plain one has no `label`, and no `size` if too long."""
        own = self.label.decode()
        if size != 0 and label not in (None, self.label):
            cure = "use one dtype on both sides, and recv_object for send_object"
            return f"holds {(label or b'').decode()}, not {own}; {self.advice or cure}"
        if self.nbytes is None or size == self.nbytes:
            return None
        if self.advice is not None:
            found = "more" if size is None else f"{size:,}"
            return f"should have {self.nbytes:,} bytes, and has {found}; {self.advice}"
        if size is None or size > self.nbytes:
            length = "is longer" if size is None else f"has {size:,} bytes, more"
            return (
                f"{length} than the {self.nbytes:,} bytes of its buffer (shape {self.shape}, "
                f"{own}) and was truncated; receive into a larger array, or use send_object"
            )
        if size % self.item_bytes:
            return (
                f"has {size} bytes, which is not a whole number of {own} elements; "
                "use one dtype on both sides"
            )
        return None


def describe_message(is_send: bool, peer: int, tag: int) -> str:
    rank = "any rank" if peer == ANY else f"rank {peer}"
    kind = "send to" if is_send else "recv from"
    return f"{kind} {rank}, {'any tag' if tag == ANY else f'tag {tag}'}"


def as_comm_error(error: Exception) -> Exception:
    if isinstance(error, CommError):
        return error
    wrapped = CommError(f"MPI failed: {error}")
    wrapped.__cause__ = error
    return wrapped


class Ticket(_native.Request):
    """Taken when a task is submitted, and held until its message or collective has ended.

    MPI matches by the order of calls, but inputs become ready in any order. Tickets keep the calls
    in submission order. All methods need the graph's lock.

    This kind is a request of the C runtime, which posts it and sees it to its end.
    """

    __slots__ = ()

    @property
    def endpoint(self) -> Endpoint:
        return cast("Endpoint", self.spec.endpoint)

    @property
    def peer_depends_on_it(self) -> bool:
        return self.spec.peer_depends_on_it

    @property
    def is_send(self) -> bool:
        return self.spec.kind == RequestKind.SEND

    @property
    def is_receive(self) -> bool:
        return self.spec.kind == RequestKind.RECEIVE

    @property
    def ended(self) -> bool:
        return self.has_ended

    @property
    def is_in_step(self) -> bool:
        """Whether it has ended, and has left no peer waiting."""
        return self.has_ended and self.failure[0] in (0, RequestError.DISAGREEMENT)

    def try_withdraw(self) -> bool:
        """Withdraw it if no peer can have noticed it, and say whether that worked."""
        return self.cancel()

    def withdraw_with_error(self, error: BaseException) -> None:
        """End with `error` if it can be withdrawn. MPI may take until later to tell."""
        self.error = error
        self.cancel()

    def owner_ended(self) -> None:
        """The owner failed, was skipped or was withdrawn: leave no later ticket waiting for it."""
        self.abandon()

    def describe(self) -> str:
        if self.is_send or self.is_receive:
            return describe_message(self.is_send, self.spec.peer, self.spec.tag)
        return f"on all {self.endpoint.size} ranks"

    def exception(self) -> BaseException | None:
        """Why it has failed, if it has."""
        code, mpi_code = self.failure
        if not code:
            return None
        if code == RequestError.CANCELLED:
            return self.error or TaskCancelled(f"{self.describe()} was withdrawn")
        if code == RequestError.BROKEN:
            return self.endpoint.member.broken_error()
        if code == RequestError.DISAGREEMENT:
            return _disagreement(self.disagreement)
        if code == RequestError.OUT_OF_MEMORY:
            return MemoryError("no memory to receive a message in")
        if code in (RequestError.UNMATCHED, RequestError.FINALISED):
            return (Unmatched if code == RequestError.UNMATCHED else CommError)(FINALISED)
        size, label = None, None
        if code == RequestError.MISFIT:
            size, label = self.header[3], self.header[4] or None
        elif not (self.spec.detail and mpi().Get_error_class(mpi_code) == mpi().ERR_TRUNCATE):
            return as_comm_error(mpi().Exception(mpi_code))
        return CommError(
            f"the message for {self.describe()} {self.spec.detail.objection(size, label)}"
        )


def _disagreement(sides: list[str]) -> CommError:
    """Each side starts with "rank" and its number."""
    sides.sort(key=lambda side: int(side.split()[1]))
    if all(side.split()[2] == "called" for side in sides):
        return CommError(
            f"the ranks disagree about a collective: {', but '.join(sides)}; all must submit the "
            "same collectives in the same order, so give concurrent coroutines a dup() each"
        )
    return CommError(
        f"a collective cannot end: {', but '.join(sides)}; every rank must submit each collective"
    )


def receive_body(
    comm: _native.Communicator,
    process: int,
    body_tag: int,
    array: Array,
    size: int,
    then: Callable[[Ticket], object],
    gpu: _native.Context | None,
) -> None:
    """Receive the `size` bytes that a header has announced."""
    spec = RequestSpec(RequestKind.RECEIVE, comm, process, body_tag, size, is_body=True, gpu=gpu)
    Ticket(spec).start(then, array)


def outcome_of(spec: RequestSpec, *arguments: Any) -> Steps[None]:
    """Start a request that has no place in an order, and wait for it inside a procedure."""
    request, ended = Ticket(spec), signal()
    request.start(lambda request: graph.finish(ended), *arguments)
    yield ended
    if (error := request.exception()) is not None:
        raise Mismatch(*error.args) if request.is_in_step else error


class PythonTicket(Ticket):
    """For work that Python does once its turn has come: among threads, or with staging."""

    __slots__ = ("ended", "value", "waiter")

    ended: bool

    def __init__(self, spec: RequestSpec, owner: Task[Any]) -> None:
        super().__init__(spec, owner)
        #: The signal that the owner's procedure is waiting for in `outcome`, if it is.
        self.waiter: Task[Any] | None = None
        self.ended = False
        self.value: Any = None

    def end(
        self, value: Any = None, error: BaseException | None = None, *, is_in_step: bool = False
    ) -> None:
        self.ended = True
        if error is not None and self.peer_depends_on_it and not is_in_step:
            self.endpoint.member.break_off(self.owner, "failed", error)
        self.cancel()  # gives up its turn, if it still has that
        self.value, self.error = value, error
        self._dismiss_waiter()

    def outcome(self) -> Steps[Any]:
        """Wait for the end inside the owner's procedure, and give the value or raise the error."""
        if not self.ended:
            self.waiter = signal()
            yield self.waiter
        if self.error is not None:
            raise self.error
        return self.value

    def try_withdraw(self) -> bool:
        return not self.ended and self.awaits_turn and self.cancel()

    def withdraw_with_error(self, error: BaseException) -> None:
        self.error = error
        if self.try_withdraw():
            self.end(error=error)

    def owner_ended(self) -> None:
        self._dismiss_waiter()
        self.try_withdraw() if self.has_begun else self.cancel()

    def pass_to(self, owner: Task[Any]) -> None:
        """Change the owner, as when a cancelled `sendrecv` leaves its send to a new task."""
        self._dismiss_waiter()
        self.owner = owner

    def _dismiss_waiter(self) -> None:
        waiter, self.waiter = self.waiter, None
        if waiter is not None:
            graph.finish(waiter)
