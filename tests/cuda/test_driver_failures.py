"""Fails each driver call that a program makes, in turn, at several points of that program."""

import json

import pytest
from support import run_script

# Each attempt needs a fresh process, as a failure may be permanent. Forking before CUDA starts
# saves the imports.
PROGRAM = """
import json, traceback, warnings, cupy, cudasim
warnings.simplefilter("ignore")
raw = cupy.RawKernel('extern "C" __global__ void inc(double *x) { *x += 1; }', "inc")

@aa.kernel
def element(i, x):
    return x[i]

async def work():
    async with aa.Queue("cuda:0") as queue, aa.Queue("cuda:1", priority=-1) as other:
        x, y, z = queue.zeros(40_000), queue.full(4, 1.5), other.empty(4)
        queue.launch(add, 4, x, 1.0, timed=True)
        queue.launch(raw, 1, x, block=1)
        queue.memcpy(y[::2], x[:2])
        with queue.record() as graph:
            queue.launch(add, 4, y, 1.0)
            queue.launch(add, 4, y, 1.0)
        queue.replay(graph)
        total = queue.launch_reduce(element, 2000, x)
        other.memcpy(z, y, after=queue.marker())
        results = await aa.all_of([total, queue.to_host(x), other.to_host(z)])
    assert (results[0], results[1].sum(), results[2].tolist()) == (5, 5, [4, 3.5, 3, 3.5])

def attempt(call, warm):
    if warm:
        asyncio.run(work())
    if call:
        cudasim.fail_next(call, 1)
    try:
        asyncio.run(work())
    except aa.Error as error:
        return "clear error"
    except Exception as error:
        named = "CUDA_ERROR_INVALID_VALUE" in str(error) or "cudaErrorInvalidValue" in str(error)
        return "clear error" if named else traceback.format_exc()
    return "right result" if call else sorted(cudasim.counts())

def in_child(*args):
    reader, writer = os.pipe()
    if not (child := os.fork()):
        import logging, signal
        signal.alarm(60)
        logging.disable()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.write(writer, json.dumps(attempt(*args)).encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as answer:
        outcome = answer.read()
    status = os.waitpid(child, 0)[1]
    return json.loads(outcome) if outcome and not status else f"died with status {status}"

calls = [call for call in in_child(None, False) if call.startswith("cu")]
print(json.dumps({call: in_child(call, WARM) for call in calls}))
"""


@pytest.mark.parametrize("warm", [False, True], ids=["first use", "later use"])
def test_any_failing_driver_call_gives_a_clear_error_or_does_no_harm(cudasim, second_gpu, warm):
    outcomes = json.loads(run_script(f"WARM = {warm}\n{PROGRAM}", "cuda"))
    assert outcomes["cuLaunchKernel"] == outcomes["cuEventRecord"] == "clear error"
    fine = ("clear error", "right result")
    assert {call: outcome for call, outcome in outcomes.items() if outcome not in fine} == {}
