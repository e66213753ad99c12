"""`cond`, `while_loop`, `scan` and `map` run compiled bodies. Plain Python is the oracle."""

import pytest
import torch
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.map import map as map_slices

from tests.frontend.ops.test_associative_scan import observed, rand
from tests.support import DEVICE, compiled


def agrees(fn, plain, *calls, dynamic=False):
    function = compiled(fn, dynamic)
    for args in calls:
        torch.testing.assert_close(observed(function, args), observed(plain, args))
    return function


@pytest.mark.parametrize("dynamic", [False, True])
def test_cond(dynamic):
    def branches(w):
        return lambda x: (x.sin() @ w, x.sum()), lambda x: ((x * w[0]).cumsum(0), x.amax())

    def fn(x, w):
        return torch.cond(x.sum() > 0, *branches(w), (x.t() * 2,))

    def plain(x, w):
        return branches(w)[int(x.sum() <= 0)](x.t() * 2)

    calls = [(rand(3, 5), rand(3, 3)), ((-rand(3, 5)).detach().requires_grad_(), rand(3, 3))]
    function = agrees(fn, plain, *calls, dynamic=dynamic)
    assert len(function.graphs) == 2 and function.report().kernels


def test_cond_on_a_size_with_branches_of_different_sizes():
    def fn(x):
        return torch.cond(len(x) > 4, lambda: x[2:] * 2, lambda: x + 1).exp()

    calls = [(rand(n, grad=False),) for n in (6, 4)]
    agrees(fn, lambda x: (x[2:] * 2 if len(x) > 4 else x + 1).exp(), *calls, dynamic=True)


@pytest.mark.parametrize("grad", [False, True])
def test_while_loop(grad):
    def fn(count, x, w):
        return while_loop(lambda n, x: n > 0, lambda n, x: (n - 1, (x @ w).tanh()), (count, x))[1]

    def plain(count, x, w):
        for _ in range(count):
            x = (x @ w).tanh()
        return x

    agrees(
        fn, plain, *[(torch.tensor(n, device=DEVICE), rand(2, 3, grad=grad), rand(3, 3, grad=grad)) for n in (3, 1, 0)]
    )


def test_while_loop_over_a_python_int():
    def fn(x):
        steps, y = while_loop(lambda n, y: n < len(x), lambda n, y: (n + 1, y * 2 + n), (0, x))
        return y + steps

    agrees(fn, lambda x: ((x * 2) * 2 + 1) * 2 + 2 + 3, (rand(3, grad=False),))


@pytest.mark.parametrize(("dim", "reverse", "dynamic"), [(0, False, False), (1, True, True)])
def test_scan_of_a_tanh_rnn(dim, reverse, dynamic):
    def fn(state, xs, w):
        def cell(state, x):
            state = (state @ w + x).tanh()
            return state, state.clone()

        last, states = scan(cell, state, xs, dim=dim, reverse=reverse)
        return last, states.sum(), states.square().sum()

    def plain(state, xs, w):
        states = []
        for x in xs.unbind(dim)[:: -1 if reverse else 1]:
            state = (state @ w + x).tanh()
            states.append(state)
        return state, torch.stack(states).sum(), torch.stack(states).square().sum()

    calls = [
        (rand(2, 3), rand(n, 2, 3).movedim(0, dim).detach().requires_grad_(), rand(3, 3)) for n in (5, 5 + dynamic)
    ]
    assert len(agrees(fn, plain, *calls, dynamic=dynamic).graphs) == 2


def test_map_and_nested_bodies():
    def fn(xs, y):
        return map_slices(lambda x, y: torch.cond(x[0] > 0.75, lambda: x * y, lambda: x - y), xs, y)

    agrees(
        fn, lambda xs, y: torch.where(xs[:, :1] > 0.75, xs * y, xs - y), (rand(6, 3, grad=False), rand(3, grad=False))
    )


def test_a_bad_index_in_a_body_is_reported():
    function = compiled(lambda x, i: torch.cond(i[0] > 0, lambda: x[i], lambda: x[:1] + 1), bounds="raise")
    x = rand(3, grad=False)
    assert torch.equal(function(x, torch.tensor([-9], device=DEVICE)), x[:1] + 1)
    with pytest.raises(IndexError, match="index 9"):
        function(x, torch.tensor([9], device=DEVICE))
