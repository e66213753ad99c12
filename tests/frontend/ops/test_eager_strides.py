"""Operators that PyTorch traces with other strides than eager gives them."""

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from millihenry.compiler.frontend import decompositions
from tests.support import check


def laid_out(order, shape=(2, 4, 3, 5)):
    return (torch.rand(shape) + 0.5).permute(order).contiguous().permute([order.index(d) for d in range(len(shape))])


@pytest.mark.parametrize("dynamic", [False, True])
def test_operands_whose_layouts_disagree(dynamic):
    def fn(a, b):
        names = ["copysign", "floor_divide", "heaviside", "logaddexp", "logical_and", "logical_xor", "xlogy"]
        return [(getattr(torch, name)(a, b), getattr(torch, name)(b[0], a)) for name in names]

    check(fn, laid_out((2, 0, 1), (2, 4, 3)), laid_out((0, 1, 2), (2, 4, 3)), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 2, 3, 1)])
def test_results_that_take_a_memory_format_and_not_the_order_of_their_input(order, dynamic):
    def fn(x, weight, mean):
        norms = [F.batch_norm(x, mean.detach().clone(), mean.detach() + 1, weight, weight, t) for t in (True, False)]
        noise = torch.normal(x.detach(), 0.0)
        shuffled = F.channel_shuffle(x, 2) if x.is_cpu else None  # on CUDA, eager refuses some strides
        return norms, noise, shuffled, F.logsigmoid(x), x.roll(1, 2), x.roll(0, 2), x.roll(1)

    check(fn, laid_out(order), torch.rand(4), torch.rand(4), grad=True, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 2, 3, 1)])
def test_pooling_padding_and_powers(order, dynamic):
    def fn(x, i):
        padded = [F.pad(y, (1,) * 6, mode) for y in (x, x[None]) for mode in ("reflect", "replicate")]
        spread, whole = x[:1].expand_as(x), (x * 4).long()
        powers = 2**x, spread.ldexp(x), spread.ldexp(whole), x[:1].ldexp(whole)
        lines = F.max_pool1d(x[0], 2), F.interpolate(x[0], 7), F.one_hot(whole, 6)
        return padded, powers, lines, spread.index_fill(1, i, 0), x[..., ::2].index_fill(1, i, 0)

    check(fn, laid_out(order), torch.tensor([1]), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_batch_norm_whose_input_is_channels_last_but_for_a_size_of_one(dynamic):
    check(lambda x: F.batch_norm(x, None, None, training=True), laid_out((2, 0, 3, 1), (2, 3, 1, 4)), dynamic=dynamic)


def test_dropout_that_drops_nothing_returns_its_argument():
    def fn(x):
        F.dropout(x, training=False).add_(1)
        return F.dropout(x[::2], 0.0)

    check(fn, torch.zeros(4))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_indexing_takes_its_layout_from_the_indices_too(order, dynamic):
    def fn(x, i):
        return x[0, 0][i], x[i], x[:, i], x[i, :, i], x[:, i, i], x[:, i, i[0]], x[:, :, :1][i]

    check(fn, laid_out(order, (3, 4, 5)), torch.tensor([[0, 1, 2], [2, 0, 1]]).t(), grad=True, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_dimensions_of_size_1_decide_the_layout_of_indexing(dynamic):
    def fn(gapped, dense, i):
        return gapped[:, None][:, :, i], dense[:, :, :, i.view(2, 2)], dense[0, 0][i[None].t()]

    gapped, dense = torch.rand(70).as_strided((7, 1, 3), (10, 2, 3)), torch.rand(24)
    dense = dense.as_strided((1, 1, 4, 3, 2), (1, 24, 6, 2, 1))
    check(fn, gapped, dense, torch.tensor([0, -1, 0, 0]), grad=True, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_an_expanded_operand_leaves_the_order_to_the_other(dtype, dynamic):
    def fn(a, b):
        row, mask = a[0, 0].expand_as(a), (a[:, :1] > 1).expand_as(a)
        return row * b, row < b, mask * b, row.maximum(b.float()), row.lerp(b, 0.5), row.xlogy(b), row.addcmul(row, b)

    a, b = (laid_out(order, (2, 4, 3)).to(dtype) for order in [(0, 1, 2), (2, 0, 1)])
    check(fn, a, b, dynamic=dynamic)


def test_operands_whose_size_depends_on_data():
    def fn(x, i):
        kept = x[x[:, 0, 0] > 0].permute(0, 2, 1)
        others = kept.xlogy(kept.contiguous()), 2**kept, kept[:, :1].expand_as(kept) * kept, F.logsigmoid(kept)
        return kept[:, 0, 0][i], kept[:, i], kept.index_fill(1, i[0], 0), others

    check(fn, laid_out((0, 1, 2), (5, 4, 3)), torch.tensor([[0, 1, 2], [2, 0, 1]]).t())


@pytest.mark.parametrize("convolve", [F.conv1d, F.conv_transpose1d])
@pytest.mark.parametrize(("batch", "multiplier"), [(1, 1), (2, 1), (2, 2)])
def test_a_depthwise_convolution_of_one_pixel(convolve, batch, multiplier):
    channels = (4 * multiplier, 1) if convolve is F.conv1d else (4, multiplier)
    x, weight = torch.randn(batch, 1, 4, dtype=torch.float64).mT, torch.randn(*channels, 3, dtype=torch.float64)
    check(lambda x, weight: convolve(x, weight, padding=int(convolve is F.conv1d) * 2, groups=4), x, weight)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_memory_format_that_shows_only_in_sizes_of_one_passes_through_pointwise_operators(dynamic):
    def fn(pooled, x):
        windows = x.unfold(1, 1, 2)
        chosen = torch.where(windows > 0, windows, 0)
        grown = [F.interpolate(y, (3, 2)) for y in (pooled.relu(), pooled * 2, pooled.sigmoid().neg())]
        return grown, F.pad(chosen, (1, 1, 1, 1), "replicate")

    check(fn, laid_out((0, 2, 3, 1), (2, 4, 1, 1)), laid_out((0, 2, 1), (2, 6, 3)).half(), dynamic=dynamic)


def test_tracing_allocates_nothing_for_a_tensor_of_very_many_dimensions():
    def fn(x):
        return x.new_empty([2] * 50).transpose(0, 1).neg()

    graph = make_fx(fn, decompositions.table(), tracing_mode="fake")(torch.ones(1)).graph
    assert graph.output_node().args[0].meta["val"].stride()[:2] == (2**48, 2**49)


@pytest.mark.parametrize("dynamic", [False, True])
def test_complex_numbers_from_an_expanded_part(dynamic):
    def fn(a, b):
        spread = a.expand_as(b)
        return torch.complex(spread, b), torch.polar(spread, b)

    check(fn, laid_out((1, 2, 0), (2, 4, 3))[:1], laid_out((1, 0, 2), (2, 4, 3)), dynamic=dynamic)
