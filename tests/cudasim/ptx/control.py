"""Translates branches, calls, barriers and warp operations."""

from __future__ import annotations

from frame import Handler, Op
from syntax import Function, Group, Label, Name, Operand, Unsupported, Variable

# Functions that the driver provides: their C name, and the sizes of their results and parameters.
_SYSTEM_CALLS = {
    "vprintf": ("sim_vprintf", [4, 8, 8]),
    "__assertfail": ("sim_assert_fail", [8, 8, 4, 8, 8]),
}


def _branch(op: Op) -> str:
    op.pick("uni")
    return f"goto {op.label(op.operands[0])};"


def _indexed_branch(op: Op) -> str:
    op.pick("idx", "uni")
    table = op.named(op.operands[1])
    if not isinstance(table, Label):
        raise Unsupported("expected a table of branch targets")
    cases = " ".join(f"case {i}: goto {op.label(Name(n))};" for i, n in enumerate(table.targets))
    return f"switch ({op.read(0, 'u32')}) {{ {cases} default: sim_trap(t); }}"


def _call_argument(op: Op, operand: Operand) -> Variable:
    symbol = op.named(operand)
    if not isinstance(symbol, Variable) or symbol.space != "param":
        raise Unsupported("arguments must be in .param space")
    return symbol


def _call(op: Op) -> str:
    op.pick("uni")
    target = op.operands[isinstance(op.operands[0], Group)]
    groups = [operand for operand in op.operands if isinstance(operand, Group)]
    arguments = [_call_argument(op, item) for group in groups for item in group.items]
    sizes = [argument.size for argument in arguments]
    callee = op.named(target)
    if not isinstance(callee, Function):
        op.frame.calls_indirectly = True
        name = f"sim_callee(t, {op.read(target, 'u64')}, {signature(sizes)})"
    else:
        if callee.body is None and callee.name in _SYSTEM_CALLS:
            name, expected = _SYSTEM_CALLS[callee.name]
        else:
            name = op.frame.names.of(callee)
            expected = [variable.size for variable in (*callee.results, *callee.params)]
            op.frame.callees[callee] = None
        if sizes != expected or callee.is_kernel:
            raise Unsupported(f"the call does not match the definition of {callee.name}")
    pointers = ", ".join(op.frame.param(argument) for argument in arguments)
    return f"{name}(t, (u8 *[]){{{pointers or 0}}});"


def signature(sizes: list[int]) -> str:
    """A C string that is equal for an indirect call and the functions that it may reach."""
    return f'"{",".join(map(str, sizes))}"'


def _return(op: Op) -> str:
    op.pick("uni")
    if op.name == "ret" or op.frame.function.is_kernel:
        return "goto done;"
    op.frame.needs_fibers = True
    return "sim_exit(t);"


def _barrier(op: Op) -> str:
    op.frame.needs_fibers = True
    op.pick("sync", "aligned", "cta")
    if op.has("warp"):
        return f"sim_warp(t, SIM_SYNC, {op.read(0, 'u32')}, 0, 0);"
    reduces = op.has("red")
    number, count, *_ = (
        *(op.read(o, "u32") for o in (op.operands[1:-1] if reduces else op.operands)),
        "0",
    )
    if not reduces:
        return f"sim_barrier(t, {number}, {count}, 0, {int(not op.has('arrive'))});"
    reduction, vote = op.pick("popc", "and", "or"), op.read(op.operands[-1], "pred")
    votes = f"sim_barrier(t, {number}, {count}, {'!' if reduction == 'and' else ''}{vote}, 1)"
    return op.write({"popc": votes, "and": f"!{votes}", "or": f"!!{votes}"}[reduction])


def _warp(op: Op, operation: str, value: str, argument: str, type_: str) -> str:
    """A warp operation whose last operand is its mask and whose result is `d` or `d|p`."""
    if not op.has("sync"):
        raise Unsupported("only the .sync form is supported")
    op.frame.needs_fibers = True
    mask = op.read(op.operands[-1], "u32")
    target, *flag = op.items(0)
    call = f"sim_warp(t, SIM_{operation.upper()}, {mask}, {value}, {argument})"
    writes = op.write("result", type_, target)
    if flag:
        writes += op.write("result >> 32", "pred", flag[0])
    return f"{{ u64 result = {call}; {writes} }}"


def _shuffle(op: Op) -> str:
    mode = op.pick("up", "down", "bfly", "idx")
    lane = f"sim_shuffle_source(t, SIM_{mode.upper()}, {op.read(2)}, {op.read(3)})"
    return _warp(op, "shuffle", op.read(1), lane, "b32")


def _vote(op: Op) -> str:
    return _warp(
        op, "vote_" + op.pick("all", "any", "uni", "ballot"), op.read(1, "pred"), "0", op.type
    )


def _match(op: Op) -> str:
    return _warp(op, "match_" + op.pick("any", "all"), op.read(1), "0", "b32")


def _reduce(op: Op) -> str:
    if op.type not in ("u32", "s32", "b32"):
        raise Unsupported("only integers are supported")
    operation = op.pick("add", "min", "max", "and", "or", "xor")
    return _warp(op, "reduce_" + operation, op.read(1), "0", op.type)


def _active_mask(op: Op) -> str:
    op.frame.needs_fibers = True
    op.frame.sites += 1
    site = f"{op.frame.names.numbers[op.frame.function]}ull << 32 | {op.frame.sites}"
    return op.write(f"sim_warp(t, SIM_ACTIVE_MASK, 0, {site}, 0)")


HANDLERS: dict[str, Handler] = {
    "bra": _branch,
    "brx": _indexed_branch,
    "call": _call,
    "ret": _return,
    "exit": _return,
    "trap": lambda op: "sim_trap(t);",
    "brkpt": lambda op: "sim_trap(t);",
    "nanosleep": lambda op: f"sim_sleep(t, {op.read(0)});",
    "bar": _barrier,
    "barrier": _barrier,
    "shfl": _shuffle,
    "vote": _vote,
    "match": _match,
    "redux": _reduce,
    "elect": lambda op: _warp(op, "elect", "0", "0", "b32"),
    "activemask": _active_mask,
}
