"""What LLVM is told about a loop, as metadata on the branch that repeats it."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import Any

from llvmlite import ir


class Hint(Enum):
    #: Rarely run, so not worth the time to vectorise or unroll.
    COLD = auto()
    #: Says nothing, but a loop without a hint may get that of the loop around it.
    HOT = auto()
    #: A few passes, their number unknown: unrolling would add more tests than it saves.
    SHORT = auto()
    #: A constant number of passes. LLVM would unroll it first, and then have no loop to vectorise.
    VECTORISE_FIRST = auto()


_BYTECODE_OFFSET = re.compile(r"B(\d+)")  # Numba names each block for its place in the bytecode.


def mark_python_loops(module: Any) -> None:
    """Give `Hint.SHORT` to each loop that Numba lowered into `module` from Python code."""
    for function in module.functions:
        for block in function.blocks:
            if block.is_terminated and _jumps_back(block):
                attach(Hint.SHORT, block.terminator)


def _jumps_back(block: Any) -> bool:
    targets = (item.name for item in block.terminator.operands if isinstance(item, ir.Block))
    here = _BYTECODE_OFFSET.match(block.name)
    return here is not None and any(
        there and int(there[1]) <= int(here[1])
        for there in map(_BYTECODE_OFFSET.fullmatch, targets)
    )


def attach(hint: Hint, branch: Any) -> None:
    module = branch.module

    def node(name: str, *values: Any) -> Any:
        return module.add_metadata([ir.MetaDataString(module, f"llvm.loop.{name}"), *values])

    vectorised = node("isvectorized", ir.IntType(32)(1))
    if hint is Hint.COLD:
        nodes = [node("unroll.disable"), vectorised]
    elif hint is Hint.HOT:
        nodes = [node("mustprogress")]
    elif hint is Hint.SHORT:
        nodes = [node("unroll.runtime.disable")]
    else:
        nodes = [node("unroll.disable"), node("vectorize.followup_vectorized", vectorised)]
    # A loop's identity must refer to itself, which `add_metadata` cannot express.
    identity = ir.MDValue(module, nodes, name=str(len(module.metadata)))
    identity.operands = (identity, *nodes)
    branch.set_metadata("llvm.loop", identity)
