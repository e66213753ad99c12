"""Views, rearrangements and their scatters."""

import pytest
import torch

from tests.support import check, compiled, ramp, to_device

aten = torch.ops.aten


def views(x):
    return (
        x.view(-1, x.shape[-1]),
        x.permute(2, 0, 1),
        x.transpose(0, -1).reshape(-1),
        x[:, None, :, :1].expand(-1, 3, -1, 2),
        x[1:, ::2, -3:-1],
        x[-1, :, 2],
        x[:1].squeeze(0).t(),
        *x.split([1, x.shape[1] - 1], 1),
        x.unfold(2, 3, 2),
        x.diagonal(1, 1, 2),
        x.diagonal(-1, -1, 0),
        x.flip(0, -1),
        x.roll((1, -2, 3), (0, 2, 2)),
        x.roll(7),
        x.repeat(2, 1, 2, 1),
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_and_their_gradients(dynamic):
    check(lambda x: [view * 2 for view in views(x + 1)], ramp(3, 4, 7), grad=True, dynamic=dynamic)


@pytest.mark.parametrize("computed", [False, True])
def test_returned_views_keep_their_strides_and_their_base(computed):
    check(lambda x: views(x * 2 if computed else x), ramp(3, 4, 7))


def test_views_launch_nothing():
    report = check(lambda x: (x * 2).t()[1:].unsqueeze(0).expand(2, -1, -1).flip(1) + 1, ramp(4, 6))
    assert (len(report.kernels), report.temp_bytes) == (1, 0)


def test_copying_forms_return_fresh_memory():
    def copies(x):
        y = x + 1
        return (
            y,
            aten.view_copy(y, [-1]),
            aten.permute_copy(y, [1, 0]),
            aten.slice_copy(y, 1, 1, 3),
            aten.select_copy(y, 0, -1),
            aten.expand_copy(y, [2, 3, 4]),
            aten.diagonal_copy(y),
            aten.alias_copy(y),
            *aten.unbind_copy(y, 1),
            y.t().clone(),
            y.t().contiguous(),
        )

    check(copies, ramp(3, 4))


def test_empty_and_zero_dimensional_views():
    def edges(x, number):
        pieces = (
            x[2:1],
            x[5:],
            x[:0].reshape(0, 7),
            x[:, 9:].roll(1, 1),
            x[:0].repeat(2, 2),
            x.diagonal(8),
            *x.chunk(2, 1),
        )
        return [y + 1 for y in (*pieces, number.view(1, 1), number.flip(0), number.unfold(0, 1, 1), number.t())]

    check(edges, ramp(3, 5), torch.tensor(2.0))


def test_scatters_into_views():
    def scatters(x, y):
        return (
            x.slice_scatter(y[:, :2], 1, -4, None, 2),
            x.select_scatter(y[0], 0, -2),
            x.diagonal_scatter(y[1, :3], 1),
            x.slice_scatter(y[:0], 0, 2, 1),
        )

    check(scatters, ramp(3, 5), -ramp(3, 5), grad=True)


def test_reading_bits_as_another_dtype():
    def bits(x):
        y = x * 2
        return y.t().view(torch.int32) + 1, y.view(torch.int16) + 1, y, y.view(torch.int32)

    check(bits, ramp(3, 4))


def test_data_dependent_bounds_of_either_sign():
    def cut(x, bounds):
        start, stop = bounds.tolist()
        return x[start:stop] * 2, x.select(1, start) + 1

    calls = [(ramp(6, 9), torch.tensor(bounds)) for bounds in ([1, 4], [-4, -1], [5, 2], [-9, 20], [0, 1])]
    check(cut, *calls[0], also=calls[1:])
    with pytest.raises(RuntimeError, match="out of range"):
        compiled(cut)(*to_device((ramp(6, 9), torch.tensor([9, 9]))))


def test_a_long_chain_of_views():
    def chain(x):
        for _ in range(400):
            x = x.t()
        return x + 1

    check(chain, ramp(2, 3))
