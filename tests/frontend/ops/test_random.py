import math

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D

from tests.passes.harness import read, runners
from tests.support import DEVICE, compiled, to_device

COUNT = 4000


def blank(dtype=torch.float32):
    return torch.zeros(COUNT, dtype=dtype, device=DEVICE)


def assert_follows(draws, cdf):
    """Kolmogorov-Smirnov, at a significance near 1e-5."""
    values, counts = draws.double().cpu().unique(return_counts=True)
    assert (counts.cumsum(0) / COUNT - cdf(values)).abs().max() < 2.5 / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_distributions(dtype):
    cases = [
        (lambda x: torch.rand_like(x), lambda v: v),
        (lambda x: torch.randn(COUNT, dtype=dtype, device=DEVICE), D.Normal(0, 1).cdf),
        (lambda x: x.clone().uniform_(-2, 6), lambda v: (v + 2) / 8),
        (lambda x: x.clone().normal_(3, 0.5), D.Normal(3, 0.5).cdf),
        (lambda x: torch.normal(x + 1, 2.0), D.Normal(1, 2).cdf),
        (lambda x: x.clone().exponential_(2), D.Exponential(2).cdf),
        (lambda x: x.clone().log_normal_(0, 0.5), D.LogNormal(0, 0.5).cdf),
        (lambda x: x.clone().cauchy_(1, 2), D.Cauchy(1, 2).cdf),
        (lambda x: x.clone().geometric_(0.3), lambda v: 1 - 0.7**v),
        (lambda x: x.clone().bernoulli_(0.2), lambda v: 0.8 + 0.2 * v),
        (lambda x: torch.bernoulli(x + 0.75), lambda v: 0.25 + 0.75 * v),
        (lambda x: torch.randint(-3, 7, (COUNT,), device=DEVICE), lambda v: (v + 4) / 10),
        (lambda x: torch.randint_like(x, 5), lambda v: (v + 1) / 5),
    ]
    results = compiled(lambda x: [draw(x) for draw, _ in cases])(blank(dtype))
    for result, (draw, cdf) in zip(results, cases, strict=True):
        assert result.dtype == draw(blank(dtype)).dtype
        assert_follows(result, cdf)


def test_rounding_never_reaches_the_upper_end():
    unit, stretched = compiled(lambda x: (torch.rand_like(x), x.clone().uniform_(1, 2)))(blank(torch.bfloat16))
    assert unit.min() >= 0 and unit.max() < 1 and stretched.min() >= 1 and stretched.max() < 2


def test_draws_are_independent_and_repeat_under_a_seed():
    draw = compiled(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x), torch.randn_like(x)]))
    torch.manual_seed(1)
    first, second = draw(blank()), draw(blank())
    torch.manual_seed(1)
    assert torch.equal(draw(blank()), first)
    assert torch.cat([first, second, first.roll(1, 1)]).corrcoef().triu(1).abs().max() < 0.07


def test_the_bits_are_those_of_split_mix_64():
    program = read("""
        def program(seeds: i64[3], positions: i64[3]):
            bits = i32[3]
            for i in loops(3):
                bits[i] = random_bits(seeds[i], positions[i])
            return bits
    """)
    # The generator's known outputs for the seed 1234567; the last is the first again, after a step back.
    want = [(word >> 32 ^ 2**31) - 2**31 for word in (6457827717110365317, 9817491932198370423, 6457827717110365317)]
    back = (1234567 - 2**40 * 0x9E3779B97F4A7C15 + 2**63) % 2**64 - 2**63
    for run in runners(program):
        (bits,) = run(to_device([torch.tensor([1234567, 1234567, back]), torch.tensor([0, 2, 2**40])]))
        assert bits.tolist() == want


def test_neighbours_along_every_dimension_are_independent():
    x, scalar = compiled(lambda: (torch.rand(32, 32, 32, device=DEVICE), torch.rand((), device=DEVICE)))()
    shifted = torch.stack([x, *(x.roll(by, dim) for dim in range(3) for by in (1, 2, 16))])
    assert shifted.flatten(1).corrcoef().triu(1).abs().max() < 0.035
    assert 0 <= scalar < 1


@pytest.mark.parametrize("p", [0.0, 0.25, 1.0])
def test_dropout_scales_what_it_keeps_forward_and_backward(p):
    x = (blank() + 3).view(40, -1).requires_grad_()
    y = compiled(lambda x: F.dropout(x.t(), p), dynamic=True)(x)
    y.sum().backward()
    kept = y != 0
    assert abs(kept.float().mean() - (1 - p)) < 0.03
    torch.testing.assert_close(y, kept * 3 / max(1 - p, 0.1))
    torch.testing.assert_close(x.grad.t(), y / 3)
