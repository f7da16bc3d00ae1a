"""The report, in Markdown."""

from collections import Counter, defaultdict
from datetime import UTC, datetime

from tabulate import tabulate

from .running import FAILURES

SMOKE, RULES, BENCHMARKS = "Smoke test", "The simulator's rules", "Benchmarks"
COLUMNS = ("Work", "Peer", "Ours", "Peer's", "Ratio", "Target")
#: Further failures are only named, and a long output loses its middle.
_MOST_DETAILS, _MOST_LINES = 40, 80

_SIMULATED = """**This ran on the simulated driver, not on a GPU.** It shows that the check works, \
and says nothing about any GPU's behaviour or speed."""
_QUICK = "With `--quick`, the benchmarks were tiny, and only one test file and one example ran."
_RULES = """A rule that *failed* is one that the package or its tests rely on. One that *differs* \
is a worst case of the simulator's that this driver did not show. What CUDA leaves undefined is \
not probed: the contents of new memory, overlapping or misdirected copies, and the use of memory, \
functions or modules outside their lifetime."""


def verdict(part):
    if part.seconds is None:
        return "not run"
    if part.has_failed:
        return "FAILED" if part.having(*FAILURES) else "FAILED to check anything"
    return "passed as far as it ran" if part.having("cut") else "passed"


def tally(part):
    counts = Counter(result.outcome for result in part.results.values())
    return ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def _table(rows, headers):
    cells = [[str(cell).replace("|", r"\|").replace("\n", " ") for cell in row] for row in rows]
    return tabulate(cells, headers, "github", disable_numparse=True)


def _block(text):
    lines = [line[:300] for line in text.strip().splitlines()]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES // 2 : -_MOST_LINES // 2] = ["[...]"]
    return "\n".join(["````text", *lines, "````"])


def _of_all(parts, *outcomes):
    return [each for part in parts for each in part.having(*outcomes).items()]


def failures(parts):
    found = _of_all(parts, *FAILURES)
    told = [f"### `{name}` {each.outcome}\n\n{_block(each.detail)}" for name, each in found]
    named = [f"- `{name}` {each.outcome}" for name, each in found[_MOST_DETAILS:]]
    return "\n\n".join([*told[:_MOST_DETAILS], "\n".join(named)]).strip()


def _machine(machine):
    gpus = [
        (
            f"cuda:{index}",
            f"{gpu['name']}, {gpu['bytes'] / 2**30:.0f} GiB, compute capability {gpu['capability']}"
            + ", for one process at a time" * gpu["is_exclusive"],
        )
        for index, gpu in enumerate(machine["gpus"])
    ]
    return _table([*gpus, *machine["versions"].items()], ["What", "Which"])


def _summary(parts):
    rows = [(p.name, verdict(p), tally(p), f"{p.seconds or 0:.0f} s") for p in parts]
    return _table(rows, ["Part", "Verdict", "Results", "The check spent"])


def _cut(parts):
    files = defaultdict(dict)
    for name, result in _of_all(parts, "cut"):
        file, _, test = name.partition("::")
        files[file][test] = result.detail
    rows = [
        (file, "all" if "" in tests else len(tests), ", ".join(filter(tests.get, tests)))
        for file, tests in files.items()
    ]
    return rows and _table(rows, ["File", "Tests not run", "Was running"])


def _skipped(parts):
    reasons = defaultdict(Counter)
    for name, result in _of_all(parts, "skipped"):
        reasons[result.detail][name.partition("::")[0].removeprefix("tests/")] += 1
    rows = [(reason, files.total(), ", ".join(files)) for reason, files in reasons.items()]
    return rows and _table(rows, ["Reason", "Tests", "Files"])


def _rules(part):
    rows = [
        (
            name.partition("::test_")[2].replace("_", " ") or name,
            "holds" if outcome == "passed" else outcome,
            "" if outcome in FAILURES else detail,
        )
        for name, (outcome, detail) in part.results.items()
    ]
    return rows and f"{_RULES}\n\n{_table(rows, ['Rule', 'On this driver', 'Note'])}"


def _benchmarks(part):
    if not part.rows:
        return ""
    table = _table(part.rows, COLUMNS[: len(part.rows[0])])
    if len(part.rows[0]) < len(COLUMNS):
        return f"These rows ran. Their times are no GPU figures, and are left out.\n\n{table}"
    return f"One run on cuda:0. A missed target does not fail the check.\n\n{table}"


def markdown(machine, parts, is_quick):
    named = {part.name: part for part in parts}
    smoke = named[SMOKE].having("passed")
    sections = {
        "Machine": _machine(machine),
        "Failures": failures(parts),
        "Cut by the time budget": _cut(parts),
        BENCHMARKS: _benchmarks(named[BENCHMARKS]),
        RULES: _rules(named[RULES]),
        "Skipped": _skipped(parts),
        # The solver's output holds a time, which on the simulated driver must not be shown.
        SMOKE: "".join(_block(smoke[name].detail) for name in smoke if "-m asyncaccel" in name),
    }
    paragraphs = [
        f"# GPU check, {datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        machine["is_simulated"] and _SIMULATED,
        is_quick and _QUICK,
        _summary(parts),
        *(f"## {title}\n\n{text}" for title, text in sections.items() if text),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"
