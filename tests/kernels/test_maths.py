"""Every function of `math` and `cmath`, against Python's own."""

import cmath
import itertools
import math

import numpy as np
import pytest

import asyncaccel as aa

SIZES = [0.0, 5e-324, 1e-20, 0.3, 0.5, 1.0, 1.5, 2.0, 7.25, 30.0, 171.0, 710.0, 1e17, 1e300]
REALS = [math.nan, *(sign * size for size in [*SIZES, math.inf] for sign in (1, -1))]
WHOLES = [
    0,
    1,
    2,
    6,
    12,
    20,
    35,
    66,
    67,
    1000,
    -4,
    -9,
    2**31,
    2**53 + 2,
    3037000500**2 - 1 >> 1,
    2**63 - 1,
]
COUNTS = [0, 1, 2, 5, 20, 21, 33, 66, 67, 200]
PARTS = [0.0, -0.0, 1e-9, -0.3, 1.0, -1.0, 2.5, -20.0, 1e160, -1e308, math.inf, -math.inf, math.nan]
COMPLEXES = [complex(*parts) for parts in itertools.product(PARTS, PARTS)]

#: How each function is called, if not with one real or complex number.
CALLS = {
    "math": {
        **dict.fromkeys(
            ["atan2", "copysign", "fmax", "fmin", "fmod", "nextafter", "pow", "remainder"],
            ("(a, b)",),
        ),
        "log": ("(a)", "(a, b)"),
        "hypot": ("(a)", "(a, b)", "(a, b, 2)"),
        "isclose": ("(a, b)", "(a, b, rel_tol=0.5)", "(a, b, abs_tol=1)"),
        "ldexp": ("(a, m)",),
        "frexp": ("(a)[0]", "(a)[1]"),
        "modf": ("(a)[0]", "(a)[1]"),
        "dist": ("((a, 1), (b, 2.5))",),
        "fsum": ("((a, b, 1e-20, -a))",),
        "prod": ("((a, b))", "((m, 3), start=n)"),
        "sumprod": ("((m, 2), (n, 3))",),
        "fma": ("(a, b, 0.3)",),
        **dict.fromkeys(("gcd", "lcm"), ("(m)", "(m, n)", "(j, k, 12)")),
        "comb": ("(j, k)",),
        "perm": ("(j)", "(j, k)"),
        "factorial": ("(j)",),
        "isqrt": ("(abs(m))",),
    },
    "cmath": {
        "log": ("(z)", "(z, 2 + 1j)", "(a)"),
        "sqrt": ("(z)", "(a)"),
        "isclose": ("(z, z * 1.01, rel_tol=0.02)", "(z, 1)"),
        "polar": ("(z)[0]", "(z)[1]"),
        "rect": ("(z.real, z.imag)",),
    },
}

#: Since 3.14, Python's complex `*` and `/` give an infinity in some cases where kernels give NaN.
RECOVER_INFINITIES = ("cmath.isclose(z, z * 1.01, rel_tol=0.02)", "cmath.log(z, 2 + 1j)")


def calls_of(module):
    names = [name for name in dir(module) if name[0] != "_" and callable(getattr(module, name))]
    usual = ("(a)",) if module is math else ("(z)",)
    prefix = module.__name__
    return [f"{prefix}.{name}{call}" for name in names for call in CALLS[prefix].get(name, usual)]


def in_python(code, row):
    """None where it raises, as for a value outside the domain."""
    try:
        return eval(code, {"math": math, "cmath": cmath}, row)
    except (ValueError, OverflowError, ZeroDivisionError):
        return None


def is_close(got, expected, size):
    if math.isfinite(expected):
        return abs(got - expected) <= 1e-13 * size + 5e-324
    return repr(got) == repr(expected)


@pytest.mark.parametrize("module", [math, cmath], ids=["math", "cmath"])
async def test_every_function_gives_pythons_value(queue, module):
    rows = [
        dict(zip("abmnjkz", (*reals, *wholes, *counts, z), strict=True))
        for reals, wholes, counts, z in zip(
            itertools.product(REALS, REALS),
            *(itertools.cycle(itertools.product(each, each)) for each in (WHOLES, COUNTS)),
            itertools.cycle(COMPLEXES),
            strict=False,
        )
    ]
    calls = calls_of(module)
    lines = [f"{name} = inputs[{k}][i]" for k, name in enumerate("abmnjkz")]
    for k, call in enumerate(calls):
        lines += [f"r{k} = {call}", f"out[i, {k}], whole[i, {k}] = r{k}, (r{k} + 0).real"]
    namespace = {"math": math, "cmath": cmath}
    exec("\n    ".join(["def kernel(i, inputs, out, whole):", *lines]), namespace)
    inputs = tuple(queue.to_device(np.array([row[name] for row in rows])) for name in "abmnjkz")
    out, whole = (queue.zeros((len(rows), len(calls)), dtype) for dtype in (complex, np.int64))
    queue.launch(aa.kernel(namespace["kernel"]), len(rows), inputs, out, whole)
    columns = [(await queue.to_host(each)).T.tolist() for each in (out, whole)]

    wrong = {}
    for call, values, wholes in zip(calls, *columns, strict=True):
        code, compared = compile(call, "", "eval"), 0
        for row, got, got_whole in zip(rows, values, wholes, strict=True):
            if (expected := in_python(code, row)) is None:
                continue
            if call in RECOVER_INFINITIES and cmath.isinf(row["z"]):
                continue
            compared += 1
            if isinstance(expected, int):
                is_rounded = call.startswith(("math.floor", "math.ceil", "math.trunc"))
                limited = min(max(expected, -(2**63)), 2**63 - 1)
                is_right = (got_whole - (limited if is_rounded else expected)) % 2**64 == 0
            elif cmath.isnan(expected):  # Which part it is in says nothing.
                is_right = cmath.isnan(got)
            else:
                parts = complex(expected).real, complex(expected).imag
                size = max(abs(part) for part in (0, *parts) if math.isfinite(part))
                is_right = all(map(is_close, (got.real, got.imag), parts, (size, size)))
            if not is_right:
                given = {name: value for name, value in row.items() if name in code.co_names}
                wrong.setdefault(call, {})[str(given)] = f"{got}, not {expected}"
        assert compared > 50
    assert not wrong, "\n".join(f"{c} {len(w)} {list(w.items())[:3]}" for c, w in wrong.items())


async def test_outside_its_domain_a_function_follows_ieee_unless_it_is_one_of_integers(queue):
    @aa.kernel
    def outside(_, zero, out):
        out[0], out[1], out[2] = math.sqrt(zero - 1), math.log(zero), math.exp(zero + 1000)
        out[3], out[4] = cmath.log(zero).real, cmath.atanh(zero + 1 + 0j).real

    out = queue.zeros(5)
    queue.launch(outside, 1, 0.0, out)
    expected = [np.nan, -np.inf, np.inf, -np.inf, np.inf]
    np.testing.assert_array_equal(await queue.to_host(out), expected)
    with pytest.raises(ValueError, match="nonnegative") as caught:
        await queue.launch_reduce(aa.kernel(lambda i: math.isqrt(i - 1)), 1)
    assert __file__ in caught.value.__notes__[0]


async def test_float32_arguments_give_a_float32(queue):
    @aa.kernel
    def single(_, x):
        return math.sin(x), math.atan2(x, x), math.ulp(x), math.frexp(x)[0], math.gamma(x), x**2

    x = np.float32(1.5)
    got = await queue.launch_reduce(single, 1, x, op=aa.MAX)
    assert {value.dtype for value in got} == {x.dtype}
    expected = [math.sin(x), math.pi / 4, np.spacing(x), 0.75, math.gamma(x), 2.25]
    np.testing.assert_allclose(got, expected, rtol=1e-6)
