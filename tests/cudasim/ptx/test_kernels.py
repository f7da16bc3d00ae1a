"""Runs real CuPy kernels through the translator."""

from __future__ import annotations

import math
import subprocess
import sys
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import cupy as cp
import cupyx.jit
import numpy as np
import pytest

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::FutureWarning")
TRANSLATE = Path(__file__).with_name("translate.py")
HEADER = ".version 8.0\n.target sm_90\n.address_size 64\n"


def sample(dtype: Any, count: int = 240, seed: int = 0) -> np.ndarray:
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind == "b":
        return random.random(count) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, count, dtype=dtype, endpoint=True)
    values = random.normal(size=count) * 3
    return (values + 1j * random.normal(size=count) if dtype.kind == "c" else values).astype(dtype)


def check(function: Callable[..., Any], *arrays: np.ndarray) -> None:
    """`function(xp, *arrays)` gives the same with CuPy as with NumPy."""
    got, expected = function(cp, *map(cp.asarray, arrays)).get(), function(np, *arrays)
    assert got.dtype == expected.dtype
    if got.dtype.kind in "fc":
        tolerance = np.finfo(got.dtype).eps * 16
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(got, expected)


def kernel(parameters: str, body: str, preamble: str = "") -> cp.RawKernel:
    source = f"""{preamble}
        extern "C" __global__ void k({parameters}) {{
            const int i = blockIdx.x * blockDim.x + threadIdx.x;
            {body}
        }}"""
    return cp.RawKernel(source, "k", ("--device-int128",))


def evaluate(
    expressions: list[str], dtype: Any, preamble: str = "", **inputs: np.ndarray
) -> dict[str, Any]:
    """The value of each C expression at every index of the inputs, computed by one block."""
    c_type = {"f": "float", "d": "double", "i": "int", "I": "unsigned", "l": "long long"}
    c_type |= {"L": "unsigned long long", "e": "__half"}
    count = len(next(iter(inputs.values())))
    parameters = [f"const {c_type[a.dtype.char]} *{name}_" for name, a in inputs.items()]
    body = [f"auto {name} = {name}_[i];" for name in inputs]
    body += [f"out[{row * count} + i] = {text};" for row, text in enumerate(expressions)]
    out = cp.empty((len(expressions), count), dtype)
    compiled = kernel(
        ", ".join([*parameters, f"{c_type[out.dtype.char]} *out"]), "\n".join(body), preamble
    )
    compiled((1,), (count,), (*map(cp.asarray, inputs.values()), out))
    return dict(zip(expressions, out.get(), strict=True))


def check_exact(
    cases: dict[str, Any], dtype: Any, preamble: str = "", **inputs: np.ndarray
) -> None:
    for text, got in evaluate(list(cases), dtype, preamble, **inputs).items():
        expected = np.broadcast_to(np.asarray(cases[text]).astype(dtype), got.shape)
        np.testing.assert_array_equal(got, expected, err_msg=text)


def python(script: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", f"import cupy as cp, numpy as np\n{script}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)


def load(tmp_path: Path, ptx: str) -> cp.RawModule:
    (tmp_path / "module.ptx").write_text(ptx)
    return cp.RawModule(path=str(tmp_path / "module.ptx"))


# CuPy's own kernels


@pytest.mark.parametrize("dtype", "?bBhHiIlLefdFD")
def test_strided_ufunc(dtype: str) -> None:
    a, b = (sample(dtype, seed=seed).reshape(6, 40) for seed in (1, 2))
    check(lambda xp, a, b: a[::2, ::-3] * b[1::2, ::3], a, b)


@pytest.mark.parametrize(("source", "target"), ["de", "eb", "Lf", "f?", "Fd"])
def test_cast(source: str, target: str) -> None:
    check(lambda xp, a: a.real.astype(target), sample(source))


ROUTINES = {
    "sum": (lambda xp, a: a.reshape(50, 100).sum(axis=0), "b"),
    "complex sum": (lambda xp, a: a.reshape(1000, 5).sum(axis=1), "D"),
    "max": (lambda xp, a: a.max(), "f"),
    "argmax": (lambda xp, a: a.argmax(), "e"),
    "any": (lambda xp, a: a.reshape(-1, 2).any(axis=1), "?"),
    "cumsum": (lambda xp, a: a.cumsum(), "l"),
    "cumsum along an axis": (lambda xp, a: a.reshape(10, 500).cumsum(axis=1), "l"),
    "mask": (lambda xp, a: a[a > 0], "f"),
    "take": (lambda xp, a: a[xp.arange(4000, -900, -7)], "D"),
    "floor division": (lambda xp, a: a[:2500] // (a[2500:] >> 40), "l"),
    "complex tanh": (lambda xp, a: xp.tanh(a), "D"),
    "fill": (lambda xp, a: xp.full_like(a, 7), "h"),
    "concatenate": (lambda xp, a: xp.concatenate([a] * 12), "d"),
}


@pytest.mark.parametrize("name", ROUTINES)
def test_routine(name: str) -> None:
    function, dtype = ROUTINES[name]
    check(function, sample(dtype, 5000))


def test_scatter() -> None:
    def scatter(xp: Any, indices: Any, values: Any) -> Any:
        out = xp.zeros(256, "d")
        out[indices[:1]] = values[:1]
        xp.add.at(out, indices, values)
        return out

    check(scatter, sample("B", 2000).astype("l"), sample("d", 2000))


def test_user_kernels() -> None:
    a = sample("f").reshape(12, 20)
    mirror = cp.ElementwiseKernel("raw T a, T b", "T c", "c = a[_ind.size() - 1 - i] - b", "mirror")
    np.testing.assert_array_equal(
        mirror(cp.asarray(a).T, cp.asarray(a).T).get(), a.T[::-1, ::-1] - a.T
    )
    norm = cp.ReductionKernel("T x", "T y", "x * x", "a + b", "y = sqrt(a)", "0", "l2_norm")
    np.testing.assert_allclose(
        norm(cp.asarray(a), axis=1).get(), np.linalg.norm(a, axis=1), rtol=1e-6
    )


def test_jit_rawkernel() -> None:
    jit = cupyx.jit

    @jit.rawkernel()
    def reverse_and_sum(x, total):  # type: ignore[no-untyped-def]
        tile = jit.shared_memory(cp.int32, 64)
        tile[jit.threadIdx.x] = x[jit.grid(1)]
        jit.syncthreads()
        x[jit.grid(1)] = tile[63 - jit.threadIdx.x]
        jit.atomic_add(total, 0, tile[jit.threadIdx.x])

    x, total = cp.asarray(np.arange(128, dtype="i")), cp.zeros(1, "i")
    reverse_and_sum[2, 64](x, total)
    assert x.tolist() == [*range(63, -1, -1), *range(127, 63, -1)]
    assert total.item() == sum(range(128))


def test_numba_ptx(tmp_path: Path) -> None:
    cuda = pytest.importorskip("numba.cuda")
    from numba import types

    def polar(x, out, n):  # type: ignore[no-untyped-def]
        tile = cuda.shared.array(64, types.float64)
        scratch = cuda.local.array(4, types.float64)
        i = cuda.grid(1)
        for j in range(4):
            scratch[j] = x[i] * j
        tile[cuda.threadIdx.x] = math.sin(x[i]) + scratch[i % n]
        cuda.syncthreads()
        out[i] = tile[63 - cuda.threadIdx.x]

    pointer = types.CPointer(types.float64)
    ptx, _ = cuda.compile_ptx(polar, (pointer, pointer, types.int64), cc=(9, 0))
    name = ptx.split(".entry ")[1].split("(")[0]
    x, out = sample("d", 64), cp.empty(64)
    load(tmp_path, ptx).get_function(name)((1,), (64,), (cp.asarray(x), out, np.int64(4)))
    np.testing.assert_allclose(out.get(), (np.sin(x) + x * (np.arange(64) % 4))[::-1], rtol=1e-14)


# Arithmetic


@pytest.mark.parametrize("dtype", "fd")
def test_libdevice(dtype: str) -> None:
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, 2.5, 1e-30, 1e9, -3e30]
    a = np.append(sample("d"), special).astype(dtype)
    b = np.append(sample("d", seed=1), special[::-1]).astype(dtype)
    x, y = a.astype("d"), b.astype("d")
    same = "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p"
    same += " sqrt cbrt floor ceil trunc rint"
    cases = {f"{name}(a)": getattr(np, name)(x) for name in same.split()}
    cases |= {f"a{name}(a)": getattr(np, f"arc{name}")(x) for name in ("sin", "cos", "tan", "sinh")}
    cases |= {
        f"{name}(a, b)": getattr(np, name)(x, y)
        for name in ("hypot", "fmod", "fmin", "fmax", "copysign")
    }
    cases |= {
        "pow(a, b)": x**y,
        "atan2(a, b)": np.arctan2(x, y),
        "a / b": x / y,
        "rsqrt(a)": 1 / np.sqrt(x),
    }
    cases |= {"erf(a)": np.vectorize(math.erf)(x), "round(a)": np.trunc(x + np.copysign(0.5, x))}
    cases |= {
        "isinf(a)": np.isinf(x),
        "a != b": x != y,
        "!(a < b)": ~(x < y),
        "ldexp(a, 5)": x * 32,
    }
    limits = np.finfo(dtype)
    for text, got in evaluate(list(cases), dtype, a=a, b=b).items():
        np.testing.assert_allclose(
            got, cases[text].astype(dtype), limits.eps * 8, limits.tiny, err_msg=text
        )


def test_fast_math() -> None:
    a = np.abs(sample("f")) + np.float32(0.1)
    cases = {
        "__sinf(a)": np.sin(a),
        "__expf(a)": np.exp(a),
        "__log2f(a)": np.log2(a),
        "__powf(a, a)": a**a,
    }
    cases |= {"__fdividef(3, a)": 3 / a, "__saturatef(a - 1)": np.clip(a - 1, 0, 1)}
    for text, got in evaluate(list(cases), "f", a=a).items():
        np.testing.assert_allclose(got, cases[text], 1e-5, 1e-6, err_msg=text)


def rounded(exact: Fraction, dtype: str, mode: str) -> Any:
    """`exact` rounded up, down or towards zero."""
    nearest = np.dtype(dtype).type(float(exact))
    error = Fraction(float(nearest)) - exact
    upward = mode == "ru" or (mode == "rz" and exact < 0)
    if error and (error < 0) == upward:
        return np.nextafter(nearest, nearest.dtype.type(np.inf if upward else -np.inf))
    return nearest


def test_directed_rounding() -> None:
    a, b, d, n = sample("f", 64), sample("f", 64, 1), sample("d", 64, 2), sample("l", 64)
    fa, fb, fd, fn = (np.array([Fraction(v) for v in array.tolist()]) for array in (a, b, d, n))
    exact = {
        "__fadd_{}(a, b)": (fa + fb, "f"),
        "__fmul_{}(a, b)": (fa * fb, "f"),
        "__fdiv_{}(a, b)": (fa / fb, "f"),
        "__frcp_{}(a)": (1 / fa, "f"),
        "__fmaf_{}(a, b, a)": (fa * fb + fa, "f"),
        "__dsub_{}(d, a)": (fd - fa, "d"),
        "__fma_{}(d, d, a)": (fd * fd + fa, "d"),
        "__double2float_{}(d)": (fd, "f"),
        "__ll2float_{}(n)": (fn, "f"),
        "__ll2double_{}(n)": (fn, "d"),
        "__half2float(__float2half_{}(a))": (fa, "e"),
        "__half2float(__float2half_{}(a / 65536))": (fa / 65536, "e"),
    }
    cases = {
        text.format(mode): [rounded(value, dtype, mode) for value in values]
        for text, (values, dtype) in exact.items()
        for mode in ("ru", "rd", "rz")
    }
    check_exact(cases, "d", "#include <cuda_fp16.h>", a=a, b=b, d=d, n=n)


def test_float_to_integer_saturates() -> None:
    a = np.array([0.5, 1.5, -2.5, 3e9, -3e9, 1e30, np.inf, np.nan], "f")
    top, bottom = 2**31 - 1, -(2**31)
    cases = {
        "__float2int_rn(a)": [0, 2, -2, top, bottom, top, top, 0],
        "__float2int_ru(a)": [1, 2, -2, top, bottom, top, top, 0],
        "__float2uint_rz(a)": [0, 1, 0, 3 * 10**9, 0, 2**32 - 1, 2**32 - 1, 0],
        "__float2ll_rd(a)": [0, 1, -3, 3 * 10**9, -3 * 10**9, 2**63 - 1, 2**63 - 1, -(2**63)],
    }
    check_exact(cases, "l", a=a)


def test_half_precision() -> None:
    a, b = sample("e"), sample("e", seed=1)
    d = np.append(
        sample("d", 234) * 10.0 ** np.linspace(-9, 5, 234),
        [65519, 65520, 2**-25, 0, np.inf, np.nan],
    )
    pairs = "__halves2half2(a, b), __halves2half2(b, b)"
    cases = {
        "a + b": a + b,
        "a / b": a / b,
        "__hfma(a, b, a)": a.astype("d") * b + a,
        "__hmax(-a, __habs(b))": np.maximum(-a, abs(b)),
        "hfloor(a)": np.floor(a),
        "a < b ? a : b": np.minimum(a, b),
        "__double2half(d)": d,
        "__int2half_rn(i * 37)": np.arange(240) * 37,
        f"__low2half(__hmul2({pairs}))": a * b,
        f"__high2half(__hsub2({pairs}))": 0,
        f"__low2half(__hgt2({pairs}))": a > b,
        "__high2half(__floats2half2_rn(1, i))": np.arange(240),
        "float(__float2bfloat16_rz(a) * __nv_bfloat16(2))": (
            a.astype("f").view("I") & 0xFFFF0000
        ).view("f")
        * 2,
    }
    check_exact(cases, "e", "#include <cuda_fp16.h>\n#include <cuda_bf16.h>", a=a, b=b, d=d)


def test_integers() -> None:
    inputs = {
        "a": sample("I"),
        "b": sample("I", seed=1),
        "s": sample("i", seed=2),
        "w": sample("L", seed=3),
    }
    a, b, s, w = (array.astype(object) for array in inputs.values())
    each, word, n = np.frompyfunc, 2**32 - 1, b & 31
    preamble = """
        #define ASM(text, x, y, z) \\
            [&] { unsigned r; asm(text : "=r"(r) : "r"(x), "r"(y), "r"(z)); return r; }()
    """
    cases = {
        "__umulhi(a, b)": a * b >> 32,
        "__mulhi(s, s | 1)": s * (s | 1) >> 32,
        "(long long)s * (s ^ 5)": s * (s ^ 5),
        "__umul64hi(w, w)": w * w >> 64,
        "__umul24(a, b)": (a & 0xFFFFFF) * (b & 0xFFFFFF) & word,
        "((unsigned __int128)w * w + w) >> 60": (w * w + w) >> 60,
        "w % (a | 1)": w % (a | 1),
        "s / int(b % 99 + 1)": each(lambda s, b: int(s / (b % 99 + 1)), 2, 1)(s, b),
        "(signed char)s >> (b & 3)": ((s + 128 & 255) - 128) >> (b & 3),
        "__popcll(w)": each(int.bit_count, 1, 1)(w),
        "__clz(a >> (b & 31))": 32 - each(int.bit_length, 1, 1)(a >> n),
        "__ffs(a)": each(int.bit_length, 1, 1)(a & -a),
        "__brev(a)": each(lambda a: int(f"{a:032b}"[::-1], 2), 1, 1)(a),
        "__byte_perm(a, b, 0x0527)": b >> 24
        | (a >> 8 & 0xFF00)
        | (b << 8 & 0xFF0000)
        | (a << 24 & word),
        "__funnelshift_l(a, b, b)": (b << 32 | a) << n >> 32 & word,
        "__funnelshift_rc(a, b, b & 63)": (b << 32 | a) >> np.minimum(b & 63, 32) & word,
        "__usad(a, b, 3)": abs(a - b) + 3 & word,
        "__dp4a(a, b, 1u)": 1 + sum((a >> k & 255) * (b >> k & 255) for k in (0, 8, 16, 24)),
        "__vmaxu2(a, b)": np.maximum(a >> 16, b >> 16) << 16 | np.maximum(a & 0xFFFF, b & 0xFFFF),
        'ASM("lop3.b32 %0, %1, %2, %3, 0xCA;", a, b, s)': (a & b | ~a & s) & word,
        'ASM("bfe.u32 %0, %1, %2, %3;", a, b & 31, 9)': a >> n & 511,
        'ASM("bfe.s32 %0, %1, %2, %3;", s, b & 31, 9)': ((s >> n) + 256 & 511) - 256 & word,
        'ASM("bfi.b32 %0, %1, %2, %3, 8;", a, b, 4)': b & ~0xFF0 | (a & 255) << 4,
        'ASM("bmsk.clamp.b32 %0, %1, %2;", b & 31, 40, 0)': word << n & word,
        'ASM("szext.wrap.s32 %0, %1, %2;", s, 41, 0)': (s + 256 & 511) - 256 & word,
        'ASM("shl.b32 %0, %1, %2;", a, b & 63, 0)': a << (b & 63) & word,
        'ASM("add.sat.s32 %0, %1, %2;", s, s, 0)': np.clip(2 * s, -(2**31), 2**31 - 1) & word,
        'ASM("{ sub.cc.u32 %0, %1, %2; subc.u32 %0, 9, %3; }", a, b, 2)': np.where(
            a < b, 6, 7
        ).astype(object),
        'ASM("div.s32 %0, %1, %2;", 1u << 31, -1, 0)': 2**31,
        'ASM("div.u32 %0, %1, %2;", a, i >> 20, 0)': word,
    }
    check_exact({text: value & 2**64 - 1 for text, value in cases.items()}, "L", preamble, **inputs)


# Cooperation between threads


def test_warp_and_block_operations() -> None:
    a = sample("i", 96) >> 8
    lane, rows = np.arange(96) % 32, a.reshape(3, 32)
    first = np.arange(96) - lane

    def per_warp(values: np.ndarray) -> np.ndarray:
        return np.repeat(values, 32)

    def ballot(votes: np.ndarray) -> np.ndarray:
        return (votes << np.arange(32)).sum(axis=1)

    cases = {
        "__shfl_sync(~0u, a, 5)": a[first + 5],
        "__shfl_sync(~0u, a, 9, 8)": a[first + (lane & 24) + 1],
        "__shfl_up_sync(~0u, a, 3)": a[first + np.where(lane < 3, lane, lane - 3)],
        "__shfl_down_sync(~0u, a, 3, 16)": a[first + np.where(lane % 16 > 12, lane, lane + 3)],
        "__shfl_xor_sync(~0u, a * 4096ll, 6)": a[first + (lane ^ 6)].astype("l") * 4096,
        "__shfl_xor_sync(i & 16 ? 0xffff0000 : 0xffff, a, 1)": a[first + (lane ^ 1)],
        "__ballot_sync(~0u, a > 0)": per_warp(ballot(rows > 0)),
        "__any_sync(~0u, i == 40)": per_warp(np.array([0, 1, 0])),
        "__all_sync(~0u, i != 40)": per_warp(np.array([1, 0, 1])),
        "__match_any_sync(~0u, a & 3)": ballot(rows[first // 32] & 3 == (a & 3)[:, None]),
        "__reduce_add_sync(~0u, a)": per_warp(rows.sum(axis=1)),
        "__reduce_min_sync(~0u, a)": per_warp(rows.min(axis=1)),
        "__reduce_max_sync(~0u, unsigned(a))": per_warp(rows.view("I").max(axis=1)),
        "i % 2 ? __activemask() : 0": lane % 2 * 0xAAAAAAAA,
        "__activemask()": 0xFFFFFFFF,
        "__syncthreads_count(a > 0)": (a > 0).sum(),
        "__syncthreads_and(i != 95)": 0,
        "__syncthreads_or(i == 95)": 1,
    }
    check_exact(cases, "l", a=a)


def test_shared_memory() -> None:
    body = """
        __shared__ char fixed[99];
        extern __shared__ double dynamic[];
        int t = threadIdx.y * blockDim.x + threadIdx.x, at = blockIdx.z * 40 + t;
        if (t >= 40) return;
        junk[at] = dynamic[t];
        __syncthreads();
        fixed[t] = t, dynamic[t] = at * 100;
        __syncthreads();
        out[at] = fixed[39 - t] + dynamic[39 - t];"""
    out, junk = cp.empty(80), cp.empty(80)
    kernel("double *out, double *junk", body)((1, 1, 2), (10, 5), (out, junk), shared_mem=320)
    assert out.tolist() == [
        (block * 40 + t) * 100 + t for block in (0, 1) for t in range(39, -1, -1)
    ]
    assert junk.get().min() > 1e100


def test_threads_of_a_block_can_wait_for_each_other() -> None:
    body = """
        if (i < 63) while (!((volatile int *)flags)[i + 1]);
        ((volatile int *)flags)[i] = 1;
        __threadfence();
        if (i == 0) while (atomicAdd(flags + 64, 0) < 63); else atomicAdd(flags + 64, 1);"""
    flags = cp.zeros(65, "i")
    kernel("int *flags", body)((1,), (64,), (flags,))
    assert flags.tolist() == [1] * 64 + [63]


def test_atomics_from_two_streams() -> None:
    body = """
        atomicAdd(n, 1), atomicMin(n + 1, 5 - i), atomicMax(n + 2, i), atomicOr(n + 3, 1 << i % 9);
        atomicInc((unsigned *)n + 4, 6);
        for (int old = n[5], seen; (seen = atomicCAS(n + 5, old, old + 2)) != old;) old = seen;
        asm volatile("red.add.s32 [%0], 3;" :: "l"(n + 6));
        atomicAdd(f, 1.f), atomicAdd(d, 0.5);"""
    count, compiled = 200 * 1024, kernel("int *n, float *f, double *d", body)
    n, f, d = cp.zeros(7, "i"), cp.zeros(1, "f"), cp.zeros(1, "d")
    streams = [cp.cuda.Stream(), cp.cuda.Stream()]
    for stream in streams:
        compiled((200,), (1024,), (n, f, d), stream=stream)
    assert n.tolist() == [2 * count, 6 - count, count - 1, 511, 2 * count % 7, 4 * count, 6 * count]
    assert (f.item(), d.item()) == (2 * count, count)


@pytest.mark.parametrize(
    "body",
    [
        "for (long long start = clock64(); clock64() - start < 100000000;);",
        "for (int n = 0; n < 100; n++) __nanosleep(1000000);",
        """auto now = [] {
            long long t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t)); return t; };
           for (long long start = now(); now() - start < 100000000;);""",
    ],
    ids=["clock64", "nanosleep", "globaltimer"],
)
def test_spin_takes_the_same_time_for_any_grid(body: str) -> None:
    spin = kernel("", body)
    spin.compile()
    start = time.perf_counter()
    spin((4,), (64,), ())
    cp.cuda.Device().synchronize()
    assert 0.1 <= time.perf_counter() - start < 2


# Functions and variables

FUNCTIONS = """
    struct Record { char tag; double values[3]; };
    __constant__ short table[4] = {1, -2, 3};
    __device__ float scale = 1.5f;
    __device__ int calls;
    __device__ struct __attribute__((packed)) { char pad; float *to; } packed = {1, &scale};
    __device__ __noinline__ int fibonacci(int n) {
        return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
    }
    __device__ __noinline__ int negate(int n) { return -n; }
    __device__ int (*functions[])(int) = {fibonacci, negate};
    __device__ __noinline__ Record bump(Record r, int at) { r.values[at] += r.tag; return r; }
    __device__ __noinline__ void fill(int *to, int n) { for (int j = 0; j < n; j++) to[j] = j * j; }
    extern "C" __global__ void k(float4 *out, const float4 *__restrict__ in, Record record) {
        int i = threadIdx.x, squares[16];
        fill(squares, 16);
        atomicAdd(&calls, 1);
        out[i] = make_float4(functions[i % 2](i), table[i % 4] * *packed.to + in[i].w, squares[i],
                             bump(record, i % 3).values[1] + record.values[i % 3]);
    }"""


@pytest.mark.parametrize("options", [(), ("-G",)], ids=["optimised", "debug"])
def test_functions_and_variables(options: tuple[str, ...]) -> None:
    module = cp.RawModule(code=FUNCTIONS, options=options)
    record = np.array((5, (10, 20, 30)), np.dtype([("tag", "b"), ("values", "d", 3)], align=True))
    out = cp.empty((8, 4), "f")
    module.get_function("k")((1,), (8,), (out, cp.asarray(np.ones((8, 4), "f")), record))
    assert out.get().T.tolist() == [
        [0, -1, 1, -3, 3, -5, 8, -7],
        [2.5, -2, 5.5, 1] * 2,
        [i * i for i in range(8)],
        [30, 45, 50, 30, 45, 50, 30, 45],
    ]
    assert cp.ndarray(1, "i", module.get_global("calls")).item() == 8


def test_printf(capfd: pytest.CaptureFixture[str]) -> None:
    body = r'printf("%d %5.2f %s %lld %c%%\n", i - 1, 2.5, i ? "b" : "a", 1ll << 40, 65 + i);'
    kernel("", body)((1,), (2,), ())
    cp.cuda.Device().synchronize()
    assert capfd.readouterr().out == "-1  2.50 a 1099511627776 A%\n0  2.50 b 1099511627776 B%\n"


# Faults are sticky, so each gets a process.

FAULTY = """
    __device__ __noinline__ int deep(volatile int *p) { return *p ? 0 : deep(p) * 3 + *p; }
    extern "C" __global__ void faulty(int *p, int fault, int far) {
        __shared__ int shared[8];
        int local[8] = {};
        switch (fault) {
        case 0: p[far] = 1; break;
        case 1: *(int *)(size_t)far = 1; break;
        case 2: *(int *)((char *)p + 2) = 1; break;
        case 3: shared[far] = 1; __syncthreads(); *p = shared[0]; break;
        case 4: local[far] = 1; *p = local[*p]; break;
        case 5: *p = deep(p); break;
        case 6: *p = ((int (*)())p)(); break;
        case 7: __trap();
        case 8: assert(far < 0); break;
        case 9: if (threadIdx.x) __syncthreads(); else __syncwarp(); break;
        }
    }"""
FAULTS = [
    (700, "illegal 4-byte access at address"),
    (700, "illegal 4-byte access at address 0x100000 in kernel faulty"),
    (716, "misaligned 4-byte access"),
    (700, "at shared address"),
    (700, "at local address"),
    (700, "stack overflow"),
    (700, "illegal call"),
    (719, "trap in kernel faulty"),
    (710, "Assertion `far < 0` failed"),
    (719, "deadlock"),
]


@pytest.mark.parametrize("fault", range(len(FAULTS)), ids=[text for _, text in FAULTS])
def test_fault(fault: int) -> None:
    result = python(f"""
cp.RawKernel({FAULTY!r}, "faulty")(
    (2,), (64,), (cp.zeros(8, "i"), np.int32({fault}), np.int32(1 << 20)))
try:
    cp.cuda.Device().synchronize()
except cp.cuda.runtime.CUDARuntimeError as error:
    print(error.status)
""")
    status, message = FAULTS[fault]
    assert (result.returncode, result.stdout.strip()) == (0, str(status)), result.stderr
    assert message in result.stderr


# The command line


def translate(tmp_path: Path, *sources: str) -> subprocess.CompletedProcess[str]:
    paths = [tmp_path / f"{index}.ptx" for index in range(len(sources))]
    for path, source in zip(paths, sources, strict=True):
        path.write_text(HEADER + source)
    command = [sys.executable, TRANSLATE, tmp_path / "out.so", *paths]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("wgmma.fence.sync.aligned;", "unsupported instruction wgmma.fence.sync.aligned in k"),
        ("prmt.b32.f4e %r0, %r0, %r0, %r0;", "modifier .f4e"),
        ("tex.1d.v4.s32.s32 {%r0, %r0, %r0, %r0}, [%r1, {%r0}];", "unsupported instruction tex.1d"),
        ("mov.u32 %r0, %envreg1;", "unknown name %envreg1"),
        ("add.s32 %r0;", "unsupported instruction add.s32"),
        ("{", "ends unexpectedly"),
    ],
)
def test_unsupported_ptx_is_named(tmp_path: Path, body: str, message: str) -> None:
    result = translate(tmp_path, f".visible .entry k() {{ .reg .b32 %r<2>; {body} }}")
    assert result.returncode == 1
    assert message in result.stderr and result.stderr.count("\n") == 1
    assert not (tmp_path / "out.so").exists()


def test_linking(tmp_path: Path) -> None:
    private = ".func helper() { ret; } .common .global .u32 both;"
    caller = f"{private} .extern .func f(); .visible .entry k() {{ call f, (); call helper, (); }}"
    callee = f"{private} .visible .func f() {{ call helper, (); }}"
    assert translate(tmp_path, caller, callee).returncode == 0
    assert "undefined symbol f" in translate(tmp_path, caller).stderr
    assert "f is defined twice" in translate(tmp_path, caller, callee, callee).stderr
