"""From a failure of Numba's to the line at fault and a short reason."""

from __future__ import annotations

import linecache
import re
from os.path import basename
from types import CodeType
from typing import Any

from ..._errors import CompileError
from ..failures import Line
from ..spec import KernelSpec
from .numba_internals import TypingError

_OURS = "asyncaccel: "  # Marks our own reasons among those that Numba collects.
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PLACE = re.compile(r'(?:File "|Raised from )(.+?)(?:", line | \()(\d+)')
_AFTER_REASON = re.compile(r"\n\s*(?:File \"|During: |There are \d+ candidate)")


def compile_error(spec: KernelSpec, target: str, reason: str, line: Line | None) -> CompileError:
    """An error that points at `line`; by default, at the top of the kernel."""
    code = spec.source.body.code
    line = line or Line(code.co_name, code.co_filename, code.co_firstlineno)
    source = linecache.getline(line.file, line.number).strip()
    error = CompileError(
        f"cannot compile kernel {spec.name!r} for {target} "
        f"with arguments ({', '.join(map(str, spec.arguments))})\n"
        f'  File "{line.file}", line {line.number}, in {line.function}\n'
        + (f"    {source}\n" if source else "")
        + reason
    )
    vars(error)["kernel_line"] = line.number
    return error


def misuse(explanation: str, location: Any = None) -> Any:
    """The error with which we refuse some code, so that `reason` gives these very words."""
    return TypingError(_OURS + explanation, loc=location)


def failing_line(error: Exception, code: CodeType) -> int | None:
    """The line of `code` that Numba was working on."""
    lines = {line for _, _, line in code.co_lines()}
    location = getattr(error, "loc", None)
    own = getattr(location, "filename", ""), getattr(location, "line", 0)
    mentioned = [(match[1], int(match[2])) for match in _PLACE.finditer(_text(error))]
    found = (
        line
        for file, line in (own, *mentioned)
        if basename(file) == basename(code.co_filename) and line in lines
    )
    return next(found, None)


def reason(error: Exception) -> str:
    """The part of a message of Numba's that says what is wrong."""
    text = _text(error)
    if ours := re.search(f"{_OURS}(.*)", text):
        return ours[1]
    text = re.sub(r"Failed in \w+ mode pipeline.*\n", "", text)
    cause = " ".join(_AFTER_REASON.split(text)[0].replace(">>>", "").split())
    cause = cause or f"Numba failed with {type(error).__name__}"
    if "Untyped global name" in cause and "<class 'function'>" in cause:
        return f"{cause}\nMark the functions that a kernel calls with @aa.function."
    if "readonly array" in cause:
        hint = "as is a host array that a GPU's kernel captures"
        return f"{cause}\nThe array is read-only, {hint}; pass a writable one."
    return cause


def _text(error: Exception) -> str:
    return _COLOUR.sub("", str(error))
