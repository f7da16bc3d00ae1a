"""Running a test on each event loop, and ordering its coroutines without sleeps."""

import asyncio
import functools
import inspect
from contextlib import asynccontextmanager

import anyio
import pytest
import trio
import uvloop

RUNNERS = {
    "asyncio": lambda main: asyncio.run(main()),
    "debug": lambda main: asyncio.run(main(), debug=True),
    "uvloop": lambda main: uvloop.run(main()),
    "trio": trio.run,
}


def on_every_loop(test):
    """Runs an `async def` test, which is written with anyio, on asyncio, uvloop and trio."""

    def run(loop, **fixtures):
        RUNNERS[loop](functools.partial(test, **fixtures))

    loop = inspect.Parameter("loop", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    run.__signature__ = inspect.Signature([loop, *inspect.signature(test).parameters.values()])
    run.__name__ = test.__name__
    return pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio"])(run)


async def until(condition):
    """The test's timeout bounds it."""
    while not condition():
        await anyio.sleep(0.001)


async def settle():
    """Lets every coroutine go as far as it can without a device or a timer."""
    for _ in range(20):
        await anyio.sleep(0)


class Spawned:
    """A coroutine that runs beside the test. Its `outcome` is its result or its exception."""

    def __init__(self):
        self.scope, self.ended, self.outcome = anyio.CancelScope(), anyio.Event(), None

    async def run(self, function, args):
        with self.scope:
            try:
                self.outcome = await function(*args)
            except Exception as error:
                self.outcome = error
        self.ended.set()

    async def cancel(self):
        self.scope.cancel()
        await self.ended.wait()

    async def result(self):
        await self.ended.wait()
        return self.outcome


@asynccontextmanager
async def spawning():
    """Gives `await spawn(function, *args)`, which returns once the coroutine has had its turn."""
    async with anyio.create_task_group() as group:

        async def spawn(function, *args):
            group.start_soon((spawned := Spawned()).run, function, args)
            await settle()
            return spawned

        yield spawn
