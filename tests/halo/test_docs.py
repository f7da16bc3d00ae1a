import re

from support import ROOT, run_script


def test_the_first_program_of_the_manual_page_runs(device):
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "halos.md").read_text(), re.DOTALL)
    assert "assert aa.run" in program[1]
    run_script(program[1], device)
