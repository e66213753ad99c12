import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, check, compiled

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SPECIAL = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.5, 3, math.inf, -math.inf, math.nan])


def each(names, *args):
    return [getattr(torch, name)(*args) for name in names.split()]


@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_of_one_float(dtype):
    def fn(x):
        anywhere = each("neg abs exp exp2 expm1 sin cos atan sinh cosh tanh asinh erf erfc sigmoid relu sign", x)
        positive = each("log log2 log10 log1p sqrt rsqrt reciprocal lgamma", x.abs())
        return anywhere, positive, each("floor ceil trunc round frac", x), each("asin acos atanh tan", x / 8)

    check(fn, torch.randn(3, 40, dtype=dtype) * 1.5)


def test_gradients_of_functions():
    def fn(x, y):
        return each("exp sin tanh erf sigmoid relu abs", x), each("mul div atan2 hypot maximum pow", y, x)

    check(fn, torch.randn(3, 40), torch.rand(40) + 0.5, grad=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_special_values(dtype):
    def fn(a, b):
        tests = each("isnan isinf isposinf isneginf isfinite signbit sign relu sigmoid tanh nan_to_num", a)
        pairs = each("maximum minimum fmax fmin copysign div fmod remainder floor_divide lt ge eq ne logical_and", a, b)
        return tests, pairs, a.clamp(-1, 1), a.clamp(min=b), [a**n for n in (0, 1, 2, 3, -1, -2, 2.5)]

    check(fn, SPECIAL.to(dtype)[:, None], SPECIAL.to(dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_wraps_and_floors(dtype):
    def fn(a, b):
        pairs = each("add sub mul floor_divide remainder fmod div bitwise_and bitwise_or bitwise_xor minimum le", a, b)
        return pairs, a.div(b, rounding_mode="trunc"), a << b, a >> b, ~a, -a, a.abs(), a**3, a.sign(), 100 // b, a % 3

    check(fn, torch.arange(-120, 121, 17).to(dtype)[:, None], torch.tensor([-7, -2, 1, 3, 7, 8, 64, 100]).to(dtype))


def test_integer_powers_with_tensor_exponents():
    check(lambda a, b: (a**b, 2**b), torch.arange(-3, 4, dtype=torch.int32)[:, None], torch.arange(-2, 24).int())


def test_bools():
    def fn(a, b):
        return each("add mul maximum minimum lt ge eq logical_xor bitwise_or", a, b), ~a, a + 1, a * 1.5, a.where(b, ~a)

    check(fn, torch.tensor([[False], [True]]), torch.tensor([False, True]))


def test_promotion():
    def fn(half, single, small, big, flag):
        pairs = [(half, single), (half, big), (small, big), (flag, small), (half, single[0]), (small, big[1])]
        pairs += [(small, single[0]), (half[0], big[1]), (half, 0.1), (small, 3), (small, 0.5), (flag, 2)]
        mixed = [each("add mul eq lt", a, b) for a, b in pairs]
        return mixed, 2 - small, 3 / half, small.sin(), torch.where(flag, half, 0.1), torch.where(flag, small, big)

    values = torch.tensor([0.1, 3, 257, -5])
    check(fn, values.bfloat16(), values, values.int().to(torch.int8), values.long(), values > 1)


def test_a_number_is_not_rounded_to_half_precision():
    x = torch.full((4,), 2.0**-10, dtype=torch.float16, device=DEVICE)
    assert compiled(lambda x: x * 131072.0)(x).tolist() == [128.0] * 4


def test_operators_with_more_operands():
    def fn(a, b, c):
        scaled = a.add(b, alpha=0.3), a.sub(b, alpha=2), torch.rsub(a, b, alpha=3), a.round(decimals=1)
        fused = a.addcmul(b, c, value=0.5), a.addcdiv(b, c, value=-2), a.lerp(b, c), a.lerp(b, 0.7)
        fused += torch.xlogy(2, c), torch.special.xlog1py(a, 3)
        return scaled, fused, a.masked_fill(b > 0, -3), a.masked_fill(b > 0, c[0]), a.clamp(b, c), a.ldexp(c.round())

    check(fn, torch.randn(3, 9), torch.randn(3, 1), torch.rand(9) + 0.1, grad=True)


def test_symbolic_numbers():
    def fn(x, scale):
        n, rest = x.shape[0], [x * (scale / 2), x * scale**2, x - 1 / scale]
        return x + n, n - x, x / n, x * n**-0.5, x * scale, x.long() // n, x > n / 4, x.clamp(max=n / 8), rest

    check(fn, torch.randn(3, 5) * 4, 0.3, dynamic=True, also=[(torch.randn(6, 4) * 4, 0.7)])


def test_casts():
    dtypes = [torch.bool, *INTEGERS, *FLOATS]
    check(lambda *xs: [x.to(dtype) for x in xs for dtype in dtypes], *((torch.arange(9) * 13.7).to(d) for d in dtypes))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", [F.gelu, lambda x: F.gelu(x, approximate="tanh"), F.silu, F.sigmoid, F.tanh])
def test_common_activations(activation, dtype):
    check(lambda x: activation(x), torch.linspace(-9, 9, 301).to(dtype), grad=True)


def test_half_precision_activations_are_within_an_ulp_everywhere():
    x = torch.arange(-(2**15), 2**15, 7, device=DEVICE).to(torch.int16).view(torch.float16)
    x = x[x.isfinite()]

    def fn(x):
        return F.gelu(x), F.gelu(x, approximate="tanh"), F.silu(x), x.tanh()

    for got, exact in zip(compiled(fn)(x), fn(x.double()), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=2**-10, atol=2**-22)


def test_rarer_activations():
    def fn(x, slope):
        names = "elu celu selu hardtanh relu6 hardsigmoid hardswish leaky_relu mish softplus logsigmoid glu softshrink"
        return [getattr(F, name)(x) for name in names.split()], F.prelu(x, slope), F.threshold(x, 0.5, -1.0)

    check(fn, torch.randn(3, 4, 6) * 3, torch.rand(4), grad=True)


def test_foreach_operators_work_tensor_by_tensor():
    def fn(xs, ys, rate):
        torch._foreach_lerp_(xs, ys, 0.1)
        torch._foreach_addcmul_(xs, ys, ys, 0.5)
        roots = torch._foreach_sqrt(torch._foreach_maximum(xs, 0.25))
        scaled = torch._foreach_mul(torch._foreach_div(roots, [2.0, 3.0]), rate)
        return scaled, torch._foreach_pow(0.9, ys), torch._foreach_add(xs, ys, alpha=2), torch._foreach_norm(ys)

    check(fn, [torch.randn(5), torch.randn(2, 3)], [torch.randn(5), torch.randn(2, 3)], torch.tensor(0.5))


def test_python_numbers_under_vmap():
    def fn(x, i):
        return torch.vmap(lambda s, j: (s / 4).tanh() * 4.5 + j / 64)(x, i)

    check(fn, torch.randn(3), torch.arange(3), grad=True)
