"""The examples in the manual's page on kernels."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "kernels.md"


def test_every_example_passes_its_own_assertion(device, monkeypatch):
    monkeypatch.setenv("ASYNCACCEL_DEVICE", device.kind)
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert examples
    namespace = {}
    for example in examples:
        assert "assert " in example
        exec(example, namespace)
        assert namespace["queue"].device.kind == device.kind
