"""The Python blocks of the Scheduler's page run, and give what it shows."""

import re
import runpy

from support import ROOT


def test_the_page_shows_what_its_programs_give(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("ASYNCACCEL_DEVICE", device.kind)
    page = (ROOT / "docs" / "scheduler.md").read_text()
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    program = tmp_path / "program.py"
    program.write_text("\n".join(text for kind, text in blocks if kind == "python"))
    names = runpy.run_path(str(program))

    def essence(message):
        return re.sub(r"0x\w+|\S*program.py:\d+", "", message).split()

    shown = dict(blocks)
    assert capsys.readouterr().out == shown["text"]
    assert essence(names["message"]) == essence(shown[""])
