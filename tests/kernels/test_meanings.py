"""The manual's table of what a kernel means, held against Python's own arithmetic."""

import itertools
import math
import operator
import random
from typing import NamedTuple

import numpy as np
import pytest

import asyncaccel as aa

INTEGERS = [np.dtype(code) for code in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"]]
FLOATS = [np.dtype(code) for code in ["f2", "f4", "f8"]]
BOOL, INT64, UINT64, FLOAT32, FLOAT64 = (np.dtype(code) for code in ["?", "i8", "u8", "f4", "f8"])


def edges(dtype):
    if dtype == BOOL:
        return [False, True]
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        plain = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 255.9, 70000, 2**53, 1e17, 2**63, 2**64, math.inf]
        sizes = [*plain, float(limits.max), float(limits.smallest_subnormal)]
        return [math.nan, *(sign * float(size) for size in sizes for sign in (1, -1))]
    limits = np.iinfo(dtype)
    near = [0, 1, 2, 3, 7, 10, 63, 64, 65, 2**31, 2**53 + 1, 2**63, limits.max - 1, limits.max]
    signed = {limits.min, *near, *(-value for value in near)}
    return sorted(value for value in signed if limits.min <= value <= limits.max)


class Number(NamedTuple):
    dtype: np.dtype
    value: object
    is_literal: bool = False

    @property
    def is_natural(self):
        return self.dtype.kind in "bu" or (self.is_literal and self.value >= 0)


def number(dtype, value):
    """`value` converted as the table says."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return Number(
                dtype, float(dtype.type(value if isinstance(value, float) else float(value)))
            )
    if dtype == BOOL:
        return Number(dtype, bool(value))
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    if isinstance(value, float):
        return Number(dtype, 0 if math.isnan(value) else int(min(max(value, low), high)))
    return Number(dtype, (value - low) % (high - low + 1) + low)


def promoted(*operands):
    dtypes = [each.dtype for each in operands]
    if any(dtype.kind == "f" for dtype in dtypes):
        is_single = all(dtype == FLOAT32 or dtype.itemsize < 4 for dtype in dtypes)
        return FLOAT32 if is_single else FLOAT64
    return UINT64 if UINT64 in dtypes and all(each.is_natural for each in operands) else INT64


def in_common(function):
    def apply(*operands):
        dtype = promoted(*operands)
        return number(dtype, function(*(number(dtype, each.value).value for each in operands)))

    return apply


def ieee(function, a, b):
    with np.errstate(all="ignore"):
        return float(function(np.float64(a), np.float64(b)))


def floored(function):
    def apply(a, b):
        if isinstance(a, int):
            return function(a, b) if b else 0
        return function(a, b) if b and math.isfinite(a) else ieee(function, a, b)

    return in_common(apply)


def divide(a, b):
    dtype = promoted(a, b) if promoted(a, b).kind == "f" else FLOAT64
    return number(dtype, ieee(operator.truediv, *(number(dtype, v.value).value for v in (a, b))))


def bitwise(function):
    def apply(a, b):
        if a.dtype == b.dtype == BOOL:
            return Number(BOOL, function(a.value, b.value))
        return in_common(function)(a, b)

    return apply


def shift(function):
    def apply(a, b):
        dtype = UINT64 if a.dtype == UINT64 else promoted(a, b)
        return number(dtype, function(int(a.value), min(b.value, 64)))

    return apply


def extreme(function):
    def apply(*operands):
        dtype = BOOL if all(each.dtype == BOOL for each in operands) else promoted(*operands)
        values = [number(dtype, v.value).value if dtype.kind == "f" else v.value for v in operands]
        return number(dtype, function(values))

    return apply


def rounding(function):
    def apply(x):
        if x.dtype.kind != "f":
            return number(promoted(x), x.value)
        return number(INT64, float(function(x.value)) if math.isfinite(x.value) else x.value)

    return apply


def power(a, b):
    dtype = promoted(a, b)
    return number(dtype, pow(int(a.value), int(b.value), 2**64))


def invert(x):
    return Number(BOOL, not x.value) if x.dtype == BOOL else in_common(operator.invert)(x)


def comparison(function):
    return lambda a, b: Number(BOOL, function(a.value, b.value))


def conversion(dtype):
    return lambda x: number(
        max(dtype, FLOAT32) if dtype.kind == "f" else dtype, number(dtype, x.value).value
    )


ORDERS = {"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">=": "ge", ">": "gt"}
FOR_ALL = {
    "({} + {})": in_common(operator.add),
    "({} - {})": in_common(operator.sub),
    "({} * {})": in_common(operator.mul),
    "({} / {})": divide,
    "({} // {})": floored(operator.floordiv),
    "({} % {})": floored(operator.mod),
    "min({}, {})": extreme(min),
    "max({}, {})": extreme(max),
    "max({}, {}, {})": extreme(max),
    **{f"({{}} {sign} {{}})": comparison(getattr(operator, name)) for sign, name in ORDERS.items()},
    "(-{})": in_common(operator.neg),
    "abs({})": in_common(abs),
    "(not {})": lambda x: Number(BOOL, not x.value),
    "float({})": conversion(FLOAT64),
    **{
        f"{name}({{}})": rounding(eval(name))
        for name in ("int", "round", "math.floor", "math.ceil", "math.trunc")
    },
    **{f"np.{dtype}({{}})": conversion(dtype) for dtype in [*INTEGERS[1:], *FLOATS]},
}
FOR_INTEGERS = {
    "({} & {})": bitwise(operator.and_),
    "({} | {})": bitwise(operator.or_),
    "({} ^ {})": bitwise(operator.xor),
    "(~{})": invert,
}
#: Their right side must not be negative.
FOR_COUNTS = {
    "({} << {})": shift(operator.lshift),
    "({} >> {})": shift(operator.rshift),
    "({} ** {})": power,
}
LITERALS = [0, 1, 2, 3, 8, 10, 64, -1, -7, 2**53 + 1, 2**63 - 1, 2**63 + 5, -(2**63), 0.5, -3.0]


class Expression(NamedTuple):
    text: str
    #: One for each index.
    values: list

    @property
    def sample(self):
        return self.values[0]


def random_expression(rng, leaves, depth):
    if not depth:
        return rng.choice(leaves)
    while True:
        group = rng.choices([FOR_ALL, FOR_INTEGERS, FOR_COUNTS], [5, 1, 1])[0]
        form, meaning = rng.choice(list(group.items()))
        operands = [
            random_expression(rng, leaves, rng.randrange(depth)) for _ in range(form.count("{}"))
        ]
        samples = [operand.sample for operand in operands]
        if all(each.is_literal for each in samples):  # Python would work it out beforehand.
            continue
        if group is not FOR_ALL and any(each.dtype.kind == "f" for each in samples):
            continue
        if group is FOR_COUNTS and not samples[1].is_natural:
            continue
        is_sum = form in ("({} + {})", "({} - {})") and promoted(*samples).kind == "f"
        if is_sum and any("*" in operand.text for operand in operands):  # A GPU may fuse the two.
            continue
        values = map(meaning, *(operand.values for operand in operands))
        return Expression(form.format(*(operand.text for operand in operands)), list(values))


def kernel_of(source):
    namespace = {"aa": aa, "np": np, "math": math}
    exec(source, namespace)
    return aa.kernel(namespace["kernel"])


@pytest.mark.parametrize("seed", range(2))
async def test_random_expressions_mean_what_the_table_says(queue, seed):
    rng, count = random.Random(seed), 300
    with np.errstate(over="ignore"):
        inputs = [np.array(rng.choices(edges(t), k=count), t) for t in 2 * [*INTEGERS, *FLOATS]]
    leaves = [
        Expression(
            f"v{k}",
            [
                Number(max(x.dtype, FLOAT32) if x.dtype.kind == "f" else x.dtype, v)
                for v in x.tolist()
            ],
        )
        for k, x in enumerate(inputs)
    ]
    for value in LITERALS:
        dtype = FLOAT64 if isinstance(value, float) else INT64 if value < 2**63 else UINT64
        leaves.append(Expression(f"({value})", [Number(dtype, value, True)] * count))
    expressions = [random_expression(rng, leaves, rng.choice([1, 1, 2, 3])) for _ in range(80)]

    # The two stores tell integers from floats, and signed ones from unsigned.
    lines = [f"v{k} = inputs[{k}][i]" for k in range(len(inputs))]
    lines += [f"whole[i, {k}] = real[i, {k}] = {each.text}" for k, each in enumerate(expressions)]
    kernel = kernel_of("\n    ".join(["def kernel(i, inputs, whole, real):", *lines]))
    outputs = [queue.zeros((count, len(expressions)), dtype) for dtype in (INT64, FLOAT64)]
    queue.launch(kernel, count, tuple(map(queue.to_device, inputs)), *outputs)
    wrong = {}
    for output in outputs:
        for expression, column in zip(expressions, (await queue.to_host(output)).T, strict=True):
            for i, (got, each) in enumerate(zip(column.tolist(), expression.values, strict=True)):
                if repr(got) != repr(expected := number(output.dtype, each.value).value):
                    used = {v.text: v.values[i][:2] for v in leaves if v.text in expression.text}
                    wrong[expression.text] = f"{got}, not {expected}, for {used}"
    assert not wrong, "\n".join(map(str, wrong.items()))


async def results(queue, function, *columns):
    """What `function` gives in a kernel for each row of `columns`."""
    compiled = aa.function(function)

    @aa.kernel
    def each(i, a, b, out):
        out[i] = compiled(a[i], b[i])

    a, b = map(queue.to_device, columns)
    dtype = (
        await queue.launch_reduce(aa.kernel(lambda i, a, b: compiled(a[i], b[i])), 0, a, b)
    ).dtype
    out = queue.zeros(len(a), dtype)
    queue.launch(each, len(a), a, b, out)
    return await queue.to_host(out)


def pairs(first, second):
    return [np.array(column) for column in zip(*itertools.product(first, second), strict=True)]


async def test_a_variable_that_is_given_both_signs_is_a_uint64(queue):
    @aa.kernel
    def fnv(_, data):
        total = 0
        for byte in data:
            total += np.uint64(byte) << 60
        return total

    result = await queue.launch_reduce(fnv, 1, queue.to_device(np.uint8([9, 5])))
    assert (result, result.dtype) == (14 << 60, UINT64)


async def test_a_variable_that_starts_as_a_literal_is_signed_beside_a_uint64(queue):
    @aa.kernel
    def count_below_zero(_, base):
        step, below = 0, 0
        while step > -5:
            below += base + step < 0
            step -= 1
        return below

    assert await queue.launch_reduce(count_below_zero, 1, np.uint64(2)) == 2


async def test_a_range_of_narrow_unsigned_bounds_counts_in_int64(queue):
    @aa.kernel
    def steps_below(_, bounds):
        total = 0
        for k in range(bounds[0], bounds[1]):
            total += k - 3 < 0
        return total

    assert await queue.launch_reduce(steps_below, 1, queue.to_device(np.uint32([1, 9]))) == 2


async def test_a_negative_exponent_gives_a_float_only_if_it_is_a_literal(queue):
    total = await queue.launch_reduce(aa.kernel(lambda k: k**-2), range(1, 5))
    assert total == pytest.approx(sum(k**-2 for k in range(1, 5)), rel=1e-15)
    assert await queue.launch_reduce(aa.kernel(lambda k: float(k) ** -2), 1) == math.inf
    with pytest.raises(ValueError, match="negative power"):
        await queue.launch_reduce(aa.kernel(lambda k: 2**k), range(-1, 3))
    with pytest.raises(ValueError, match="negative shift"):
        await queue.launch_reduce(aa.kernel(lambda k: 2 << k), range(-1, 3))


async def test_a_float_to_a_whole_power_keeps_its_width_and_its_sign(queue):
    bases, exponents = pairs([-1.0, -1.5, 0.0, 2.0], [-3, 0, 2, 7, 2**53 + 1, -(2**60) - 1])
    got = await results(queue, lambda a, b: a**b, bases.astype(np.float32), exponents)
    with np.errstate(all="ignore"):
        expected = np.abs(bases) ** exponents * np.where(exponents % 2, np.copysign(1, bases), 1)
    assert got.dtype == FLOAT32
    np.testing.assert_allclose(got, expected, rtol=1e-6)


async def test_complex_division_and_powers_are_pythons_or_else_ieee(queue):
    numbers = [0j, 1 + 1j, -2.5 + 0j, 3e200 - 4e200j, 0.5j, 3 + 0j, -2 + 0j]
    a, b = pairs(numbers, numbers)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(await results(queue, lambda a, b: a / b, a, b), a / b, 1e-15)
    a, b = pairs(numbers[1:3], [*numbers[:3], *numbers[4:]])
    expected = list(map(operator.pow, a.tolist(), b.tolist()))
    np.testing.assert_allclose(await results(queue, lambda a, b: a**b, a, b), expected, 1e-14)


async def test_rounding_to_digits_is_pythons(queue):
    rng = random.Random(3)
    floats = [2.675, 0.285, 1.005, -0.125, 25.0, 1e22, 5e-324, -0.0, 1.7e308]
    floats += [round(rng.uniform(-500, 500), 3) for _ in range(200)]
    for values in (floats, [0, 5, 15, 25, -35, 149, 2**62 + 5, -(2**63)]):
        x, digits = pairs(values, [-30, -3, -1, 0, 1, 2, 15, 400])
        got = await results(queue, lambda x, digits: round(x, digits), x, digits)
        expected = (
            number(x.dtype, round(*pair)).value
            for pair in zip(x.tolist(), digits.tolist(), strict=True)
        )
        assert list(map(repr, got.tolist())) == list(map(repr, expected))


async def test_a_float16_is_rounded_once_when_it_is_stored(queue):
    halves = np.arange(0, 0x7C00, 7, np.uint16).view(np.float16)
    ties = (halves.astype(float) + np.nextafter(halves, np.float16(np.inf))) / 2
    doubles = np.concatenate(
        [ties, np.nextafter(ties, 0), -np.nextafter(ties, 9e9), [1e300, np.nan]]
    )

    @aa.kernel
    def narrow(i, x, out):
        out[i] = x[i]

    out = queue.zeros(doubles.size, np.float16)
    queue.launch(narrow, out.size, queue.to_device(doubles), out)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(await queue.to_host(out), doubles.astype(np.float16))


async def test_float16_is_read_as_float32_wherever_it_comes_from(queue):
    @aa.kernel
    def gather(i, x, scale, y):
        total, own = np.float32(0), aa.local_array(2, x.dtype)
        for value in x[i]:
            total += value
        own[:] = x[i, :2]
        y[i] = scale * x[i] + own[1]
        return total + x[i, 0] * scale

    x, y = queue.full((2, 3), 30000, np.float16), queue.zeros((2, 3), np.float32)
    out = queue.zeros(1, np.float16)
    result = await queue.launch_reduce(gather, 2, x, np.float16(2), y)
    assert (result, result.dtype) == (2 * 150000, FLOAT32)
    assert (await queue.to_host(y)).tolist() == [[90000] * 3] * 2
    queue.launch_reduce(aa.kernel(lambda i: 0.5 * i), 4, out=out)
    assert (await queue.to_host(out)).tolist() == [3]
