"""Telling when two coroutines share a Comm's collectives, or a Halo's exchanges.

Those match by the order of their submission alone. Concurrent coroutines take turns differently on
each rank, and if their calls look alike, nothing on the wire can tell. So one coroutine at a time
holds a `Guard`. It passes to a coroutine that was created after the holder's latest call, since
that one is surely later on every rank; and back to an earlier one, once the holder has ended.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from itertools import count
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, ref

from .. import _native
from .._errors import CommError
from .._task import callers
from .._task.loops import in_trio_task, running_loop

#: A *census* notes which coroutines are alive, and takes long among thousands. Beyond a few it is
#: done only so often that it takes a hundredth of the time, and when the guard changes hands.
_FEW_COROUTINES, _WORK_PER_CENSUS = 100, 100

_GROUPS = ("TaskGroup", "_AsCompletedIterator")

_calls = count(1)
#: The number of the latest call that this coroutine, or its creator before creating it, has made.
_latest_call: ContextVar[int] = ContextVar("latest call", default=0)
#: What that was for each coroutine before its own first call.
_created_after: WeakKeyDictionary[Any, int] = WeakKeyDictionary()


class Guard(_native.GuardState):
    """`claim` is compiled, and calls `change_hands` unless the caller is the holder."""

    def __init__(self, what: str, cure: str) -> None:
        self._what, self._cure = what, cure
        #: The coroutines that it may go back to, such as one that awaits the holder: the oldest
        #: first and the holder last, and whether each has held it.
        self._lenders: list[tuple[ref[Any], bool]] = []
        #: The coroutines that were alive at the holder's latest call, or just after it.
        self._alive: set[ref[Any]] = set()
        self._next_census = 0.0

    def lend_from(self, creator: ref[Any] | None) -> None:
        """Let it go back to the coroutine that made it, even if that has never called."""
        if creator is not None:
            self._lenders.insert(0, (creator, False))

    def adopt(self) -> None:
        if (coroutine := _calling_coroutine()) is not None:
            self._give_to(coroutine)

    def change_hands(self) -> bool:
        """Raise if the caller may not have it. False if the caller is exempt."""
        coroutine = _calling_coroutine()
        if coroutine is None or callers.calling_task() is not None:
            return False
        if self.holder is not None and self.holder() is coroutine:
            self._take_census()  # on trio, which has no turns to wait for the end of
            return True
        created_after = _created_after.setdefault(coroutine, _latest_call.get())
        is_new = created_after >= self.latest_call or (
            self.first_call_of_turn > created_after and self._is_newcomer(coroutine)
        )
        if self.thread == threading.get_ident() and not (is_new or self._is_owed_to(coroutine)):
            raise CommError(
                f"two coroutines share {self._what}: one called at {self.place}, and another, "
                f"which existed by then, calls at {_native.calling_line()}. Calls match by their "
                f"order alone, which may differ between ranks; {self._cure}, or call comm.adopt() "
                "first if the program itself orders them alike on every rank"
            )
        self._give_to(coroutine)
        return True

    def _is_newcomer(self, coroutine: Any) -> bool:
        """Whether it is younger than the latest call, and not the agent of a rival.

        `wait_for` and `gather` make a new task for a call that is really their caller's.
        """
        # Without a census yet, the coroutine was due to run before the holder's turn had ended.
        if self.awaits_census or ref(coroutine) in self._alive:
            return False
        elders = [each for each in _waiters_of(coroutine) if ref(each) in self._alive]
        lenders = [lender() for lender, _ in self._lenders]
        if not elders or elders[0] in lenders or self._is_owed_to(elders[0]):
            return True
        # Both work for a waiter that they have in common, or else for the first lender. A rival
        # shows as a coroutine between that one and the holder, which is last.
        common = next((each for each in elders if each in lenders), lenders[0])
        return common in lenders[-2:]

    def _is_owed_to(self, coroutine: Any) -> bool:
        ended = []
        for lender, has_held in reversed(self._lenders):
            if lender() is coroutine:
                return True
            if _has_ended(lender()):
                ended.append(lender())
            elif has_held:
                break
        # It may have created the holder, and awaited it only after its call.
        return any(each is value for value in _variables_of(coroutine) for each in ended if each)

    def _give_to(self, coroutine: Any) -> None:
        _created_after.setdefault(coroutine, _latest_call.get())
        self.holder, self.thread, self._next_census = ref(coroutine), threading.get_ident(), 0.0
        body = coroutine.get_coro() if isinstance(coroutine, asyncio.Task) else None
        self.running = ref(body) if inspect.iscoroutine(body) else None
        self._note_lenders(coroutine)
        self._take_census()

    def _note_lenders(self, holder: Any) -> None:
        lenders = {each: held for lender, held in self._lenders if not _has_ended(each := lender())}
        lenders.pop(holder, None)
        for waiter in reversed(list(_waiters_of(holder))):
            lenders.setdefault(waiter, False)
        self._lenders = [(ref(each), held) for each, held in (*lenders.items(), (holder, True))]

    def _take_census(self, is_counted: Callable[[Any], bool] = bool) -> None:
        if (began := monotonic()) >= self._next_census:
            self._alive = set(map(ref, filter(is_counted, _coroutines_alive())))
            is_slow = len(self._alive) > _FEW_COROUTINES
            self._next_census = began + is_slow * _WORK_PER_CENSUS * (monotonic() - began)
        self.awaits_census = False

    def await_census(self) -> None:
        asyncio.get_running_loop().call_soon(self._after_turn)

    def _after_turn(self) -> None:
        """Runs on the loop's next turn. A coroutine created after the call has not started yet."""
        if self.awaits_census:
            self._take_census(_has_started)


_native.configure_guards(_latest_call, _calls)


def this_coroutine() -> ref[Any] | None:
    coroutine = _calling_coroutine()
    return None if coroutine is None else ref(coroutine)


def _calling_coroutine() -> Any:
    if (loop := running_loop()) is not None:
        return asyncio.current_task(loop)
    return sys.modules["trio.lowlevel"].current_task() if in_trio_task() else None


def _has_started(task: Any) -> bool:
    return bool(getattr(task.get_coro(), "cr_suspended", True))


def _has_ended(coroutine: Any) -> bool:
    if isinstance(coroutine, asyncio.Future):
        return coroutine.done() or coroutine.get_loop().is_closed()
    return coroutine is None or coroutine.coro.cr_frame is None


def _coroutines_alive() -> set[Any]:
    if running_loop() is not None:
        return asyncio.all_tasks()
    found = [sys.modules["trio.lowlevel"].current_root_task()]
    for task in found:
        found += (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return set(found)


def _waiters_of(coroutine: Any) -> Iterator[Any]:
    """The coroutines that are waiting for this one to end, the nearest first.

    asyncio keeps no record of that. But `gather`, `wait_for`, a task group and a plain await all
    give the task a callback, which leads to the waiting task or to a future that it awaits.
    """
    if not isinstance(coroutine, asyncio.Future):
        while coroutine.parent_nursery is not None:
            yield (coroutine := coroutine.parent_nursery.parent_task)
        return
    futures = [coroutine]
    for future in futures:
        for callback, _ in getattr(future, "_callbacks", None) or ():
            for later in _futures_in(callback):
                if later not in futures:
                    futures.append(later)
                    if isinstance(later, asyncio.Task):
                        yield later


def _variables_of(task: Any) -> Iterator[Any]:
    """The values of an asyncio task's local variables, and the items of those that are lists."""
    if not isinstance(task, asyncio.Task):
        return
    frames = []
    awaited: Any = task.get_coro()
    if task is asyncio.current_task():
        frames = [frame for frame, _ in traceback.walk_stack(None)]
    while inspect.iscoroutine(awaited) and awaited.cr_frame is not None:
        frames.append(awaited.cr_frame)
        awaited = awaited.cr_await
    for frame in frames:
        if frame.f_code.co_flags & inspect.CO_COROUTINE:
            for value in frame.f_locals.values():
                yield from value if type(value) in (list, tuple, set) else (value,)


def _futures_in(callback: Any) -> list[Any]:
    cells = getattr(callback, "__closure__", None) or ()
    held = [getattr(callback, "__self__", None), *getattr(callback, "args", ())]
    held += gc.get_referents(*cells)
    groups = [vars(each) for each in held if type(each).__name__ in _GROUPS]
    held += (value for group in groups for value in group.values())
    queues = [vars(each) for each in held if isinstance(each, asyncio.Queue)]  # as_completed's
    held += (getter for queue in queues for getter in queue.get("_getters", ()))
    return [each for each in held if isinstance(each, asyncio.Future)]
