"""Checks asyncaccel on this machine's GPU, and writes one report. It needs no network.

The parts are a smoke test, the rules that the simulated driver assumes, the GPU benchmarks, the
CUDA tests and the examples. The status is 1 if any of them failed, and 2 if there is no GPU.
`tests/cudasim/run` runs it on the simulated driver.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

from . import report
from .running import ROOT, Part, Result, run_command, run_tests

#: The tests of these folders go first, as they ask the most of a GPU. Any others follow.
FIRST = ("cuda", "kernels", "replay", "memory", "core", "scheduler", "service", "halo", "comm")
#: The simulator's own tests, this check's, the long ones, and those that are a part of their own.
LEFT_OUT = ("cudasim", "gpu_check", "soak", "examples")
#: A worker's tests may keep eight processes, each with a context, on the GPU.
BYTES_PER_WORKER = 5 << 30
MOST_WORKERS = 8
#: A command that is not a test file has hung after this long.
COMMAND_SECONDS = 70


class Budget:
    def __init__(self, seconds):
        self._seconds, self._began = seconds, time.monotonic()

    def until(self, share):
        """When that share of the whole will have passed."""
        return self._began + share * self._seconds

    def grant(self, share):
        """The deadline for something that starts now and may take that share."""
        return min(time.monotonic() + share * self._seconds, self.until(1))

    def run(self, *arguments, variables=None):
        """Runs Python. What the end of the budget stops has not been shown to hang."""
        deadline = min(time.monotonic() + COMMAND_SECONDS, self.until(1))
        result = run_command([sys.executable, *arguments], deadline, variables)
        return Result("cut") if result.outcome == "hung" and deadline == self.until(1) else result


def test_files(folder):
    return [str(path.relative_to(ROOT)) for path in sorted((ROOT / folder).rglob("test_*.py"))]


def cuda_test_files():
    def place(name):
        folder = Path(name).parts[1]
        return FIRST.index(folder) if folder in FIRST else len(FIRST)

    names = [name for name in test_files("tests") if Path(name).parts[1] not in LEFT_OUT]
    return sorted(names, key=place)


def smoke(part, budget):
    on_cuda = {"ASYNCACCEL_DEVICE": "cuda"}
    for arguments in (["-m", "asyncaccel"], ["examples/cg.py"]):
        part.results[" ".join(["python", *arguments])] = budget.run(*arguments, variables=on_cuda)


def benchmarks(part, budget, is_timed):
    for path in sorted((ROOT / "benchmarks").glob("gpu*.py")):
        result = budget.run("-m", "benchmarks", "--only", path.stem, *["--quick"] * (not is_timed))
        # Each row is printed as it is measured, so those before a crash are there too.
        lines = [line for line in result.detail.splitlines() if line.startswith("CUDA: ")]
        rows = [cells for line in lines if len(cells := line.split(" | ")) == len(report.COLUMNS)]
        part.rows += rows if is_timed else [row[:2] for row in rows]
        if result.outcome == "passed" and not rows:
            result = Result("failed", result.detail)
        elif not is_timed:
            said = [line for line in result.detail.splitlines() if " | " not in line]
            result = result._replace(detail="\n".join(said))
        part.results[f"benchmarks/{path.name}"] = result


def cuda_tests(part, budget, files, workers):
    # What depends on how much of the GPU's memory is free must have the GPU to itself.
    alone = [name for name in files if "memory_info().free" in (ROOT / name).read_text()]
    run_tests(part, alone, budget.grant(0.15))
    run_tests(part, [name for name in files if name not in alone], budget.until(0.88), workers)


def default_workers(machine):
    """Tests of several ranks poll, so each worker is given two cores."""
    memory = min(gpu["bytes"] for gpu in machine["gpus"]) // BYTES_PER_WORKER
    is_exclusive = any(gpu["is_exclusive"] for gpu in machine["gpus"])
    most = 1 if is_exclusive else MOST_WORKERS
    return max(1, min(len(os.sched_getaffinity(0)) // 2, memory, most))


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_check", description=__doc__)
    parser.add_argument("--report", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--seconds", type=float, default=540, help="for all parts (default: 540)")
    parser.add_argument("--workers", type=int, help="test files at a time (default: up to 8)")
    parser.add_argument(
        "--quick", action="store_true", help="tiny benchmarks, one test file and one example"
    )
    options = parser.parse_args()
    if not options.seconds > 0 or (options.workers is not None and options.workers < 1):
        parser.error("--seconds and --workers must be positive")
    try:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        options.report.write_text("")
    except OSError as error:
        parser.error(f"cannot write the report: {error}")
    return options


def main():
    options = parse_arguments()
    budget = Budget(options.seconds)
    # Even the first call of a driver can hang, so this process makes none.
    found = budget.run("-m", f"{__package__}.machine")
    if found.outcome != "passed":
        has_none = found.outcome == "failed"
        what = "There is no GPU to check" if has_none else "The driver did not list its GPUs"
        message = f"{what}: {found.detail.strip() or 'no time was left'}"
        options.report.write_text(f"# GPU check\n\n{message}\n")
        print(message, file=sys.stderr)
        return 2 if has_none else 1
    machine = json.loads(found.detail.splitlines()[-1])

    workers = options.workers or default_workers(machine)
    is_timed = not (options.quick or machine["is_simulated"])
    tests, examples = cuda_test_files(), test_files("tests/examples")
    if options.quick:
        tests = ["tests/replay/test_cuda_graphs.py"]
        examples = ["tests/examples/test_pipelines.py"]
    rules = ["tests/gpu_check/rules.py"]
    steps = [
        (Part(report.SMOKE), lambda part: smoke(part, budget)),
        (Part(report.RULES), lambda part: run_tests(part, rules, budget.grant(0.2))),
        (Part(report.BENCHMARKS), lambda part: benchmarks(part, budget, is_timed)),
        (Part("CUDA tests"), lambda part: cuda_tests(part, budget, tests, workers)),
        (Part("Examples"), lambda part: run_tests(part, examples, budget.until(1), workers)),
    ]
    parts = [part for part, _ in steps]

    def write():
        options.report.write_text(report.markdown(machine, parts, options.quick))

    # A batch system or a lost connection ends the check as Ctrl-C does: with its report.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        for part, step in steps:
            write()
            began = time.monotonic()
            try:
                step(part)
            finally:
                part.seconds = time.monotonic() - began
            print(f"{part.name}: {report.verdict(part)} ({report.tally(part)})", flush=True)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        write()
        print(f"The report is in {options.report}")
    if failures := report.failures(parts):
        print(failures, file=sys.stderr)
    return int(any(part.has_failed for part in parts))


if __name__ == "__main__":
    sys.exit(main())
