"""Translates loads, stores, atomics and address conversions."""

from __future__ import annotations

from arithmetic import per_lane
from frame import Handler, Op
from syntax import Name, Number, Unsupported, Variable
from values import c_type, decode, encode, reinterpret

_SPACES = (
    "global",
    "shared",
    "shared::cta",
    "local",
    "const",
    "param",
    "param::entry",
    "param::func",
)
_ORDERINGS = ("volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "mmio")
_HINTS = (
    "weak",
    "cta",
    "cluster",
    "gpu",
    "gl",
    "sys",
    "nc",
    "ca",
    "cg",
    "cs",
    "lu",
    "cv",
    "wb",
    "wt",
)
_FENCE = "__atomic_thread_fence(__ATOMIC_SEQ_CST);"
_ATOMIC_UPDATES = {
    "add": "{0} + {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "inc": "{0} >= {1} ? 0 : {0} + 1",
    "dec": "{0} == 0 || {0} > {1} ? {1} : {0} - 1",
    "exch": "{1}",
    "cas": "{0} == {1} ? {2} : {0}",
}


def _space(op: Op) -> str:
    """The state space, '' if generic. Also consumes scopes and cache hints, which do not matter."""
    op.pick(*_HINTS, *(word for word in op.modifiers if word.startswith(("L1", "L2"))))
    return op.pick(*_SPACES).partition("::")[0]


def _ordered(op: Op, access: str) -> str:
    """Lets the block's other threads run before an access through which they may be signalling."""
    ordering = op.pick(*_ORDERINGS)
    if not ordering:
        return access
    op.frame.needs_fibers = True
    fence = _FENCE if ordering in ("acquire", "release") else ""
    return f"sim_yield(t); {fence} {access} {fence}"


def _load(op: Op) -> str:
    op.pick("v2", "v4", "v8")
    targets = op.items(0)
    pointer = op.pointer(1, _space(op), op.bits // 8 * len(targets))
    writes = " ".join(op.write(f"p[{i}]", operand=target) for i, target in enumerate(targets))
    return _ordered(op, f"{{ const {c_type(op.type)} *p = (void *){pointer}; {writes} }}")


def _store(op: Op) -> str:
    op.pick("v2", "v4", "v8")
    sources = op.items(1)
    space = _space(op)
    pointer = op.pointer(0, space, op.bits // 8 * len(sources))
    writes = " ".join(f"p[{i}] = {op.read(source)};" for i, source in enumerate(sources))
    interruption = "" if space in ("local", "param") else "SIM_BEFORE_STORE;"
    return _ordered(op, f"{{ {interruption} {c_type(op.type)} *p = (void *){pointer}; {writes} }}")


def _atomic(op: Op) -> str:
    op.pick(*_ORDERINGS, "noftz")
    returns = op.name == "atom"
    space, operation = _space(op), op.pick(*_ATOMIC_UPDATES)
    word, stored = f"u{op.bits}", c_type(op.type)
    flush = op.type == "f32" and space != "shared"

    def update(type_: str, values: list[str]) -> str:
        value = _ATOMIC_UPDATES[operation].format(*(decode(v, type_, flush) for v in values))
        return encode(f"({value})", type_, flush)

    old = reinterpret("old", word, stored)
    values = [old, *(op.read(operand) for operand in op.operands[returns + 1 :])]
    new = reinterpret(per_lane(op.type, values, update), stored, word)
    pointer = op.pointer(returns, space, op.bits // 8)
    code = f"{word} *p = (void *){pointer}, old, new; SIM_ATOMIC_UPDATE(p, old, new, ({new}));"
    if returns:
        code += op.write(old)
    # An atomic that changes nothing may be polling for another thread, which must get to run.
    if returns and (operation in ("cas", "exch") or op.operands[2] == Number(0)):
        op.frame.needs_fibers = True
        code += "if (new == old) sim_yield(t);"
    return f"{{ {code} }}"


def _convert_address(op: Op) -> str:
    to_space, address = op.has("to"), op.read(1)
    if _space(op) == "shared":
        address += f" {'-' if to_space else '+'} (u64)t->block->shared"
    return op.write(address)


def _is_in_space(op: Op) -> str:
    address = op.read(1, "u64")
    shared = f"({address} - (u64)t->block->shared < t->block->shared_bytes)"
    local = f"({address} - (u64)t->local < t->local_used)"
    return op.write(
        {"shared": shared, "local": local, "global": f"!{shared} && !{local}"}[_space(op)], "pred"
    )


def _copy_async(op: Op) -> str:
    """Copies at once, which leaves nothing to commit or wait for."""
    op.pick("async")
    if op.pick("commit_group", "wait_group", "wait_all"):
        return ";"
    _space(op)
    size = op.operands[2]
    if not isinstance(size, Number):
        raise Unsupported("the size is not a constant")
    count = op.read(3 if len(op.operands) > 3 else 2, "u32")
    if isinstance(op.operands[-1], Name):
        last = op.named(op.operands[-1])
        if isinstance(last, Variable) and last.type == "pred":
            count = f"{count} ? 0 : {size.value}"
    return (
        f"{{ u32 n = {count}; u8 *to = {op.pointer(0, 'shared', size.value)};"
        f" const u8 *from = n ? {op.pointer(1, 'global', size.value)} : 0;"
        f" for (u32 i = 0; i < {size.value}; i++) to[i] = i < n ? from[i] : 0; }}"
    )


def _fence(op: Op) -> str:
    op.pick(*_ORDERINGS, *_HINTS)
    return _FENCE


def _prefetch(op: Op) -> str:
    _space(op)
    return ";"


HANDLERS: dict[str, Handler] = {
    "ld": _load,
    "ldu": _load,
    "st": _store,
    "atom": _atomic,
    "red": _atomic,
    "cvta": _convert_address,
    "isspacep": _is_in_space,
    "cp": _copy_async,
    "membar": _fence,
    "fence": _fence,
    "prefetch": _prefetch,
    "prefetchu": _prefetch,
}
