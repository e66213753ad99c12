"""millihenry.explain and its report."""

import json

import pytest
import torch

import millihenry
from tests.support import DEVICE, ramp


def test_the_report_of_a_fused_function():
    x = ramp(4, 8).to(DEVICE)
    report = millihenry.explain(lambda x: (x * 2).tanh(), x)
    (kernel,) = report.kernels
    assert f"def {kernel.name}" in kernel.source and kernel.bytes_moved == 2 * x.nbytes
    assert (report.externs, report.fallbacks, report.graph_breaks, report.temp_bytes) == ([], [], [], 0)
    assert "tanh" in report.ir
    assert kernel.name in str(report) and "256" in str(report)


def test_it_covers_the_backward_and_leaves_gradients_alone():
    model, leaf = torch.nn.Linear(4, 3, device=DEVICE), torch.randn(2, 4, device=DEVICE, requires_grad=True)
    x = leaf.sin()
    report = millihenry.explain(model, x, contractions="library")
    assert report.externs == ["aten.addmm.default", "aten.mm.default", "aten.mm.default"]
    assert model.weight.grad is None and leaf.grad is None
    x.sum().backward()
    assert torch.equal(leaf.grad, leaf.cos())


def test_checks_are_counted():
    x, index = ramp(5).to(DEVICE), torch.tensor([1, -2], device=DEVICE)
    report = millihenry.explain(lambda x, i: x[i] + x[i % 5], x, index)
    assert (report.checks, report.checks_proved) == (1, 1)


def interrupted(x):
    y = x @ x
    print(end="")
    return y @ x


def test_graph_breaks_say_where_and_why_every_time():
    for size in range(2, 12):
        report = millihenry.explain(interrupted, ramp(size, size).to(DEVICE), contractions="library")
        assert report.externs == ["aten.mm.default"] * 2
        (reason,) = report.graph_breaks
        assert f"test_explain.py:{interrupted.__code__.co_firstlineno + 2}: " in reason
        assert f"f32[{size}, {size}]" in report.ir


def test_a_break_in_a_loop_is_reported():
    def looping(x):
        for _ in range(2):
            x = x + 1
            print(end="")
        return x

    assert millihenry.explain(looping, ramp(2).to(DEVICE)).graph_breaks


def test_data_dependent_sizes_do_not_break_the_graph():
    assert millihenry.explain(lambda x: x[x > 2] * x.argmax().item(), ramp(5).to(DEVICE)).graph_breaks == []


def test_the_users_compiled_code_is_untouched():
    graphs = []
    torch.compiler.reset()
    function = torch.compile(interrupted, backend=lambda gm, inputs: graphs.append(gm) or gm)
    x = ramp(3, 3).to(DEVICE)
    function(x)
    for _ in range(9):
        millihenry.explain(interrupted, x)
    function(x)
    assert len(graphs) == 2
    function(x.double())
    assert len(graphs) == 4


def test_a_backward_may_run_twice():
    x = torch.randn(3, 3, device=DEVICE, requires_grad=True)
    loss = torch.compile(lambda x: (x @ x).sin().sum(), backend="millihenry")(x)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


def test_it_finds_the_results_in_an_object_and_takes_a_dictionary_of_options():
    class Result:
        def __init__(self, logits):
            self.logits = logits

    x = torch.randn(4, device=DEVICE, requires_grad=True)
    assert len(millihenry.explain(lambda x: Result(x.sin()), x).kernels) == 2
    assert len(millihenry.explain(lambda x: x.sin().cos(), x.detach(), options={"passes": []}).kernels) == 2


def test_it_passes_on_the_functions_keywords_and_says_how():
    model, x = torch.nn.Bilinear(2, 2, 1, device=DEVICE).requires_grad_(False), ramp(3, 2).to(DEVICE)
    assert millihenry.explain(model, x, kwargs={"input2": x}).externs
    report = millihenry.explain(lambda *, mode: mode.sin(), kwargs={"mode": x.requires_grad_()}, mode="default")
    assert len(report.kernels) == 2 and x.grad is None
    with pytest.raises(ValueError, match=r"unknown option 'input2'.*kwargs=\{'input2': "):
        millihenry.explain(model, x, input2=x)


def test_the_ranking_counts_flops_repeats_and_fallbacks():
    def fn(x, w):
        for _ in range(2):
            x = (x @ w).tanh()
        return x.mode().values.neg()

    x, gpu = torch.randn(64, 64).to(DEVICE, torch.bfloat16), millihenry.Target(tensor_rate=1e10)
    report = millihenry.explain(fn, x, x.T, contractions="generated", target=gpu, fusion_score=lambda a, b: 0)
    fallback, *products, last = report.ranking
    assert (fallback.name, fallback.time) == ("aten.mode.default", None)
    assert fallback.bytes_moved == x.nbytes + 64 * 2 and "what the fallbacks allocate" in str(report)
    assert sum(each.flops for each in products) == 2 * 2 * 64**3
    assert sum(each.floor for each in products) > 1e6 * 2 * 2 * 64**3 / gpu.tensor_rate
    assert (last.name, last.flops, last.lost) == ("fused_neg", 0, 0) and last.line.startswith("test_explain.py:")
    assert sum(each.count for each in report.ranking) == len(report.kernels) + 1
    assert [each["name"] for each in json.loads(report.to_json())["ranking"]] == [each.name for each in report.ranking]


@pytest.mark.skipif(DEVICE.type != "cuda", reason="it measures a GPU")
def test_timing_covers_a_fallback_and_its_own_memory():
    def fn(x):
        return (2 * x).nanmedian().cos()

    x = torch.randn(2**20, device=DEVICE)
    estimated, measured = (millihenry.explain(fn, x, timed=timed) for timed in (False, True))
    assert measured.fallbacks and all(each.time > 0 and each.floor > 0 for each in measured.ranking)
    assert measured.temp_bytes > estimated.temp_bytes + x.nbytes // 2  # it sorts a copy
    torch.compiler.reset()
    with millihenry.observe(timed=True) as observed:
        torch.testing.assert_close(torch.compile(fn, backend="millihenry")(x), fn(x))
    assert observed.temp_bytes > estimated.temp_bytes and "measured" in str(observed)
