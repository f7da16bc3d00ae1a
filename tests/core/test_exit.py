"""What becomes of submitted work when the program ends."""

import signal
import subprocess
import sys

import pytest
from support import run_script, script

#: Blocks a host task until the main thread has ended.
UNTIL_EXIT = "lambda: eventually(lambda: threading._SHUTTING_DOWN)"


def outcome(program, device="cpu"):
    done = subprocess.run(script(program, device), capture_output=True, text=True, timeout=100)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("kind", ["Queue", "Scheduler"])
@pytest.mark.parametrize("ending", ["", "sys.exit()"])
def test_a_normal_exit_finishes_it_before_the_programs_own_exit_handlers(device, kind, ending):
    program = f"""
        import atexit
        atexit.register(print, "handler")
        queue = aa.{kind}()
        x = queue.full(4, 3.0)
        queue.marker(after=queue.host_task({UNTIL_EXIT}))
        queue.launch(add, 4, x, np.float32(1))
        queue.host_task(lambda a: print(a.sum()), queue.to_host(x))
        {ending}
    """
    assert run_script(program, device) == "16.0\nhandler\n"


@pytest.mark.skipif((3, 12) <= sys.version_info < (3, 12, 3), reason="starts no thread at exit")
def test_so_is_what_host_tasks_and_exit_handlers_submit_meanwhile(device):
    program = f"""
        import atexit
        queue, other = aa.Queue(), aa.Queue()
        queue.host_task({UNTIL_EXIT})
        queue.host_task(lambda: other.host_task(print, "nested").wait())
        atexit.register(queue.host_task, print, "late")
    """
    assert run_script(program, device) == "nested\nlate\n"


def test_so_is_that_of_a_process_that_multiprocessing_forked():
    program = f"""
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def work():
            queue = aa.Queue()
            queue.host_task({UNTIL_EXIT})
            queue.host_task(print, "saved")

        multiprocessing.get_context("fork").Process(target=work).start()
    """
    assert run_script(program) == "saved\n"


def test_an_exception_withdraws_what_has_not_started_and_waits_for_what_runs(device):
    program = """
        queue, later = aa.Queue(), []

        def running():
            eventually(lambda: later and later[0].cancelled())
            print("ran")

        queue.host_task(running)
        later.append(queue.host_task(print, "withdrawn"))
        boom()
    """
    status, printed, errors = outcome(program, device)
    assert (status, printed) == (1, "ran\n")
    assert errors.endswith("Boom: on purpose\n")


def test_it_never_waits_for_a_peer_and_says_what_that_leaves_undone():
    program = """
        from asyncaccel.testing import held
        queue, other, waits = aa.Queue(), aa.Queue(), threading.Event()
        held(queue).__enter__()
        behind = queue.host_task(print, "never", name="save")
        other.host_task(lambda: (waits.set(), behind.wait()))
        waits.wait()
    """
    status, printed, errors = outcome(program)
    assert (status, printed) == (0, "")
    assert errors.startswith("the program ends without task 'save'")


def test_a_daemon_thread_that_keeps_submitting_does_not_hold_it_up():
    program = """
        queue, started = aa.Queue(), threading.Event()
        x = queue.zeros(1)

        def flood():
            try:
                while True:
                    [queue.launch(add, 1, x, 1.0) for _ in range(100)][50].wait()
                    started.set()
            except aa.Error:
                pass

        threading.Thread(target=flood, daemon=True).start()
        started.wait()
    """
    assert run_script(program) == ""


def test_ctrl_c_stops_the_wait_in_two_steps_even_inside_a_library_in_cpp():
    program = """
        import scipy.fft, signal, traceback
        signal.signal(signal.SIGINT, signal.default_int_handler)

        def is_waiting_in(caller):
            stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident])
            return {caller, "_wait_for_local_work"} <= {frame.name for frame in stack}

        def endless():
            for caller in ("_main_thread_has_ended", "_stop"):
                eventually(lambda: is_waiting_in(caller))
                os.kill(os.getpid(), signal.SIGINT)
            while True:
                scipy.fft.fft2(np.ones((64, 64)))

        queue = aa.Queue()
        queue.host_task(endless)
        queue.host_task(print, "withdrawn")
    """
    assert outcome(program)[:2] == (-signal.SIGINT, "")


def test_nor_does_one_whose_host_tasks_overlap():
    program = """
        queue, started = aa.Queue(), threading.Event()

        def relay():
            previous = threading.Event()
            try:
                while True:  # each ends only when the next runs
                    own = threading.Event()
                    step = lambda before=previous, own=own: (before.set(), own.wait())
                    queue.host_task(step, detached=True)
                    previous.wait()
                    previous = own
                    started.set()
            except aa.Error:
                previous.set()

        threading.Thread(target=relay, daemon=True).start()
        started.wait()
    """
    assert run_script(program, timeout=30) == ""


def test_sys_exit_in_answer_to_a_signal_withdraws_the_backlog():
    program = """
        import signal
        from asyncaccel._task import waiting
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        queue, later = aa.Queue(), []

        def running():
            eventually(lambda: waiting.blocked)
            os.kill(os.getpid(), signal.SIGTERM)
            eventually(later[0].cancelled)

        queue.host_task(running)
        later.append(queue.host_task(print, "withdrawn"))
        later[0].wait()
    """
    assert outcome(program) == (143, "", "")


def test_a_forked_process_logs_the_failure_that_nobody_saw():
    program = """
        import multiprocessing, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        queues = []
        work = lambda: (queues.append(aa.Queue()), queues[0].host_task(boom))
        multiprocessing.get_context("fork").Process(target=work).start()
    """
    assert outcome(program)[2].count("Boom: on purpose") == 1


def test_a_coroutine_that_its_loop_left_unfinished_is_named():
    program = """
        import asyncio

        async def main():
            aa.Queue().host_task(asyncio.Event().wait, name="save")
            await asyncio.sleep(0)

        loop = asyncio.new_event_loop()
        loop.run_until_complete(main())
    """
    assert outcome(program)[2].startswith("the program ends without task 'save'")
