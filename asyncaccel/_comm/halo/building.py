"""The collective that builds a halo, and that fails on every rank or on none."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Generator, Mapping
from math import inf
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from ..._array import Array
from ..._task import Steps, Task
from .. import staging
from ..channel import Channel
from ..collectives.base import Part
from ..collectives.hierarchical import cut
from ..collectives.local_ranks import LocalRanks
from ..collectives.splitting import OpenChannel
from ..endpoint import Endpoint

T = TypeVar("T")


class Say(NamedTuple):
    """What one rank sends in a round: a small note for all ranks, and letters for a few."""

    note: Any = None
    letters: Mapping[int, Any] = MappingProxyType({})


class Heard(NamedTuple):
    """Every rank's note, and the letters for this rank by their sender."""

    notes: list[Any]
    letters: dict[int, Any]


#: One rank's side of the set-up: in each round it yields a `Say` and is sent a `Heard`. All ranks
#: have equally many rounds, unless one raises a ValueError or TypeError, which all then raise.
Talk: TypeAlias = Generator[Say, Heard, T]


class _Speaker:
    def __init__(self, talk: Talk[Any], label: str, ranks: int) -> None:
        self._talk, self._label, self._ranks = talk, label, ranks
        self.result: Any = None
        self.listen(None, [])

    def listen(self, notes: Any, pickles: list[Array]) -> None:
        """Run up to the next round."""
        letters = {rank: pickle.loads(data) for rank, data in enumerate(pickles) if data.size}
        say, complaint, is_done = Say(), None, False
        try:
            say = next(self._talk) if notes is None else self._talk.send(Heard(notes, letters))
        except StopIteration as returned:
            self.result, is_done = returned.value, True
        except (TypeError, ValueError, OverflowError) as error:
            complaint = (TypeError if isinstance(error, TypeError) else ValueError, str(error))
        pickled = {rank: pickle.dumps(say.letters[rank]) for rank in sorted(say.letters)}
        self.post = np.frombuffer(b"".join(pickled.values()), staging.BYTE)
        self.sizes = np.zeros(self._ranks, np.int64)
        self.sizes[list(pickled)] = list(map(len, pickled.values()))
        self.report = _RoundReport(self._label, complaint, is_done, self.post.size, say.note)


class _RoundReport(NamedTuple):
    label: str
    complaint: tuple[type[Exception], str] | None
    is_done: bool
    post_bytes: int
    note: Any


class Build(OpenChannel):
    """Runs each rank's `talk`, and gives `make(channel, what the talk returned)`.

    The talk runs up to its first round at once, so that it reads its arguments during the call.
    """

    def __init__(
        self, endpoint: Endpoint, label: str, talk: Talk[T], make: Callable[[Channel, T], Any]
    ) -> None:
        super().__init__(endpoint, label)
        self._speaker, self._make = _Speaker(talk, label, endpoint.size), make
        self._comm = endpoint.comm()  # so that dropping the Comm meanwhile does not close it

    def call_text(self) -> str:
        return "a Halo's set-up"  # the rounds compare the kinds, across processes too

    def communicate(self, task: Task[Any], tickets: Any) -> Steps[Any]:
        verdict = yield from self.join_rendezvous(tickets[0], self._speaker)
        if isinstance(verdict, Exception):
            raise verdict  # only now, with the ranks still in step, so the Comm stays whole
        return self._make(verdict, self._speaker.result)

    def rendezvous(self, local_ranks: LocalRanks, parts: list[Part]) -> Steps[list[Any]]:
        speakers: list[_Speaker] = [part.data for part in parts]
        while True:
            reports = yield from local_ranks.gather_notes([speaker.report for speaker in speakers])
            if _objection(reports) is not None:
                return [_objection(reports) for _ in parts]
            if reports[0].is_done:
                return (yield from super().rendezvous(local_ranks, parts))
            notes = [report.note for report in reports]
            post = yield from _deliver(local_ranks, speakers, sum(s.post_bytes for s in reports))
            for speaker, pickles in zip(speakers, post, strict=True):
                yield from staging.compute(inf, speaker.listen, notes, pickles)


def _objection(reports: list[_RoundReport]) -> Exception | None:
    for rank, report in enumerate(reports):
        if report.label != reports[0].label:
            return ValueError(
                f"rank 0 called {reports[0].label} and rank {rank} called {report.label}; "
                "all ranks must build the same halos in the same order"
            )
        if report.complaint is not None:
            kind, message = report.complaint
            return kind(f"{report.label} on rank {rank}: {message}")
    return None


def _deliver(
    local_ranks: LocalRanks, speakers: list[_Speaker], total_bytes: int
) -> Steps[list[list[Array]]]:
    """Give each local rank the pickle, mostly an empty one, that each rank has for it."""
    if not total_bytes:
        return [[] for _ in speakers]
    sent = np.stack([speaker.sizes for speaker in speakers])
    received = np.empty_like(sent)
    yield from local_ranks.alltoall_evenly(list(sent), list(received))
    inboxes = [np.empty(size, staging.BYTE) for size in received.sum(axis=1)]
    outboxes = [speaker.post for speaker in speakers]
    yield from local_ranks.alltoall(
        outboxes, sent.tolist(), inboxes, received.tolist(), total_bytes
    )
    return list(map(cut, inboxes, received.tolist()))
