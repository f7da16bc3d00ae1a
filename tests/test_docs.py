"""Every Python block of the README and the manual runs, and prints what its page shows.

A page runs from top to bottom, in an empty folder:

- A block that imports asyncaccel is a whole program. Any other carries on from the one before.
- A `text` block is the output of the block before it, with `...` for what varies.
- A block that begins with `# name.py` is saved as that file. One that begins with
  `# Run with: mpiexec -n 2 python name.py`, or another command, is saved and run that way.
"""

import doctest
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import markdown
import pytest
from support import ROOT

import asyncaccel as aa

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]
FENCE = re.compile(r"^```(python|sh)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.S | re.M)
HEADER = re.compile(r"# (?:Run with: (?P<command>.*) )?(?P<file>\w+\.py)\n")
#: Any other import that fails is a mistake in the page.
OPTIONAL = {"torch"}
NEED_A_GPU = {"cuda", "cupy"}


class Block(NamedTuple):
    language: str
    source: str
    output: str | None
    line: int


def blocks_of(text):
    """Refuses a page with code in any other form, such as a `py` fence or an indented block."""
    found = list(FENCE.finditer(text))
    rest = FENCE.sub("", text)
    is_hidden = "```" in rest or "~~~" in rest or "<pre" in markdown.markdown(rest)
    assert not is_hidden, "code that would not be run"
    for match in found:
        if match[1] == "sh":
            assert match[3] is None, "output that would not be compared"
            is_shell = subprocess.run(["bash", "-n"], input=match[2], text=True).returncode == 0
            assert is_shell, "code that would not be run"
    blocks = [Block(*match.groups(), text.count("\n", 0, match.start(2)) + 1) for match in found]
    return [block for block in blocks if block.language == "python"]


def imports_of(block):
    return set(re.findall(r"^(?:import|from) (\w+)", block.source, re.M))


def skip_if_it_cannot_run(block, device):
    for name in imports_of(block):
        if name in NEED_A_GPU and device.kind != "cuda":
            pytest.skip(f"imports {name}, which needs a GPU")
        if name in OPTIONAL and not importlib.util.find_spec(name):
            pytest.skip(f"imports {name}, which is not installed")


def run_command(command, file, device):
    variables = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTEST_ADDOPTS": f"-k {device.kind}",  # its plugin would run both backends
    }
    done = subprocess.run(
        [*shlex.split(command), file],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_block(page, block, names, device, capsys):
    skip_if_it_cannot_run(block, device)
    if header := HEADER.match(block.source):
        Path(header["file"]).write_text(block.source)
        if not header["command"]:
            return
        printed = run_command(header["command"], header["file"], device)
    else:
        if "asyncaccel" in imports_of(block):
            names.clear()
        names["__name__"] = "__main__"
        # The blank lines make a traceback point into the page.
        exec(compile("\n" * (block.line - 1) + block.source, str(page), "exec"), names)
        printed = capsys.readouterr().out

    if block.output is None:
        assert "assert " in block.source, "the block neither shows its output nor asserts"
    elif not doctest.OutputChecker().check_output(block.output, printed, doctest.ELLIPSIS):
        assert printed == block.output
    for saved in re.findall(r'"(\w+\.(?:json|npy|png))"', block.source):
        assert Path(saved).stat().st_size


@pytest.fixture
def run(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ASYNCACCEL_DEVICE", device.kind)
    monkeypatch.chdir(tmp_path)
    assert aa.device().kind == device.kind
    names = {}
    return lambda page, block: run_block(page, block, names, device, capsys)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.stem)
def test_a_page_runs_and_prints_what_it_shows(run, page, subtests):
    for block in blocks_of(page.read_text()):
        with subtests.test(line=block.line):
            run(page, block)


@pytest.mark.parametrize(
    "text",
    [
        "```py\nf(x)\n```\n",
        "```\nf(x)\n```\n",
        "```text\nf(x)\n```\n",
        "```sh\nf(x)\n```\n",
        "~~~python\nf(x)\n~~~\n",
        "Like this:\n\n    f(x)\n",
        "- Like this:\n  ```python\n  f(x)\n  ```\n",
    ],
)
def test_no_other_form_of_code_escapes(text):
    with pytest.raises(AssertionError, match="code that would not be run"):
        blocks_of(text)


def test_other_output_than_the_page_shows_fails(run):
    (block,) = blocks_of("```python\nprint(1 + 1)\n```\n\n```text\n3\n```\n")
    with pytest.raises(AssertionError):
        run("page.md", block)
