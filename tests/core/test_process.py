import signal
import subprocess
import sys

import pytest
from support import run_script, script


def test_importing_starts_nothing():
    check = """
import os, sys, numpy
before = os.listdir("/proc/self/task")
import asyncaccel
assert os.listdir("/proc/self/task") == before
assert not {"cupy", "mpi4py", "numba"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", check], check=True)


def test_an_idle_process_ends_up_with_every_thread_asleep():
    program = """
        import resource
        queue = aa.Queue()
        queue.launch(add, 10**6, queue.zeros(10**6), 1.0)
        queue.host_task(int).wait()

        def wakeups_in_a_while():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
            time.sleep(0.3)
            return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

        eventually(lambda: wakeups_in_a_while() == 1)
        print("asleep")
    """
    assert run_script(program) == "asleep\n"


@pytest.mark.parametrize(
    "pending",
    [
        "",
        "[queue.launch(add, 1, x, 1.0) for _ in range(999)]; aa.Queue().host_task(int)",
        "queue.launch(add, 1, queue.zeros(1, 'i2'), np.int8(1))",
    ],
    ids=["idle", "running", "compiling"],
)
def test_a_program_may_end_without_closing(device, pending, monkeypatch, tmp_path):
    if "i2" in pending:
        monkeypatch.setenv("ASYNCACCEL_CACHE_DIR", str(tmp_path))
    program = f"queue = aa.Queue(); x = queue.zeros(1); queue.marker().wait(); {pending}"
    assert run_script(program, device) == ""


def test_a_failure_unseen_at_exit_is_logged():
    program = "task = aa.Queue().host_task(boom); eventually(task.done)"
    done = subprocess.run(script(program), capture_output=True, text=True, check=True)
    assert "nothing awaited it" in done.stderr
    assert "Boom: on purpose" in done.stderr


def test_a_forked_child_refuses_the_parents_queue_and_makes_its_own(device):
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        queue = aa.Queue()
        x = queue.zeros(10**5)
        queue.launch(add, x.size, x, 1.0).wait()
        gate = threading.Event()
        pending = queue.host_task(gate.wait)
        if os.fork() == 0:
            for use in (queue.marker, pending.wait, aa.all_of([pending]).wait):
                try:
                    use()
                except aa.Error as error:
                    print("spawn" in str(error))
            print(type(aa.Queue("cpu").marker(after=pending).exception()).__name__)
            with aa.Queue("cpu") as own:
                y = own.zeros(10**5)
                own.launch(add, y.size, y, 2.0)
                print(own.host_task(y.sum).wait(), flush=True)
            os._exit(0)
        os.wait()
        gate.set()
        print(queue.to_host(x).wait().sum())
    """
    printed = run_script(program, device).split()
    assert printed == ["True", "True", "True", "DependencyError", "200000.0", "100000.0"]


def test_a_forked_child_does_not_count_the_parents_kernels_as_running():
    program = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        with aa.Queue() as queue, busy(queue):
            if os.fork() == 0:
                print(aa._native.busy_cores(), flush=True)
                os._exit(0)
            os.wait()
    """
    assert run_script(program) == "0\n"


def test_ctrl_c_cancels_the_waiter_and_a_second_ends_the_process(device):
    program = """
        async def main():
            async with aa.Queue() as queue:
                gate = busy(queue)
                task = gate.__enter__()
                try:
                    asyncio.get_running_loop().call_soon(lambda: print("waiting", flush=True))
                    await task
                except asyncio.CancelledError:
                    asyncio.get_running_loop().call_soon(lambda: print("cancelled", flush=True))
                    raise

        asyncio.run(main())
    """
    assert _interrupt(script(program, device), ["waiting", "cancelled"]) == -signal.SIGINT


def test_ctrl_c_interrupts_a_blocking_wait_and_a_second_the_wait_at_exit():
    program = """
        gate = busy(aa.Queue())
        task = gate.__enter__()
        sys.excepthook = lambda *error: threading.Thread(target=tell, daemon=True).start()

        def tell():
            eventually(later.done)
            print("exiting", flush=True)

        later = aa.Queue().marker(after=aa.Queue().host_task(int, after=task))
        print("waiting", flush=True)
        task.wait()
    """
    assert _interrupt(script(program), ["waiting", "exiting"]) == -signal.SIGINT


@pytest.mark.parametrize(
    ("kind", "name"), [("Queue", "SIGINT"), ("Scheduler", "SIGINT"), ("Scheduler", "SIGALRM")]
)
def test_a_signal_that_raises_while_submitting_leaves_the_queue_whole(device, kind, name):
    program = f"""
        import signal
        signal.signal(signal.{name}, signal.default_int_handler)
        sys.setswitchinterval(1e-4)
        queue = aa.{kind}()
        x = queue.zeros(1)
        warm_up(queue)
        for trial in range(40):
            try:
                threading.Timer(trial * 2e-5, os.kill, (os.getpid(), signal.{name})).start()
                while True:
                    queue.launch(add, 1, x, 1.0, keep=())
                    queue.launch(add, 1, x, 1.0)
                    queue.host_task(id, x).done()
            except KeyboardInterrupt:
                queue.drain().wait(30)
        print(queue.idle)
    """
    assert run_script(program, device) == "True\n"


def _interrupt(command, cues):
    def obey_ctrl_c():  # a background job inherits it as ignored
        signal.signal(signal.SIGINT, signal.default_int_handler)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command, preexec_fn=obey_ctrl_c, **pipes) as process:
        try:
            for cue in cues:
                assert process.stdout.readline().strip() == cue
                process.send_signal(signal.SIGINT)
            return process.wait(30)
        finally:
            process.kill()


def test_a_fork_waits_for_a_compile_that_the_child_would_wait_for_in_vain():
    program = """
        import warnings
        from asyncaccel._task import BackgroundInit
        warnings.simplefilter("ignore", DeprecationWarning)
        forking = threading.Event()
        os.register_at_fork(before=forking.set)
        compiling = BackgroundInit(forking.wait)
        if os.fork() == 0:
            print(compiling.value, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(program) == "True\n"


def test_a_host_task_that_fails_during_the_exit_is_logged():
    program = """
        import logging
        logging.basicConfig(stream=sys.stdout)
        started = threading.Event()
        is_exiting = lambda: threading._SHUTTING_DOWN
        aa.Queue().host_task(lambda: (started.set(), eventually(is_exiting), boom()))
        started.wait()
    """
    assert "Boom: on purpose" in run_script(program)


def test_an_idle_queue_can_be_closed_by_a_destructor_at_exit():
    program = """
        class Service:
            queue = aa.Queue()
            def __del__(self):
                self.queue.close()
        service = Service()
    """
    run_script(program)
