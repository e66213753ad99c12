"""One compile serves every size."""

import pytest
import torch

from tests.support import check, compiled, ramp, to_device


def test_forward_and_backward():
    def block(x, w):
        y = (x.flatten(0, 1) @ w).view(*x.shape[:2], -1).softmax(-1)
        return y[:, 1:].transpose(0, 1).reshape(-1) * x.shape[1], y.mean((0, 1))

    calls = [(torch.randn(b, t, c), torch.randn(c, d)) for b, t, c, d in [(2, 3, 5, 7), (4, 9, 3, 3), (3, 3, 40, 2)]]
    check(block, *calls[0], grad=True, dynamic=True, also=calls[1:])


def test_arithmetic_on_sizes():
    def scaled(x):
        n = x.shape[0]
        return x / n**0.5, x[: n // 2] + n % 3, x[: int(n * 0.75)] * (n / 3), x.new_ones(max(n, 9)), n * 2, n > 9, n / 4

    check(scaled, ramp(6), dynamic=True, also=[(ramp(7),), (ramp(13),)])


def test_sizes_that_no_operator_of_the_graph_computes():
    def program(x):
        n, m = x.shape
        ranges = [(0.0, n), (0.5, n, 0.25), (n, 0, -2), (n, 0, -m), (-1, 1, 8 / n), (n * 0.5,)]
        parts = [torch.arange(*each, device=x.device) for each in ranges]
        parts += [x[: n & 12].flatten(), x.new_ones(n // (m - 8) + 20)[::2]]
        return [(part * x[0, 0]).square() for part in parts]

    check(program, ramp(8, 7), grad=True, dynamic=True, also=[(ramp(16, 4),)], recompiles=True)


def test_inputs_with_symbolic_strides():
    calls = [(ramp(rows, pitch)[:, :columns],) for rows, pitch, columns in [(3, 9, 4), (5, 20, 7)]]
    check(lambda x: (x + 1, x.t() @ x), *calls[0], dynamic=True, also=calls[1:])


def test_numbers_as_arguments():
    check(lambda x, n, f: x[:n] * f + n, ramp(9), 3, 0.5, dynamic=True, also=[(ramp(12), 5, 1.25)])


def test_data_dependent_splits_may_be_empty():
    def experts(x, counts, w):
        return torch.cat([part @ w * (n + 1) for n, part in enumerate(x.split(counts.tolist()))])

    calls = [(ramp(6, 3), torch.tensor(counts), ramp(3, 2)) for counts in ([1, 2, 3], [0, 6, 0])]
    check(experts, *calls[0], also=calls[1:])


def test_a_broken_promise_about_a_size_is_an_error():
    def promised(x, y):
        picked = x[x > 0]
        torch._check(picked.shape[0] == y.shape[0])
        return picked + y

    check(promised, torch.tensor([1.0, -1, 2, 3]), ramp(3))
    with pytest.raises(RuntimeError):
        compiled(promised)(*to_device((torch.tensor([1.0, -1, -2, 3]), ramp(3))))


def _copied(x, few):
    return x.clone().copy_(few)


def _put(x, few):
    return x.index_put((torch.arange(len(x), device=x.device),), few)


def _picked(x, few):
    return x[few[0].long().clamp(0, 1), torch.arange(x.size(1), device=x.device)]


def _stretched(x, few):
    return torch.nn.functional.interpolate(few[None], 4, mode="linear", align_corners=True)


@pytest.mark.parametrize("use", [_copied, _put, _picked, _stretched, torch.add, lambda x, few: few.expand_as(x) + x])
def test_a_size_that_is_one_only_as_it_runs(use):
    """A guard shows that, or only that the size is either 1 or the other's."""

    def program(x, y):
        return use(x[:, 1:4], y[:, 1:][:, ::3] * 2)

    calls = [(ramp(5, 6), ramp(5, width)) for width in (4, 8)]
    check(program, *calls[0], dynamic=True, grad=True, also=calls[1:], recompiles=True)
