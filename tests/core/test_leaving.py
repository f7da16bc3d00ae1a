"""No way out of a queue's block leaves its work running."""

import asyncio
import threading
from contextlib import suppress

import anyio
import pytest
from support import Boom, add, boom, eventually, run_script, turns

import asyncaccel as aa
from asyncaccel._task import waiting


class Running:
    """A host task that runs until something behind it has been withdrawn, and `release` is set."""

    def __init__(self, queue):
        self.release = threading.Event()
        self.task, self.later = queue.host_task(self.release.wait), queue.marker()

    def release_once_withdrawn(self):
        threading.Thread(target=lambda: (eventually(self.later.done), self.release.set())).start()


@pytest.mark.parametrize("body", ["waits", "returns", "raises"])
async def test_no_number_of_cancellations_gets_out_early(device, body):
    work = []

    async def request():
        async with aa.Queue(device) as queue:
            work.append(Running(queue))
            if body != "returns":
                boom() if body == "raises" else await work[0].task

    coroutine = asyncio.create_task(request())
    for _ in range(5):
        await turns()
        coroutine.cancel()
    await turns()
    assert not coroutine.done()
    work[0].release.set()
    await asyncio.wait([coroutine])
    assert coroutine.cancelled()
    assert work[0].task.result() is True
    assert work[0].later.cancelled()


@pytest.mark.parametrize("where", ["body", "exit", "unwinding"])
async def test_closing_the_coroutine_blocks_until_it_has_ended(device, where):
    work = []

    async def request():
        async with aa.Queue(device) as queue:
            work.append(Running(queue))
            if where != "exit":
                boom() if where == "unwinding" else await asyncio.Event().wait()

    coroutine = request()
    while not isinstance(coroutine.send(None), asyncio.Future):
        pass
    work[0].release_once_withdrawn()
    coroutine.close()
    assert work[0].task.result() is True


async def test_a_plain_block_waits_for_what_does_not_need_its_loop(device):
    with pytest.raises(Boom), aa.Scheduler(device) as scheduler:  # noqa: PT012
        coroutine = scheduler.host_task(asyncio.Event().wait)
        work = Running(scheduler)
        work.release_once_withdrawn()
        boom()
    assert work.task.result() is True
    with pytest.raises(aa.TaskCancelled):
        await coroutine


def test_a_signal_that_interrupts_a_normal_exit_still_waits(device):
    program = """
        import signal
        from asyncaccel._task.waiting import blocked
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with aa.Queue() as queue:
                def running():
                    eventually(lambda: blocked)
                    os.kill(os.getpid(), signal.SIGALRM)
                    eventually(later.done)

                task, later = queue.host_task(running), queue.marker()
        except KeyboardInterrupt:
            print(task.done(), later.cancelled())
    """
    assert run_script(program, device) == "True True\n"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("replayed", [False, True])
def test_an_exception_cancels_a_waiting_coroutine_and_waits_for_its_clean_up(
    device, backend, replayed
):
    events = []

    async def waits(started):
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.lowlevel.checkpoint()
            events.append("cleaned up")

    async def main():
        started = anyio.Event()
        with suppress(Boom):
            async with aa.Queue(device) as queue:
                if replayed:
                    with queue.record() as graph:
                        queue.host_task(waits, started)
                task = queue.replay(graph) if replayed else queue.host_task(waits, started)
                await started.wait()
                boom()
        events.append("left")
        assert task.cancelled()

    anyio.run(main, backend=backend)
    assert events == ["cleaned up", "left"]


async def test_a_coroutine_that_has_yet_to_take_its_first_step_is_cancelled_too(device):
    with suppress(Boom):
        async with aa.Queue(device) as queue:
            task = queue.host_task(asyncio.Event().wait)
            boom()
    assert task.cancelled()


async def test_an_async_generator_that_is_closed_leaves_the_loop_running(device):
    loop, started, log = asyncio.get_running_loop(), asyncio.Event(), []
    is_closing = threading.Event()

    def needs_the_loop():
        loop.call_soon_threadsafe(started.set)
        is_closing.wait()
        log.append(asyncio.run_coroutine_threadsafe(asyncio.sleep(0, "ran"), loop).result(20))

    async def stream():
        async with aa.Queue(device) as queue:
            queue.host_task(needs_the_loop)
            await started.wait()
            yield

    await anext(items := stream())
    loop.call_soon(is_closing.set)
    await items.aclose()
    assert log == ["ran"]


async def test_a_plain_block_waits_for_work_that_is_held_by_another_queue(queue):
    x, go = queue.zeros(1), threading.Event()
    gate = queue.host_task(go.wait)
    inner = aa.Queue(queue.device)
    launch = inner.launch(add, 1, x, 1.0, after=gate)
    inner.host_task(asyncio.sleep, 0)
    threading.Thread(target=lambda: (eventually(lambda: waiting.blocked), go.set())).start()
    with pytest.raises(aa.Error, match="would never end"), inner:
        pass
    assert launch.done()
    await inner.drain()
