"""What autograd hands to a compiled backward, and what it gets back."""

import functools

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

from tests.support import DEVICE, check, compiled, ramp, to_device

# Static graphs are wired by us, and dynamic ones by AOTAutograd.
both_wrappers = pytest.mark.parametrize("dynamic", [False, True])


def leaf(*shape):
    return to_device(ramp(*shape) / 4).requires_grad_()


def agrees(use, fn, dynamic=False, **options):
    assert_close(use(compiled(fn, dynamic, **options)), use(fn))


LAZY = {
    "negated": lambda y: (torch.complex(torch.ones_like(y), y).conj() * (2 + 3j)).real.sum(),
    "zero": lambda y: y.sgn().sum(),
    "broadcast": lambda y: y.sum(),
}


@both_wrappers
@pytest.mark.parametrize("kind", LAZY)
def test_a_gradient_that_is_not_plainly_in_memory(kind, dynamic):
    def use(function):
        (gradient,) = torch.autograd.grad(LAZY[kind](function(x := leaf(2, 3))), x)
        return torch.zeros_like(x).add_(gradient)

    agrees(use, lambda x: (x * x).tanh(), dynamic)


@both_wrappers
def test_a_gradient_that_is_conjugated_by_a_flag(dynamic):
    def use(function):
        return torch.autograd.grad((function(x := leaf(3)).conj() * (2 + 3j)).real.sum(), x)

    agrees(use, lambda x: torch.complex(x, x * x), dynamic, fallback="allow")


@both_wrappers
def test_an_output_that_is_itself_lazily_negated(dynamic):
    def use(function):
        return (y := function(x := leaf(3))).clone(), torch.autograd.grad(y, x, to_device(ramp(3)))

    agrees(use, lambda x: torch.complex(x, x * x).conj().imag, dynamic, fallback="allow")


@both_wrappers
def test_an_unused_output_gives_none_and_no_nan(dynamic):
    def use(function):
        x, y = leaf(3), leaf(3)
        function(x, y)[0].sum().backward()
        assert y.grad is None
        first = x.grad.clone()
        sum(each.sum() for each in function(x + 1, y + 1)).backward()
        return first, y.grad

    agrees(use, lambda x, y: (x.sin(), (x * y - y / 4).sqrt()[1:], (x - 0.25).abs().sqrt()[1:]), dynamic)


@both_wrappers
def test_a_float32_island_inside_autocast(dynamic):
    def island(x, weight):
        with torch.autocast(DEVICE.type, enabled=False):
            return (x @ weight).sin()

    def use(function):
        x, weight = (leaf(4, 4) + 1 / 3 for _ in range(2))
        with torch.autocast(DEVICE.type, torch.bfloat16):
            y = function(x, weight)
        return torch.autograd.grad(y.sum(), (x, weight))

    agrees(use, island, dynamic)


def test_a_memory_budget_saves_less_and_never_draws_again():
    def layers(x, weight):
        return (((x @ weight).exp() @ weight).sin() @ weight).cos() * 0 + F.dropout(x * 2)

    saved, x = [], torch.ones(64, 8, device=DEVICE, requires_grad=True)
    for budget in (0, 0.6, 1):
        with torch._functorch.config.patch(activation_memory_budget=budget):
            y = compiled(layers)(x, leaf(8, 8) / 64)
        saved.append(sum(each.nbytes for each in y.grad_fn.saved_tensors))
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert saved[0] < saved[1] < saved[2]


def test_tangents_survive_whenever_the_dual_level_opens():
    def use(function):
        function(x := to_device(ramp(3)))
        with forward_ad.dual_level():
            return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x * 2))))

    agrees(use, lambda x: x.sin() * 2)

    def inside(x):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).sin()).tangent

    check(inside, ramp(3))
    check(lambda x: torch.func.jvp(torch.sin, (x,), (x * 2,)), ramp(3))


@both_wrappers
@pytest.mark.parametrize("view", [lambda x: x.as_strided((3,), (2,), 1), lambda x: x.unfold(0, 2, 3), lambda x: x[1:]])
def test_a_write_to_a_saved_view_is_an_error(view, dynamic):
    x, weight = leaf(8) * 1, leaf(1)
    y = compiled(lambda x, weight: (view(x) * weight).sum(), dynamic)(x, weight)
    x.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_scatters_under_a_broadcast_gradient():
    def patched(x, y):
        return (
            x.slice_scatter(y[:2], 0, 1, 3).mean() + x.select_scatter(y[0], 0, 2).sum() + x.diagonal_scatter(y[0]).sum()
        )

    check(patched, ramp(4, 4), ramp(4, 4), grad=True)


@both_wrappers
def test_hooks_may_bring_saved_tensors_back_in_another_layout(dynamic):
    def use(function):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.clone(memory_format=torch.contiguous_format), torch.clone
        ):
            y = function(x := leaf(3, 4))
        return torch.autograd.grad(y.sum(), x)

    agrees(use, lambda x: (x.t().exp() @ x / 64).t().sin(), dynamic)


@both_wrappers
def test_deterministic_mode_cannot_start_before_the_backward(dynamic):
    y = compiled(lambda x: x[x.long() % 2].sum(), dynamic)(leaf(8))
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="use_deterministic_algorithms"):
            y.backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_subclass_may_be_made_inside_or_passed_in():
    def use(function, wrap=lambda x: x):
        y = function(wrap(x := leaf(3)))
        return type(y).__name__ == "TwoTensor" and (y.a, y.b), x

    agrees(use, lambda x: TwoTensor(x.detach() * 2, x.detach() + 1))
    agrees(
        functools.partial(use, wrap=lambda x: TwoTensor(x.detach(), x.detach() * 2).requires_grad_()), lambda x: x.sin()
    )


@pytest.mark.parametrize("view", [lambda x: x.unfold(1, 4, 1), lambda x: x.as_strided((3, 3), (1, 1))])
def test_an_output_whose_elements_share_memory_gets_its_whole_gradient(view):
    check(lambda x: view(x.sin()), torch.randn(3, 7), grad=True)
