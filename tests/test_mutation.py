"""Functions that write to their inputs."""

import torch

from tests.support import check, ramp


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
