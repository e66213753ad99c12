"""millihenry.explain and its report."""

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
