"""Values at which a formula that is right almost everywhere differs from eager's kernel."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, TINY, check, compiled, to_device

HALVES = [torch.bfloat16, torch.float16]
INF, NAN = math.inf, math.nan


def assert_identical(fn, *args, **options):
    """With no allowance for rounding, since eager's own error is large here."""
    args = to_device(args)
    torch.testing.assert_close(compiled(fn, **options)(*args), fn(*args), rtol=0, atol=0, equal_nan=True)


def assert_same_gradients(functions, x):
    """Each function gets a copy of `x`, long enough for eager's vector loop on a CPU."""

    def fn(xs):
        return [function(x) for function, x in zip(functions, xs, strict=True)]

    def outcome(run):
        xs = [x.repeat(64).to(DEVICE).requires_grad_() for _ in functions]
        results = run(xs)
        return results, torch.autograd.grad(results, xs, list(map(torch.ones_like, results)))

    torch.testing.assert_close(outcome(compiled(fn)), outcome(fn), equal_nan=True, rtol=2e-2, atol=1e-3)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_scalar_beside_half_precision_is_rounded_where_eager_rounds_it(dtype):
    def fn(x, s):
        arithmetic = [(x + n, n - x, x * n, n * x, x % n, x.fmod(n), x.clamp(max=n), x >= n) for n in (s, -0.3, 2.7)]
        return arithmetic, torch.rsub(x, s), x.maximum(s), x.div(x.flip(0), rounding_mode="trunc")

    assert_identical(fn, torch.tensor([0.3, -0.3, 2.7, 81.0, -1000.0, 0.9]).to(dtype), torch.tensor(0.3).double())


def test_exponents_and_logarithms_round_a_scalar():
    def fn(x):
        return x**0.3, 0.3 ** (-x / 1e29), torch.special.xlog1py(x, -0.999)

    x = torch.tensor([1e30, 3e30], dtype=torch.bfloat16, device=DEVICE)
    torch.testing.assert_close(compiled(fn)(x), fn(x), rtol=1e-2, atol=0)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32, torch.float64])
def test_ldexp_is_exact_where_its_power_is_not_finite(dtype):
    x = torch.tensor([0, -INF, 1e-30, 1e-4, -0.875, 1.0009765625, 6e4, 1e30], dtype=dtype)[:, None]
    exponents = torch.tensor([-5000, -1075, -240, -150, -149, -25, 0, 20, 128, 200, 1024, 5000])
    assert_identical(lambda x, n: (x.ldexp(n), x.ldexp(n.clamp(-25, 20).to(dtype)), n.ldexp(n.sign())), x, exponents)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_piecewise_activations_at_their_bounds_and_at_nan(dtype):
    functions = [F.relu6, F.hardswish, F.hardsigmoid, F.elu, F.selu, F.relu, lambda x: F.celu(x * 1, 0.5, inplace=True)]
    for bound in 0.3, 0.7:  # one rounds up, and one down
        functions += [
            lambda x, b=bound: F.hardtanh(x, -b, b),
            lambda x, b=bound: F.threshold(x, b, 2.0),
            lambda x, b=bound: F.hardshrink(x, b),
            lambda x, b=bound: F.softshrink(x, b),
            lambda x, b=bound: x.logit(b / 2),
        ]
    x = torch.tensor([NAN, 0, 0.15, 0.35, 0.3, -0.3, 0.7, -0.7, 3, -3, 6, 0.65, 0.85], dtype=dtype)
    assert_same_gradients(functions, x)


def test_losses_at_a_margin_and_at_nan():
    def margins(x):
        scores, labels = torch.stack([torch.ones_like(x), x], 1), torch.zeros_like(x, dtype=torch.int64)
        many = F.multilabel_margin_loss(scores, torch.stack([labels, labels - 1], 1), reduction="none")
        return many + F.multi_margin_loss(scores, labels, reduction="none")

    distances = [lambda x, f=f: f(x, torch.zeros_like(x), reduction="none") for f in (F.smooth_l1_loss, F.huber_loss)]
    assert_same_gradients([margins, *distances], torch.tensor([NAN, 0, 1, -1, 0.5, 2]))


def test_the_sign_of_zero_after_a_bound_of_zero():
    def fn(x):
        return [y.signbit() for y in (x.relu(), F.relu6(x), x.clamp(min=0), F.softshrink(x))]

    assert_identical(fn, torch.tensor([-0.0, 0.0, -0.25, 1.0]).repeat(16))


def test_membership_among_nan_and_infinity():
    members = torch.cat([torch.arange(40.0), torch.tensor([NAN] * 40)])
    x = torch.tensor([INF, NAN, 39, 39.5])

    def fn(x, members):
        return torch.isin(x, members), torch.isin(x, torch.cat([members, x]), invert=True)

    assert_identical(fn, x, members, fallback="allow")


def test_tiny_and_huge_arguments():
    check(lambda x: (x.digamma(), x[:, None].norm(dim=1)), torch.tensor([-1e-30, 1e-30, 1e30]))


def test_a_deviation_whose_square_overflows():
    x = torch.tensor([[2e20, -1e20, 0, 5e19], [1e-30, 0, 0, 0]], device=DEVICE)

    def fn(x):
        return x.std(1), torch.std_mean(x), x.bfloat16().std(1), (x[:1] / 10).var()

    torch.testing.assert_close(compiled(fn)(x)[:3], fn(x)[:3])
    assert x.is_cuda or compiled(fn)(x)[3].isclose(fn(x)[3])


@pytest.mark.parametrize("length", [4, 200])  # a row that is held, and one that is swept once
def test_a_norm_whose_variance_overflows_is_right_or_nan(length):
    def fn(x):
        return F.layer_norm(x, x.shape[1:]), F.group_norm(x, 1), F.batch_norm(x.t(), None, None, training=True).t()

    x = torch.randn(2, length, device=DEVICE) * torch.tensor([[1e21], [1.0]], device=DEVICE)
    for got, exact in zip(compiled(fn, target=TINY)(x), fn(x.double()), strict=True):
        rows = slice(int(got[0].isnan().all()), None)
        torch.testing.assert_close(got[rows], exact[rows].float())


@pytest.mark.parametrize("dynamic", [False, True])
def test_losses_of_an_empty_batch(dynamic):
    def fn(x, y):
        names = "mse_loss l1_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy_with_logits"
        return [getattr(F, name)(x, y.detach()) for name in names.split()], F.binary_cross_entropy(x, y)

    check(fn, torch.zeros(0, 3), torch.zeros(0, 3), grad=True, dynamic=dynamic)


def test_gradients_through_complex_literals():
    def fn(x):
        return (x * 2j).exp().imag, (x / (1 - 1j)).real, (x.sum() * (3 + 1j)).abs()

    check(fn, torch.randn(3), grad=True, fallback="allow")


@pytest.mark.skipif(torch.__version__ < "2.14", reason="Dynamo refuses quantized tensors")
@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
def test_quantized_tensors_stay_with_pytorch():
    def fn(x):
        coarse = torch.quantize_per_tensor(x.t() * 2, 0.25, 1, torch.qint8)
        return coarse.dequantize() - 1, coarse.t()[1:].relu().dequantize()

    check(fn, torch.randn(3, 4), fallback="allow")
