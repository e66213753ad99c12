"""What a mixture of experts and a sampler need: counting, sorting by expert, grouped products and draws."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from millihenry import Target
from millihenry.codegen.build import inspect
from millihenry.compiler.driver import pipeline
from millihenry.compiler.driver.options import Options
from millihenry.compiler.frontend.lower.graph import lower
from millihenry.ir.program import Call
from millihenry.runtime.artifact import Build
from millihenry.schedule import estimates
from tests.support import DEVICE, TINY, check, compiled


def waits(function):
    calls = (each for graph in function.graphs.values() for each in graph.optimised.body if isinstance(each, Call))
    return any("_local_scalar_dense" in call.callee for call in calls)


@pytest.mark.parametrize("dtype", [torch.float32, *[torch.float64, torch.int32, torch.int64] * (DEVICE.type == "cuda")])
@pytest.mark.parametrize("dynamic", [False, True])
def test_histc(dtype, dynamic):
    def fn(x):
        return x.histc(8, 0, 7), x.histc(5, -3, 4), x.T.histc(4), (x * 0 + 2).histc(3), x[:0].histc(2), x[0, 0].histc(1)

    assert not check(fn, (torch.randint(-20, 40, (7, 30)) / 4).to(dtype), dynamic=dynamic).externs


def test_histc_ignores_what_is_outside_a_given_range():
    x = torch.tensor([math.nan, math.inf, -math.inf, 0, 1, 0.999])
    check(lambda x: x.histc(3, 0, 1), x)
    with pytest.raises(RuntimeError, match="not finite"):
        compiled(torch.histc, bounds="raise")(x.to(DEVICE))


@pytest.mark.parametrize("dynamic", [False, True])
def test_tokens_are_sorted_by_expert_without_the_library(dynamic):
    def fn(scores):
        experts, order = scores.topk(2)[1].flatten().sort(stable=True)
        return experts, order, order.argsort(), order.sort(descending=True)

    scores = torch.randn(1100, 4) + torch.tensor([0, -99, 0, 0])  # one gets no tokens
    report = check(lambda x: fn(x.view(-1, 4)), scores.flatten(), dynamic=dynamic)
    assert not report.externs


def test_a_counting_sort_along_any_dimension():
    def fn(x):
        return (x % 3 - 1).sort(dim=0, descending=True, stable=True), (x > 0).sort(dim=0, stable=True)

    assert not check(fn, torch.randint(-50, 50, (2100, 2))).externs


def test_keys_that_may_be_anything_go_to_the_library():
    def fn(x):
        return x.sort(dim=0, stable=True), x.argsort(dim=1, stable=True).argsort(dim=0, stable=True)

    assert len(check(fn, torch.randint(3, (2100, 2))).externs) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_tokens_go_out_and_come_back_with_no_float_atomics(dynamic):
    def fn(x, experts):
        order = experts.flatten().argsort(stable=True)
        y = x[order // 2] * order[:, None]
        back = y[order.argsort()], y[order.argsort(descending=True)], torch.empty_like(y).index_copy(0, order, y)
        return *back, x.index_add(0, order // 2, y)

    args = torch.randn(9, 5), torch.randint(4, (9, 2))
    report = check(fn, *args, grad=True, dynamic=dynamic)
    assert dynamic or not re.search(r"\+= (?!index)", "".join(report.ir))


def test_other_scatters_by_a_sort_stay_right():
    def fn(x, y):
        order = y[:, 0].argsort()
        return x.index_add(0, order // 3, y), x.index_add(0, order // 2, y, alpha=2), y.index_put([order], x[0])

    check(fn, torch.randn(4, 5), torch.randn(8, 5), grad=True)


def frequencies(draws, count):
    return F.one_hot(draws.cpu(), count).double().mean(0)


def test_multinomial():
    def fn(weights):
        rows = weights.expand(3000, -1)
        return rows.multinomial(1), rows.multinomial(3), weights.multinomial(3000, True), rows[:2].multinomial(9, True)

    weights, function = torch.tensor([0, 4, 1, 0, 3, 0], dtype=torch.float64), compiled(fn)
    one, three, many, few = function((weights * 1e-30).to(DEVICE, torch.bfloat16))
    chances = weights / 8
    seconds = sum(p * chances.index_fill(0, torch.tensor(n), 0) / (1 - p) for n, p in enumerate(chances))
    for draws, want in ((one[:, 0], chances), (three[:, 0], chances), (three[:, 1], seconds), (many, chances)):
        got = frequencies(draws, 6)
        assert (got - want).abs().max() < 0.04 and not got[want == 0].any()
    assert (three.sort()[0].cpu() == torch.tensor([1, 2, 4])).all() and weights[few.cpu()].all()
    assert not waits(function) and not function.report().externs


@pytest.mark.parametrize("weights", [[1, -1], [1, math.nan], [1, math.inf], [0, 0]])
def test_weights_that_are_no_distribution(weights):
    function = compiled(lambda x: (x.multinomial(1), x.multinomial(3, True)), bounds="raise")
    with pytest.raises(RuntimeError, match="a row of probabilities"):
        function(torch.tensor([[1.0, 1], weights], device=DEVICE))


@pytest.mark.parametrize("count", [0, 4])
def test_a_bad_number_of_samples(count):
    with pytest.raises(RuntimeError, match="cannot sample n_sample"):
        compiled(lambda x: x.multinomial(count))(torch.ones(3, device=DEVICE))


def test_top_k_sampling():
    def sample(logits):
        best, tokens = (logits / 0.7).topk(5)
        return tokens.gather(1, best.softmax(-1).multinomial(1))

    logits, function = torch.randn(4, 200, device=DEVICE), compiled(sample, target=TINY)
    assert (function(logits) == logits.topk(5)[1]).any(1).all()
    assert not waits(function) and not function.report().externs


def halves(*shape):
    return (torch.randint(-4, 5, shape) / 4).bfloat16()


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize(("contractions", "dynamic"), [("library", False), ("generated", False), ("generated", True)])
def test_grouped_products_with_empty_groups(contractions, dynamic):
    def fn(x, w, ends):
        return torch._grouped_mm(x, w.mT, ends), torch._grouped_mm(w.detach(), x.detach().T, ends)

    x, w = halves(48, 16), halves(4, 24, 16)
    calls = [(x, w, offsets(*ends)) for ends in ((0, 16, 16, 48), (8, 32, 48, 48), (0, 0, 40, 48))]
    report = check(fn, *calls[0], also=calls[1:], grad=not dynamic, contractions=contractions, dynamic=dynamic)
    assert bool(report.externs) == (contractions == "library")


def test_a_few_rows_among_many_groups_need_no_library():
    args = halves(3, 16), halves(6, 24, 16), offsets(0, 2, 2, 2, 3, 3)
    assert not check(lambda x, w, ends: torch._grouped_mm(x, w.mT, ends), *args, contractions="generated").externs


def by_expert(x, w, ends):
    return torch._grouped_mm(x, w.mT, ends)


def gated(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def fused_with_products(report):
    """The operators in each kernel that has a grouped product and more."""
    names = (kernel.name.removeprefix("fused_") for kernel in report.kernels if "tl.dot" in kernel.source)
    return [name for name in names if name != "grouped_mm"]


EXPERTS = {
    "silu_mul": lambda x, w, at, ends: F.silu(by_expert(x, w, ends)) * by_expert(x, w.flip(0), ends),
    "sigmoid_mul": lambda x, w, at, ends: (y := by_expert(x, w, ends))[:, ::2] * y[:, 1::2].sigmoid(),
    "index_add": lambda x, w, at, ends: torch.zeros(24, 32, device=x.device).index_add(
        0, at % 24, by_expert(x, w, ends).float() * (at[:, None] % 3)
    ),
    "masked_fill": lambda x, w, at, ends: by_expert(x, w, ends).masked_fill(at.sort()[0][:, None] >= ends[-1], 3),
}


@pytest.mark.parametrize("reader", EXPERTS)
def test_grouped_products_fuse_with_their_readers(reader):
    args = halves(48, 16), halves(4, 32, 16), torch.randperm(48)
    short = [(3, 3, 20, 21), (0, 0, 0, 0)] if reader == "masked_fill" else []  # which must fill the other rows too
    calls = [(*args, offsets(*ends)) for ends in ((0, 5, 5, 48), *short)]
    report = check(EXPERTS[reader], *calls[0], also=calls[1:], contractions="generated", verify=reader == "index_add")
    assert sum("tl.dot" in kernel.source for kernel in report.kernels) == 1
    assert reader in fused_with_products(report)[0]


def test_a_gate_fuses_into_grouped_products_forward_and_backward():
    def fn(x, w1, w2, ends):
        return by_expert(gated(by_expert(x, w1, ends)), w2.detach(), ends)

    args = halves(48, 32), halves(3, 64, 32), halves(3, 32, 32), offsets(7, 7, 48)
    fused = fused_with_products(check(fn, *args, grad=True, contractions="generated"))
    assert fused == ["grouped_mm_silu_mul", "grouped_mm_mul_silu_backward_silu_cat"]


def test_at_full_size_tokens_are_gathered_by_the_product_and_nothing_spills():
    def fn(x, w, order, ends):
        return gated(by_expert(x[order // 4], w, ends))

    with torch._subclasses.FakeTensorMode():
        x, w = (torch.empty(shape, dtype=torch.bfloat16) for shape in ((8192, 2048), (32, 1536, 2048)))
        args = x, w, torch.empty(32768, dtype=torch.int64), torch.empty(32, dtype=torch.int32)
        module = make_fx(fn, tracing_mode="fake")(*args)
    options = Options(contractions="generated")
    graph = pipeline.compile_to_source(*lower(module, options), Target(), options, asserts=False)
    (large,) = (each for each in graph.launches if each.bytes_moved > x.nbytes)
    assert graph.temp_bytes < 1 << 16 and inspect(Build(large.kernel, 90, True)).spill_bytes == 0
    assert 780e12 > 2 * 32768 * 2048 * 1536 / estimates.generated(large.nest, graph.optimised)[0] > 400e12


@pytest.mark.parametrize("contractions", ["library", "generated"])
def test_a_bad_offset(contractions):
    function = compiled(lambda *args: gated(by_expert(*args)), bounds="raise", contractions=contractions)
    for ends in (16, 49), (-8, 48), (32, 16), (2**31 - 1, -(2**31)):
        with pytest.raises(IndexError, match="offset"):
            function(halves(48, 16).to(DEVICE), halves(2, 32, 16).to(DEVICE), offsets(*ends).to(DEVICE))
