"""Functions that write to their inputs."""

import pytest
import torch

from tests.support import check, compiled, ramp, to_device


def test_updates_of_every_layout_and_dtype():
    def update(x, strided, count, wide):
        x.mul_(2).add_(strided.t())
        strided[1].fill_(-1)
        count += 1
        wide.copy_(x[0])
        return x + count

    check(update, ramp(3, 4), ramp(8, 6)[::2, 1:4], torch.tensor(3), torch.zeros(2, 4, dtype=torch.float64))


def test_a_returned_input_is_the_input_and_a_returned_source_is_not():
    def update(x, y, z):
        new = x + 1
        x.copy_(new)
        y.copy_(new)
        z.mul_(3)
        return new, x, z[1:], new[0]

    check(update, ramp(3, 4), -ramp(3, 4), ramp(5))


def test_swapping_inputs_reads_the_old_values():
    def swap(x, y):
        old = x.clone()
        x.copy_(y)
        y.copy_(old)
        return old

    check(swap, ramp(50), -ramp(50))


def test_an_update_in_place_moves_only_its_own_bytes():
    def append(cache, row):
        cache[5] = row * 2

    report = check(append, ramp(200, 4), ramp(4))
    assert 0 < sum(kernel.bytes_moved for kernel in report.kernels) <= 2 * 4 * 4


def test_returning_a_view_of_an_updated_input_copies_nothing():
    def append(cache, row):
        cache[5] = row * 2
        return cache[:6].t(), cache

    report = check(append, ramp(200, 4), ramp(4))
    assert 0 < sum(kernel.bytes_moved for kernel in report.kernels) <= 2 * 4 * 4


def test_a_returned_view_of_an_updated_input_keeps_its_offset():
    def negate(x):
        view = x.t()
        view[1::2].neg_()
        return view.unflatten(1, (1, -1)), view[2:]

    check(negate, ramp(29)[1:].view(4, 7).t(), dynamic=True)


def test_updates_beside_gradients():
    def step(x, total):
        y = x.sin()
        total.add_(y.detach().sum(0))
        return y * total

    check(step, torch.randn(3, 4, requires_grad=True), ramp(4))


def test_an_update_of_a_complex_input():
    def rotate(z, x):
        z.mul_(1j)
        return x + z.real

    check(rotate, torch.randn(4, dtype=torch.complex64), ramp(4), fallback="allow")


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_does_not_recompute_from_an_input_that_the_forward_wrote(dynamic):
    def quantise(x, codes, picks, state):
        distance = (x - codes[picks] - state[1:, 0, None]).square()
        codes.mul_(0.5)
        state.add_(1)
        return distance, x.sin()

    arguments = ramp(6, 16).requires_grad_(), ramp(2, 16), torch.tensor([0, 1, 1, 0, 1, 0]), ramp(7, 4)[:, ::2]
    check(quantise, *arguments, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_between_the_forward_and_the_backward_is_an_error_though_a_view_was_saved(dynamic):
    function = compiled(lambda x, weight: (x @ weight[weight.size(0) // 2 :].t(), weight[0]), dynamic)
    x, weight = to_device((ramp(2, 3).requires_grad_(), ramp(8, 3)))
    result = function(x, weight)[0].sum()
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_an_output_whose_storage_was_saved_is_an_error(dynamic, bias):
    def head(x, weight):
        logits = torch.nn.functional.linear(x, weight, weight[0] if bias else None)
        return logits, (logits * 2).sin().sum()

    torch.compiler.reset()
    function = torch.compile(head, backend="millihenry", dynamic=dynamic)
    arguments = to_device((ramp(2, 4, 3).requires_grad_(), ramp(3, 3)))
    got, want = (torch.autograd.grad(each(*arguments)[1], arguments[0]) for each in (function, head))
    torch.testing.assert_close(got, want)
    logits, loss = function(*arguments)
    logits.div_(3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_backward_that_writes_to_an_input():
    class Tracks(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, peaks):
            ctx.peaks = peaks
            peaks[0].add_(x.max())
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            ctx.peaks[1].add_(grad.max())
            return grad, None

    check(lambda x, peaks: Tracks.apply(x + 1, peaks).square(), ramp(3).requires_grad_(), ramp(2))


@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_may_start_and_stop_sharing_their_storage(dynamic):
    def accumulate(total, x):
        total.add_(1)
        total.add_(x.flip(0))
        return x * 2

    def apart(a, b):
        return a[:6], b[:6]

    def overlapping(a, b):
        return a[:6], a[2:8]

    def same(a, b):
        return a[:6], a[:6]

    def side_by_side(a, b):
        return a[:6], a[6:]

    for order in ([apart, same, overlapping, side_by_side, apart], [overlapping, apart]):
        torch.compiler.reset()
        function = torch.compile(accumulate, backend="millihenry", dynamic=dynamic, fullgraph=True)
        for pick in order:
            got, want = (to_device((ramp(12), -ramp(12))) for _ in range(2))
            torch.testing.assert_close((function(*pick(*got)), got), (accumulate(*pick(*want)), want))
