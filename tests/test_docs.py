"""The Python blocks of the README and the manual run as they are written."""

import re
import runpy

import pytest
from support import ROOT, run_script

import asyncaccel as aa

BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)


#: A `py` block of the README is a few lines out of a solver. This gives it the names that it uses.
SOLVER = """
@aa.kernel
def spmv(i, matrix, x, y):
    y[i] = matrix[i] * x[i]

@aa.kernel
def dot(i, x, y):
    return x[i] * y[i]

async def solve(comm):
    n, interior, boundary = 4, range(3), range(3, 4)
    with await aa.Halo.from_ghosts(comm, n, [n * (1 - comm.rank)]) as halo:
        async with aa.Queue() as q:
            matrix, p, ap, p_ap = q.full(n, 2.0), q.full(n + 1, 3.0), q.zeros(n), q.zeros(1)
            exec(excerpt, globals() | locals())
            return (await q.to_host(p_ap)).item()

results = aa.run(solve, ranks_per_process=2)
"""


def blocks(page):
    """Each block's source, and the text block right after it if there is one."""
    text = (ROOT / page).read_text()
    found = BLOCK.findall(text)
    assert len(found) == text.count("```python") > 0
    return found


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNCACCEL_DEVICE", device.kind)
    monkeypatch.chdir(tmp_path)

    def run(source, names=None):
        (tmp_path / "program.py").write_text(source)
        return runpy.run_path("program.py", names, run_name="__main__")

    return run


def test_the_readme_runs_from_top_to_bottom(run):
    names = {}
    for source, _ in blocks("README.md"):
        names = run(source, names)
    (excerpt,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)
    assert run(SOLVER, {"aa": aa, "excerpt": excerpt})["results"] == [144, 144]


@pytest.mark.parametrize("step", range(len(blocks("docs/tutorial.md"))))
def test_each_tutorial_step_prints_what_the_page_shows(run, step, capsys):
    source, output = blocks("docs/tutorial.md")[step]
    run(source)
    assert capsys.readouterr().out == output


@pytest.mark.parametrize("page", ["services", "several-gpus"])
def test_a_page_runs_from_top_to_bottom_and_prints_what_it_shows(run, page, capsys):
    names = {}
    for source, output in blocks(f"docs/{page}.md"):
        names = run(source, names)
        assert capsys.readouterr().out == output


def test_the_recipe_for_a_hard_memory_limit_holds_on_every_gpu():
    if len(aa.devices()) == 1:
        pytest.skip("needs a GPU")
    recipe = re.search(r"^limit = .*\n.*", (ROOT / "docs/services.md").read_text(), re.M)[0]
    program = f"""
        import contextlib, cupy

        def largest(queue):
            with contextlib.suppress(MemoryError):
                for mebibytes in (32, 48, 65):
                    fitted = queue.empty(mebibytes << 20, np.uint8).size >> 20
            return fitted

        async def main():
            async with aa.Pool() as pool:
                {"; ".join(recipe.splitlines())}
                print(*set((await pool.each(largest)).values()))

        asyncio.run(main())
    """
    assert run_script(program, "cuda") == "48\n"


def test_the_profiling_page_makes_its_table_trace_and_picture(run, tmp_path, capsys):
    for source, _ in blocks("docs/profiling.md"):
        run(source)
    assert re.search(r"^scale +10 ", capsys.readouterr().out, re.MULTILINE)
    assert {"trace.json", "timeline.png"} <= {path.name for path in tmp_path.iterdir()}
