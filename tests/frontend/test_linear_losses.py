"""Losses after a linear layer. No rule knows one: they follow from reducing a product's tiles, and from chunks."""

import math

import pytest
import torch
import torch.nn.functional as F

from millihenry import Target
from millihenry.codegen.build import inspect
from millihenry.compiler.driver import pipeline
from millihenry.compiler.driver.capture_safety import usage_of
from millihenry.compiler.driver.options import Options
from millihenry.ir.access import points
from millihenry.ir.contraction import dots_in
from millihenry.ir.program import Call, Nest, statements
from millihenry.ir.text.parser import parse
from millihenry.ir.text.printer import to_text
from millihenry.runtime.artifact import Build
from tests.support import check, compiled, to_device

bf16 = torch.bfloat16
SMALL = Target(processors=2, block=128, row=4096, bandwidth=2e8)  # tiles of 32, and every byte is dear
CRAMPED = Target(2, 128, 4096, l2_bytes=1024, tensor_rate=1e8)  # chunks of 4,096 bytes, and no FLOP is done twice
ROWS, WIDTH = 32, 16


def layer(classes, rows=ROWS):
    """The logits are exact in any order."""
    x, w = (torch.randint(-2, 3, (n, WIDTH)).to(bf16) / 2 for n in (rows, classes))
    labels = torch.randint(classes, (rows,))
    labels[:3] = torch.tensor([0, classes - 1, -100])
    return x, w, labels


def cross_entropy(x, w, labels):
    return F.cross_entropy(F.linear(x, w).float(), labels)


def budget(fraction):
    return torch._functorch.config.patch(activation_memory_budget=fraction)


def nests(graph):
    return [each for each in statements(graph.optimised) if isinstance(each, Nest)]


def loops(report):
    calls = (each for graph in report.graphs for each in statements(graph.optimised) if isinstance(each, Call))
    return [call for call in calls if call.target == "millihenry.for_loop"]


def largest(report):
    """The elements of any buffer that is written."""
    return max(b.numel for graph in report.graphs for each in statements(graph.optimised) for b in each.writes)


def reads_back(graph, elements):
    return any(points(each.axes) > elements // 2 for nest in nests(graph) if not dots_in(nest) for each in nest.loads)


@pytest.mark.parametrize("classes", [128, 129])
def test_the_statistics_come_from_the_epilogue(classes):
    forward, _ = check(cross_entropy, *layer(classes), grad=True, target=SMALL, verify=classes == 129).graphs
    assert any(dots_in(nest) and len(nest.stores) == 3 for nest in nests(forward))
    assert not reads_back(forward, ROWS * classes)


def shifted(logits, scales):
    return logits.view(2, -1, logits.shape[-1])[:, :-1].flatten(0, 1).float().logsumexp(-1)


REDUCTIONS = {
    "argmax": lambda logits, scales: logits.argmax(-1),
    "squares": lambda logits, scales: logits.float().square().sum(-1),
    "columns": lambda logits, scales: logits.float().abs().sum(0),
    "a scale for each row": lambda logits, scales: (logits.view(2, -1, 96).float() * scales).logsumexp(-1),
    "some of the rows": shifted,
    "some of the columns": lambda logits, scales: logits[:, :70].amax(-1),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_other_reductions_of_a_stored_product(name):
    def fn(x, w, scales):
        logits = F.linear(x, w)
        return logits, REDUCTIONS[name](logits, scales)

    (graph,) = check(fn, *layer(96, rows=64)[:2], torch.rand(2, 32, 1), target=SMALL).graphs
    assert not reads_back(graph, 64 * 96)


def test_tiles_and_rows_that_are_not_finite():
    def fn(x, w, bias):
        logits = F.linear(x, w)
        return logits, (logits.float() + bias).log_softmax(-1)[:, -1].clone()

    x, w, _ = layer(128)
    x[1, 0], x[2, 0] = math.nan, math.inf
    for hidden in (64, 128):
        report = check(fn, x, w, torch.zeros(128).masked_fill(torch.arange(128) < hidden, -math.inf), target=SMALL)
        assert not reads_back(report.graphs[0], ROWS * 128)


def test_a_reduction_that_needs_a_later_result_reads_the_product():
    def fn(x, w):
        logits = F.linear(x, w)
        return logits, (logits.float() * logits[:, :1].float().cumsum(0)).sum(-1)

    check(fn, *layer(128)[:2], target=SMALL, verify=True)


def test_a_product_that_is_only_reduced_and_picked_from_is_not_stored():
    wide = Target(16, 128, 4096, bandwidth=2e9, launch_seconds=1e-8)  # too many SMs for a program to take whole rows
    report = check(cross_entropy, *layer(516), target=wide)
    assert largest(report) <= ROWS * 516 // 32 and not loops(report)


def test_at_full_size_the_tiles_fill_an_h100_and_do_not_spill():
    text = """version = 2
def program(x: bf16[8192, 1024], w: bf16[151936, 1024]):
    c = bf16[8192, 151936]
    for i, j in loops(8192, 151936):
        c[i, j] = bf16(reduce(add, [f32(x[i, k]) * f32(w[j, k]) for k in range(1024)]))
    y = f32[8192]
    for i in loops(8192):
        m = reduce(maximum, [f32(c[i, r]) for r in range(151936)])
        y[i] = m + log(reduce(add, [fast_exp(f32(c[i, r]) - m) for r in range(151936)]))
    return c, y
"""
    graph = pipeline.compile_to_source(parse(text), torch.device("cpu"), Target(), Options(), asserts=False)
    assert not reads_back(graph, 8192 * 151936) and graph.temp_bytes < 50e6
    assert inspect(Build(graph.launches[0].kernel, 90, True)).spill_bytes == 0


def capped(x, w, labels):
    logits = (F.linear(x.view(2, -1, WIDTH), w, w[:, 0]) / 8).tanh().float() * 8
    return F.cross_entropy(logits.flatten(0, 1), labels) + logits.logsumexp(-1).square().mean()


def preference(x, w, labels):
    logs = F.linear(x, w).float().log_softmax(-1).gather(1, labels.abs()[:, None]).view(2, -1).mean(1)
    return F.logsigmoid(0.1 * (logs[0] - logs[1]))


@pytest.mark.parametrize(
    ("loss", "classes", "fraction"), [(cross_entropy, 193, 0), (capped, 200, 0.5), (preference, 256, 0.9)]
)
def test_a_memory_budget_stores_no_logits(loss, classes, fraction):
    with budget(fraction):
        report = check(loss, *layer(classes), grad=True, target=CRAMPED, verify=loss is cross_entropy)
    assert loops(report) and largest(report) < ROWS * classes * 0.6
    for graph in report.graphs:
        assert to_text(parse(text := to_text(graph.optimised))) == text
        assert usage_of(graph.optimised, torch.device("cuda"), raises=False).obstacle is None


def test_rows_are_cut_where_one_reduction_needs_another():
    def smoothed(x, w, labels):
        return F.cross_entropy(F.linear(x, w).float(), labels, label_smoothing=0.1, reduction="none")

    report = check(smoothed, *layer(64, rows=100), target=CRAMPED, chunks=True, verify=True)
    assert loops(report) and largest(report) <= 32 * 64


@budget(0.5)
def test_chunks_take_any_number_of_rows():
    args, more = to_device(layer(200)), to_device(layer(200, rows=37))
    function = compiled(cross_entropy, None, target=CRAMPED)
    for x, w, labels in (args, more):
        torch._dynamo.mark_dynamic(x, 0), torch._dynamo.mark_dynamic(labels, 0)
        got, want = (torch.autograd.grad(each(x, w.requires_grad_(), labels), w) for each in (function, cross_entropy))
        torch.testing.assert_close(got, want)
    assert len(function.graphs) == 2 and loops(function.report())


def test_a_bad_label_is_still_reported():
    x, w, labels = to_device(layer(200))
    with pytest.raises(IndexError, match="target 200 is out of bounds"):
        compiled(cross_entropy, target=CRAMPED, chunks=True, bounds="raise")(x, w, labels.fill_(200))


def test_the_option_follows_the_budget():
    assert not Options.parse().chunks
    with budget(0.5):
        assert Options.parse().chunks and not Options.parse(chunks=False).chunks
    with pytest.raises(ValueError, match="chunks"):
        Options(chunks=1)


def clipped_ratio(s, labels):
    ratio = (s.log_softmax(1).gather(1, labels) + 6).exp()
    return torch.where(ratio > 1.2, 1.2, ratio)


@pytest.mark.parametrize(
    ("reader", "is_stored"),
    [
        (lambda s, labels: (s > s.gather(1, labels)).sum(1), True),
        (lambda s, labels: s.gather(1, labels) == s.amax(1, keepdim=True), True),
        (lambda s, labels: s.gather(1, labels) - s.amax(1, keepdim=True) >= 0, True),
        (lambda s, labels: (p := s.log_softmax(1)).gather(1, labels) >= p.amax(1, keepdim=True), True),
        (
            lambda s, labels: s.masked_fill(~torch.eye(512, dtype=bool, device=s.device), -math.inf).softmax(1).sum(0),
            True,
        ),
        (clipped_ratio, False),
    ],
)
def test_logits_are_stored_if_one_that_is_picked_must_equal_itself(reader, is_stored):
    def fn(x, w, labels):
        return reader(F.linear(x, w).float(), labels[:, None])

    x, w = (torch.randint(-2, 3, (512, WIDTH)).to(bf16) / 4 for _ in "xw")
    (graph,) = check(fn, x, w, F.linear(x, w).argmax(1), target=SMALL).graphs
    written = (buffer for each in graph.optimised.body for buffer in each.writes)
    assert any(buffer.numel == 512**2 for buffer in written) == is_stored
