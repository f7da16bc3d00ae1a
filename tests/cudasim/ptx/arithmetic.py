"""Translates the instructions that compute on registers."""

from __future__ import annotations

from collections.abc import Callable

from frame import Handler, Op
from syntax import TYPE_BITS, Name, Number, Unsupported, Variable
from values import FLOATS, HALVES, c_type, decode, encode

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_LIBM = {"sqrt": "sqrt", "sin": "sin", "cos": "cos", "tanh": "tanh", "ex2": "exp2", "lg2": "log2"}
_LIBM |= {"abs": "fabs", "fma": "fma", "mad": "fma"}
_TO_INTEGRAL = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_COMPARISONS = {
    "eq": "{0} == {1}",
    "ne": "({0} < {1} || {0} > {1})",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "gt": "{0} > {1}",
    "ge": "{0} >= {1}",
    "lo": "{0} < {1}",
    "ls": "{0} <= {1}",
    "hi": "{0} > {1}",
    "hs": "{0} >= {1}",
    "equ": "!({0} < {1} || {0} > {1})",
    "neu": "{0} != {1}",
    "ltu": "!({0} >= {1})",
    "leu": "!({0} > {1})",
    "gtu": "!({0} <= {1})",
    "geu": "!({0} < {1})",
    "num": "!__builtin_isunordered({0}, {1})",
    "nan": "__builtin_isunordered({0}, {1})",
}
_FLOAT_TESTS = {
    "finite": "__builtin_isfinite({0})",
    "infinite": "!!__builtin_isinf({0})",
    "number": "!__builtin_isnan({0})",
    "notanumber": "!!__builtin_isnan({0})",
    "normal": "(__builtin_isnormal({0}) || {0} == 0)",
    "subnormal": "(__builtin_isfinite({0}) && !__builtin_isnormal({0}) && {0} != 0)",
}


def per_lane(type_: str, values: list[str], compute: Callable[[str, list[str]], str]) -> str:
    """Applies `compute(lane type, lane values)` to a scalar, or to each half of a packed pair."""
    if not type_.endswith("x2"):
        return compute(type_, values)
    low, high = (compute(type_[:-2], _lane(type_, values, shift)) for shift in (0, 16))
    return f"((u32)(u16)({low}) | (u32)(u16)({high}) << 16)"


def _lane(type_: str, values: list[str], shift: int) -> list[str]:
    return [f"(({c_type(type_[:-2])})({value} >> {shift}))" for value in values]


def _limits(type_: str) -> tuple[int, int]:
    bits = TYPE_BITS[type_]
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if type_[0] == "s" else (0, (1 << bits) - 1)


def _saturate(value: str, type_: str) -> str:
    low, high = _limits(type_)
    return f"sim_clamp({value}, (s64){low % 2**64}ull, {high}ull)"


def _finish_float(op: Op, value: str, type_: str, rounding: str = "SIM_RN") -> str:
    if op.has("sat"):
        value = f"sim_saturate({value})"
    if op.has("relu"):
        value = f"sim_max({value}, 0, 1)"
    flush = op.has("ftz") and (op.name != "cvt" or type_ == "f32")
    return encode(value, type_, flush, rounding)


def _float(op: Op, type_: str, stored: list[str]) -> str:
    values = [decode(value, type_, op.has("ftz")) for value in stored]
    suffix = "f" if type_ == "f32" else ""
    name, rounding = op.name, op.rounding()
    op.pick("approx", "full")
    if name == "rcp":
        name, values = "div", ["1", *values]
    if rounding != "SIM_RN" and type_ not in HALVES:
        operation = "fma" if name == "mad" else name
        arguments = ", ".join([*values, "0", "0"][:3])
        value = f"{type_}_directed(SIM_{operation.upper()}, {rounding}, {arguments})"
    elif name in _OPERATORS:
        value = f"({values[0]} {_OPERATORS[name]} {values[1]})"
    elif name in ("min", "max"):
        value = values[0]
        for other in values[1:]:
            value = f"sim_{name}({value}, {other}, {int(op.has('NaN'))})"
    elif name == "neg":
        value = f"(-{values[0]})"
    elif name == "rsqrt":
        value = f"(1 / __builtin_sqrt({values[0]}))"
    elif name == "copysign":
        value = f"__builtin_copysign{suffix}({values[1]}, {values[0]})"
    else:
        value = f"__builtin_{_LIBM[name]}{suffix}({', '.join(values)})"
    return _finish_float(op, value, type_, rounding)


def _integer(op: Op, type_: str, values: list[str]) -> str:
    name, a, b = op.name, values[0], values[-1]
    if name in ("div", "rem"):
        return f"SIM_{name.upper()}_{type_[0].upper()}({a}, {b})"
    if name in ("min", "max"):
        value = f"({a} {'<' if name == 'min' else '>'} {b} ? {a} : {b})"
        return f"({value} < 0 ? 0 : {value})" if op.has("relu") else value
    if name == "neg":
        return f"(0 - {a})"
    if name == "abs":
        return f"({a} < 0 ? 0 - {a} : {a})"
    if op.has("sat"):
        return _saturate(f"(s64){a} {_OPERATORS[name]} {b}", type_)
    return f"({a} {_OPERATORS[name]} {b})"


def _contracted(op: Op) -> str | None:
    """ptxas may fuse a product into a sum, if neither names its rounding. Here it always does."""
    frame, (a, b) = op.frame, op.sources()
    if op.name == "mul":
        if op.is_guarded:
            return None
        size = op.bits // 8
        x, y = (frame.id(Variable("factor", "reg", op.type, size, size)) for _ in range(2))
        code = f"{x} = {a}, {y} = {b}; {op.write(f'{x} * {y}')}"
        frame.products[op.named(op.operands[0])] = x, y
        return code
    fma, sign = "__builtin_fmaf" if op.type == "f32" else "__builtin_fma", _OPERATORS[op.name]
    first, second = (
        frame.products.get(op.named(operand)) if isinstance(operand, Name) else None
        for operand in op.operands[1:]
    )
    if first:
        return op.write(f"{fma}({first[0]}, {first[1]}, {sign}({b}))")
    return op.write(f"{fma}({sign}{second[0]}, {second[1]}, {a})") if second else None


def _arithmetic(op: Op) -> str:
    is_plain = op.type in ("f32", "f64") and not op.modifiers
    if is_plain and op.name in ("mul", "add", "sub") and (code := _contracted(op)):
        return code
    if op.type.removesuffix("x2") in FLOATS:
        return op.write(per_lane(op.type, op.sources(), lambda *lane: _float(op, *lane)))
    if op.name in ("mul", "mad", "madc", "mul24", "mad24"):
        return _multiply(op)
    if op.name in ("addc", "subc") or op.has("cc"):
        return _with_carry(op, *op.sources())
    return op.write(per_lane(op.type, op.sources(), lambda *lane: _integer(op, *lane)))


def _multiply(op: Op) -> str:
    half, sign, bits = op.pick("lo", "hi", "wide"), op.type[0], op.bits
    a, b, shift = op.read(1), op.read(2), op.bits
    if op.name.endswith("24"):
        a, b, shift = f"({a} << 8 >> 8)", f"({b} << 8 >> 8)", 16
    type_ = f"{sign}{bits * 2}" if half == "wide" else op.type
    if half == "lo":
        product = f"({a} * {b})"
    else:
        product = f"(({sign}{max(bits * 2, 64)}){a} * {b} >> {shift if half == 'hi' else 0})"
    if op.name.startswith("mul"):
        return op.write(product, type_)
    if op.name == "madc" or op.has("cc"):
        return _with_carry(op, product, op.read(3))
    total = f"{product} + {op.read(3, type_)}"
    return op.write(_saturate(total, type_) if op.has("sat") else total, type_)


def _with_carry(op: Op, a: str, b: str) -> str:
    sign, word = "-" if op.name.startswith("sub") else "+", f"(u{op.bits})"
    total = f"(u{op.bits * 2}){word}{a} {sign} {word}{b}"
    if op.name.endswith("c"):
        total += f" {sign} carry"
    carry = f"carry = total >> {op.bits} & 1;" if op.has("cc") else ""
    return f"{{ u{op.bits * 2} total = {total}; {op.write('total')} {carry} }}"


def _logic(op: Op) -> str:
    if op.name in _OPERATORS:
        return op.write(f"{op.read(1)} {_OPERATORS[op.name]} {op.read(2)}")
    return op.write(("!" if op.name == "cnot" or op.type == "pred" else "~") + op.read(1))


def _shift(op: Op) -> str:
    value, count = op.read(1), op.read(2, "u32")
    operator = "<<" if op.name == "shl" else ">>"
    beyond = f"{value} >> {op.bits - 1}" if op.name == "shr" and op.type[0] == "s" else "0"
    return op.write(f"{count} < {op.bits} ? {value} {operator} {count} : {beyond}")


def _bit_count(op: Op, index: int) -> str:
    """An operand brought into 0..32 by the .clamp or .wrap modifier."""
    count = op.read(index, "u32")
    return (
        f"({count} < 32 ? {count} : 32)"
        if op.pick("clamp", "wrap") == "clamp"
        else f"({count} & 31)"
    )


def _funnel_shift(op: Op) -> str:
    pair, count = f"((u64){op.read(2)} << 32 | {op.read(1)})", _bit_count(op, 3)
    return op.write(
        f"{pair} << {count} >> 32" if op.pick("l", "r") == "l" else f"{pair} >> {count}"
    )


def _lop3(op: Op) -> str:
    table = op.operands[4]
    if not isinstance(table, Number):
        raise Unsupported("the truth table is not a constant")
    terms = [
        " & ".join(("" if row & (4 >> i) else "~") + op.read(1 + i) for i in range(3))
        for row in range(8)
        if table.value >> row & 1
    ]
    return op.write(" | ".join(f"({term})" for term in terms) or "0")


def _count_bits(op: Op) -> str:
    value = op.read(1)
    if op.name == "popc":
        return op.write(f"__builtin_popcountll({value})", "u32")
    if op.name == "clz":
        return op.write(f"{op.bits} - sim_bit_length({value})", "u32")
    length = f"sim_bit_length({value} < 0 ? ~{value} : {value})"
    if op.has("shiftamt"):
        return op.write(f"{length} ? {op.bits} - {length} : -1", "u32")
    return op.write(f"{length} - 1", "u32")


def _extract_bits(op: Op) -> str:
    field = f"{op.read(2, 'u32')}, {op.read(3, 'u32')}"
    return op.write(f"sim_bfe({op.read(1)}, {field}, {op.bits}, {int(op.type[0] == 's')})")


def _extend_bits(op: Op) -> str:
    return op.write(f"sim_bfe({op.read(1)}, 0, {_bit_count(op, 2)}, 32, {int(op.type[0] == 's')})")


def _insert_bits(op: Op) -> str:
    return op.write(
        f"sim_bfi({op.read(1)}, {op.read(2)}, {op.read(3, 'u32')}, {op.read(4, 'u32')})"
    )


def _dot_product(op: Op) -> str:
    a_sign, b_sign = (type_[0] for type_ in op.types)
    a, b = op.read(1, "u32"), op.read(2, "u32")
    width = 8 if op.name == "dp4a" else 16
    first = 2 if op.pick("lo", "hi") == "hi" else 0
    terms = [
        f"({a_sign}{width})({a} >> {i * width}) * ({b_sign}8)({b} >> {(first + i) * 8})"
        for i in range(32 // width)
    ]
    return op.write(" + ".join([op.read(3, "u32"), *terms]), "u32")


def _absolute_difference(op: Op) -> str:
    a, b, c = op.sources()
    return op.write(f"{c} + ({a} < {b} ? {b} - {a} : {a} - {b})")


def _condition(op: Op, type_: str, stored: list[str], negate: bool = False) -> str:
    """The comparison of setp or set, combined with its optional predicate."""
    name = op.pick(*_COMPARISONS)
    template = _COMPARISONS["neu" if name == "ne" and type_ not in FLOATS else name]
    test = template.format(*(decode(value, type_, op.has("ftz")) for value in stored))
    test = f"{'!' if negate else ''}({test})"
    combine = op.pick("and", "or", "xor")
    return f"({test} {_OPERATORS[combine]} {op.read(3, 'pred')})" if combine else test


def _set_predicate(op: Op) -> str:
    stored, targets = [op.read(1), op.read(2)], op.items(0)
    if op.type.endswith("x2"):
        tests = [_condition(op, op.type[:-2], _lane(op.type, stored, shift)) for shift in (0, 16)]
    else:
        tests = [
            _condition(op, op.type, stored, negate) for negate in (False, True)[: len(targets)]
        ]
    if len(targets) == 1:
        return op.write(tests[0], "pred")
    writes = op.write("first", "pred", targets[0]) + op.write("second", "pred", targets[1])
    return f"{{ u32 first = {tests[0]}, second = {tests[1]}; {writes} }}"


def _set(op: Op) -> str:
    result, source = op.type.removesuffix("x2"), op.types[1]
    true = encode("1", result) if result in FLOATS else "-1"
    stored = [op.read(1, source), op.read(2, source)]
    return op.write(per_lane(source, stored, lambda *lane: f"{_condition(op, *lane)} ? {true} : 0"))


def _select_by_sign(op: Op) -> str:
    sign = decode(op.read(3, op.types[1]), op.types[1], op.has("ftz"))
    return op.write(f"{sign} >= 0 ? {op.read(1)} : {op.read(2)}")


def _convert_value(op: Op, target: str, source: str, stored: str) -> str:
    value = decode(stored, source, op.has("ftz") and source == "f32")
    if integral := op.pick(*_TO_INTEGRAL):
        value = f"__builtin_{_TO_INTEGRAL[integral]}({value})"
    if target in FLOATS:
        rounding = op.rounding()
        if rounding != "SIM_RN" and target not in HALVES:
            value = f"{target}_round({value}, {rounding})"
        return _finish_float(op, value, target, rounding)
    saturate = op.has("sat")
    if source not in FLOATS:
        return _saturate(value, target) if saturate else value
    bits = TYPE_BITS[target]
    nan = 1 << bits - 1 if source == "f64" or bits == 64 else 0
    return f"sim_to_{'signed' if target[0] == 's' else 'unsigned'}({value}, {bits}, {nan}ull)"


def _convert(op: Op) -> str:
    target, source = op.types
    values = [_convert_value(op, target.removesuffix("x2"), source, v) for v in op.sources(source)]
    if target.endswith("x2"):
        return op.write(f"(u32){values[0]} << 16 | {values[1]}")
    return op.write(values[0])


HANDLERS: dict[str, Handler] = {
    **dict.fromkeys(("add", "sub", "mul", "mad", "fma", "div", "rem", "abs", "neg"), _arithmetic),
    **dict.fromkeys(("addc", "subc", "madc", "mul24", "mad24", "min", "max"), _arithmetic),
    **dict.fromkeys(("rcp", "sqrt", "rsqrt", "sin", "cos", "tanh", "ex2", "lg2"), _arithmetic),
    **dict.fromkeys(("and", "or", "xor", "not", "cnot"), _logic),
    **dict.fromkeys(("popc", "clz", "bfind"), _count_bits),
    "copysign": _arithmetic,
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "lop3": _lop3,
    "bfe": _extract_bits,
    "bfi": _insert_bits,
    "bmsk": lambda op: op.write(f"((1ull << {_bit_count(op, 2)}) - 1) << {_bit_count(op, 1)}"),
    "szext": _extend_bits,
    "brev": lambda op: op.write(f"sim_reverse_bits({op.read(1)}) >> {64 - op.bits}"),
    "prmt": lambda op: op.write(f"sim_permute({', '.join(op.sources())})"),
    "fns": lambda op: op.write(f"sim_find_nth_set({', '.join(op.sources())})"),
    "dp4a": _dot_product,
    "dp2a": _dot_product,
    "sad": _absolute_difference,
    "setp": _set_predicate,
    "set": _set,
    "selp": lambda op: op.write(f"{op.read(3, 'pred')} ? {op.read(1)} : {op.read(2)}"),
    "slct": _select_by_sign,
    "testp": lambda op: op.write(_FLOAT_TESTS[op.pick(*_FLOAT_TESTS)].format(op.read(1)), "pred"),
    "mov": lambda op: op.write(op.read(1)),
    "cvt": _convert,
}
