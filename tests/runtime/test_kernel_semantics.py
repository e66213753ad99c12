"""Kernels mean the same in the interpreter as on a GPU. Each of these also has to build."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from handwritten import DEVICE, SCALE, kernel, launch

from millihenry.codegen.build import build
from millihenry.runtime.artifact import Build
from millihenry.runtime.emulation import LIBDEVICE

NAMES = {torch.bool: "i1", torch.int8: "i8", torch.uint8: "u8", torch.int16: "i16", torch.int32: "i32"}
NAMES |= {torch.int64: "i64", torch.half: "fp16", torch.bfloat16: "bf16", torch.float: "fp32", torch.double: "fp64"}


def evaluate(x, expressions, dtype=None, setup="", helpers=""):
    """A row for each expression of the block `x`."""
    out = torch.zeros(len(expressions), len(x), dtype=dtype or x.dtype, device=DEVICE)
    lines = [f"i = tl.arange(0, {len(x)})", "x = tl.load(source + i)", *setup.splitlines()]
    lines += [f"tl.store(out + {n * len(x)} + i, {expression})" for n, expression in enumerate(expressions)]
    example = kernel(f"source:*{NAMES[x.dtype]} out:*{NAMES[out.dtype]}", "\n".join(lines), helpers)
    build(Build(example, 90, True))
    launch(example, 1, x.to(DEVICE), out)
    return out.cpu()


def same(actual, expected):
    expected = torch.stack([row.to(actual.dtype).expand(actual.shape[1]) for row in expected])
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("start, count", [(0, 1024), (1, 1024), (0, 1001), (0, 0)])
def test_any_alignment_and_size(start, count):
    x, y = torch.randn(1100, device=DEVICE)[start:], torch.zeros(1100, device=DEVICE)
    launch(SCALE, math.ceil(count / 512), x, y, count, 0.5)
    assert torch.equal(y[:count], x[:count] * 0.5) and not y[count:].any()


def test_threads_on_their_own_streams():
    def work(factor):
        with torch.cuda.stream(torch.cuda.Stream() if DEVICE.type == "cuda" else None):
            x, y = torch.ones(2048, device=DEVICE), torch.zeros(2048, device=DEVICE)
            launch(SCALE, 4, x, y, 2048, factor)
            build(Build(SCALE, 80, factor % 2 == 0))
            return y.unique().tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(8))) == [[factor] for factor in range(8)]


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_cuda_graph_capture():
    x, y = torch.ones(512, device=DEVICE), torch.zeros(512, device=DEVICE)
    launch(SCALE, 1, x, y, 512, 1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        launch(SCALE, 1, x, y, 512, 3.0)
    launch(SCALE, 1, x, y, 512, 5.0)
    x.fill_(2)
    graph.replay()
    assert y.unique().tolist() == [6]


def test_scalar_arguments_are_exact():
    body = "tl.store(ints, a)\ntl.store(ints + 1, b - 1)\ntl.store(floats, c)\ntl.store(floats + 1, d)"
    ints, floats = torch.zeros(2, dtype=torch.int64, device=DEVICE), torch.zeros(2, dtype=torch.double, device=DEVICE)
    launch(kernel("a:i32 ints:*i64 b:i64 c:fp32 d:fp64 floats:*fp64", body), 1, True, ints, 2**62, 1e300, 0.1, floats)
    assert ints.tolist() == [1, 2**62 - 1] and floats.tolist() == [math.inf, 0.1]


@pytest.mark.parametrize("dtype", NAMES, ids=NAMES.values())
def test_masked_loads_and_casts(dtype):
    x = torch.tensor([0, 1, 2, 100]).to(dtype)
    cast = "tl.where(i == 0, tl.full([], 1, x.dtype), x.to(tl.float64).to(x.dtype))"
    rows = ["tl.load(source + i, i < 2, other=1)", cast, "tl.load(source + 3, volatile=True)"]
    same(evaluate(x, rows), [torch.tensor([0, 1, 1, 1]), torch.tensor([1, 1, 2, 100]), x[3]])


def test_rounding_to_16_bits():
    x = torch.cat([torch.randn(250), torch.tensor([math.nan, math.inf, 3.4e38, 1e-40, 1 + 2**-8, 1 + 3 * 2**-8])])
    pairs = 'tl.inline_asm_elementwise("cvt.rn.{}x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.{}, True, 2)'
    rows = ["x.to(tl.bfloat16)", pairs.format("bf16", "bfloat16"), "x.to(tl.float16)", pairs.format("f16", "float16")]
    same(evaluate(x, rows), [x.bfloat16(), x.bfloat16(), x.half(), x.half()])


def test_approximate_instructions():
    x = torch.rand(16) + 0.5
    call = 'tl.inline_asm_elementwise("{}.f32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)'
    rows = [call.format(name) for name in ("tanh.approx", "ex2.approx.ftz", "rcp.approx.ftz")]
    torch.testing.assert_close(evaluate(x, rows), torch.stack([x.tanh(), x.exp2(), 1 / x]), rtol=1e-3, atol=0)


@pytest.mark.parametrize("dtype", [torch.float, torch.double, torch.bfloat16])
def test_signed_zeros(dtype):
    rows = evaluate(torch.tensor([0.0, -0.0], dtype=dtype), ["-x", "tl.full([], -0.0, x.dtype)", "tl.abs(x)"])
    assert rows.signbit().tolist() == [[True, False], [True, True], [False, False]]


@pytest.mark.parametrize("dtype, step", [(torch.float, 2.0**-20), (torch.double, 2.0**-40)])
def test_fma_rounds_once(dtype, step):
    x = torch.tensor([1 + step, math.inf], dtype=dtype)
    rows = evaluate(x, ["tl.fma(x, x, -(x * x))", "tl.fma(x, 2.0, 1.0)"])
    same(rows, [torch.tensor([step * step, math.nan], dtype=dtype), 2 * x + 1])


def test_nan_in_maximum():
    x = torch.tensor([math.nan, -1])
    rows = ["tl.maximum(x, 0.0)", "tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)", "tl.max(x, 0)"]
    same(evaluate(x, rows), [torch.zeros(2), x.clamp(min=0), x[1]])


def test_integer_arithmetic():
    x = torch.tensor([2**62 + 1, -7])
    rows = ["x // 2", "x % 3", "x >> 1", "tl.sum(x, 0)", "-x", "(i > 0) & (tl.max(x, 0).to(tl.float32) > 0)"]
    same(evaluate(x, rows), [x.div(2, rounding_mode="trunc"), x.fmod(3), x >> 1, x.sum(), -x, torch.arange(2)])


@pytest.mark.parametrize("dtype", [torch.float, torch.double])
def test_libdevice(dtype):
    x = torch.tensor([0.3, 0.6], dtype=dtype)
    two = torch.tensor(2, dtype=dtype)
    special = torch.special
    expected = {f"{name}(x, two)": getattr(torch, name)(x, two) for name in ("atan2", "pow", "fmod", "hypot")}
    expected |= {f"{name}(x, two)": getattr(torch, name)(x, two) for name in ("copysign", "nextafter")}
    expected |= {f"{name}(x)": getattr(special, f"bessel_{name}")(x) for name in ("j0", "j1", "y0", "y1")}
    expected |= {"cyl_bessel_i0(x)": special.i0(x), "cyl_bessel_i1(x)": special.i1(x), "erfcx(x)": special.erfcx(x)}
    expected |= {"rint(x)": x.round(), "nearbyint(x)": x.round(), "cbrt(x)": x ** (1 / 3), "ldexp(x, 3)": x * 8}
    expected |= {"ilogb(x)": x.log2().floor(), "signbit(x) != 0": x * 0, "acosh(two)": two.acosh().expand(2)}
    expected |= {"fast_dividef(x.to(tl.float32), 2.0)": x / 2}
    rest = LIBDEVICE.keys() - {call.split("(")[0] for call in expected}
    expected |= {f"{name}(x)": getattr(torch, name)(x).to(dtype) for name in sorted(rest)}
    actual = evaluate(x, [f"libdevice.{call}" for call in expected], setup="two = tl.full([], 2, x.dtype)")
    torch.testing.assert_close(dict(zip(expected, actual, strict=True)), expected)


COMBINES = """
@triton.jit
def affine(a1, b1, a2, b2):
    return a1 * a2, a2 * b1 + b2

@triton.jit
def extremes(low1, high1, low2, high2):
    return tl.minimum(low1, low2), tl.maximum(high1, high2)
"""


def test_scans_keep_their_operand_order():
    def recurrence(x):
        states = [0]
        for b in x.tolist():
            states.append(-states[-1] * (b % 2 * 2 - 1) + b)
        return torch.tensor(states[1:])

    x = torch.randint(9, (256,))
    setup = "a = 1 - x % 2 * 2\n_, up = tl.associative_scan((a, x), 0, affine)\n"
    setup += "_, down = tl.associative_scan((a, x), 0, affine, reverse=True)"
    rows = evaluate(x, ["up", "down", "tl.cumsum(x, 0)"], setup=setup, helpers=COMBINES)
    same(rows, [recurrence(x), recurrence(x.flip(0)).flip(0), x.cumsum(0)])


def test_reductions():
    x = torch.randint(99, (8,))
    table = x[:, None] * torch.arange(8)
    setup = "t = x[:, None] * i[None, :]\nlow, high = tl.reduce((t, t), -1, extremes)\n"
    setup += "_, top = tl.reduce((t, tl.broadcast_to(x[None, :], [8, 8])), None, extremes)"
    rows = ["low", "high", "top", "tl.sum(t)", "tl.sum(t - tl.max(t, 1, keep_dims=True), 0)"]
    expected = [table.amin(1), table.amax(1), x.max(), table.sum(), (table - table.amax(1, keepdim=True)).sum(0)]
    same(evaluate(x, rows, setup=setup, helpers=COMBINES), expected)


def test_control_flow():
    setup = """
n = tl.multiple_of(tl.load(source), 2)
total = tl.full([], 0, tl.int64)
for j in range(-3, n):
    total += (j // 2).to(tl.int64)
for j in tl.range(0, n, 2, num_stages=2):
    total += j * 2147483647
for k in tl.static_range(2):
    total += k
while n > 1:
    n -= 2
if n == 0:
    total += 100
tl.debug_barrier()
"""
    same(evaluate(torch.tensor([4, 0]), ["total"], setup=setup), [torch.tensor(2 * 2147483647 + 101)])


def test_atomics():
    body = """
    i = tl.arange(0, 4)
    p = tl.program_id(0)
    tl.atomic_add(floats + i * 0, 1.5, i < 3, sem="relaxed")
    tl.atomic_max(floats + 1, p - 9.0, sem="relaxed")
    tl.atomic_min(ints, p.to(tl.int64) - 3, sem="relaxed")
    tl.atomic_cas(ints + 1, tl.full([], 0, tl.int64), tl.full([], 7, tl.int64), sem="relaxed")
    """
    floats, ints = torch.tensor([0, -99.0], device=DEVICE), torch.zeros(2, dtype=torch.int64, device=DEVICE)
    launch(kernel("floats:*fp32 ints:*i64", body), 4, floats, ints)
    assert floats.tolist() == [18, -6] and ints.tolist() == [-3, 7]


def test_random_numbers():
    rows = ["tl.randint(tl.load(source), i).to(tl.uint32)", "tl.rand(tl.load(source + 1), i)"]
    bits, uniform = evaluate(torch.arange(1024) << 40, rows, torch.double)
    assert bits[0] == 0x6627E8D5  # Philox's published answer for a zero key and counter
    assert abs(uniform.mean() - 0.5) < 0.05
