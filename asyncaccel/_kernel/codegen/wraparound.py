"""A cheaper test for negative indices that were read from memory, as in sparse and mesh kernels.

Numba computes `i + size if i < 0 else i` without a branch. That suits loops which vectorise, and
LLVM drops it where it can prove the sign. But it cannot know the sign of `columns[k]`, and there
the arithmetic delays every load: a branch that is never taken is much cheaper.

llvmlite cannot edit a parsed module, so this works on its text. Only speed depends on a match.
"""

from __future__ import annotations

import re
from collections import defaultdict

_NAME = r'%(?:"[^"]*"|[-\w$.]+)'
_FUNCTION = re.compile(r"^define .*?^}", re.MULTILINE | re.DOTALL)
_DEFINITION = re.compile(rf"^  ({_NAME}) = (.*)", re.MULTILINE)
_WRAP = re.compile(
    rf"^  (?P<test>{_NAME}) = icmp slt i64 (?P<index>{_NAME}), 0\n"
    rf"  (?P<wrapped>{_NAME}) = add i64 (?P=index), .*\n"
    rf"  {_NAME} = (?P<choice>select i1 (?P=test), i64 (?P=wrapped), i64 (?P=index))$",
    re.MULTILINE,
)

# The empty assembly keeps LLVM from turning the branch back into arithmetic.
_BRANCH = """
define internal i64 @asyncaccel.wrap(i1 %negative, i64 %wrapped, i64 %index) alwaysinline {
  br i1 %negative, label %wrap, label %keep, !prof !{!"branch_weights", i32 1, i32 2000}
wrap:
  %opaque = call i64 asm "", "=r,0"(i64 %wrapped) nounwind memory(none)
  ret i64 %opaque
keep:
  ret i64 %index
}
"""


def branch_on_loaded_indices(module: str) -> str | None:
    """Rewrite a module whose variables are in registers; None if there is nothing to change."""
    rewritten = _FUNCTION.sub(lambda match: _rewrite(match[0]), module)
    return None if rewritten == module else rewritten + _BRANCH


def _rewrite(function: str) -> str:
    loaded = _derived_from_loads(function)

    def replace(match: re.Match[str]) -> str:
        if match["index"] not in loaded:
            return match[0]
        operands = match["choice"].removeprefix("select ")
        return match[0].replace(match["choice"], f"call i64 @asyncaccel.wrap({operands})")

    return _WRAP.sub(replace, function)


def _derived_from_loads(function: str) -> set[str]:
    """The values that depend on memory, other than the packed words, which are marked invariant."""
    users = defaultdict(list)
    pending = []
    for name, instruction in _DEFINITION.findall(function):
        if instruction.startswith("load ") and "!invariant.load" not in instruction:
            pending.append(name)
        for operand in re.findall(_NAME, instruction):
            users[operand].append(name)
    found: set[str] = set()
    while pending:
        name = pending.pop()
        if name not in found:
            found.add(name)
            pending += users[name]
    return found
