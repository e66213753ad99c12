"""Jagged rows. A Python loop over the rows is the oracle, since CPU eager refuses many of these cases."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from millihenry.jagged import from_padded, to_padded
from tests.frontend.ops.test_associative_scan import observed, rand
from tests.support import DEVICE, TINY, check, compiled, to_device

aten = torch.ops.aten
INF = float("inf")


def offsets_of(*lengths, first=0, dtype=torch.int64):
    return torch.tensor(list(itertools.accumulate(lengths, initial=first)), dtype=dtype, device=DEVICE)


def pad_by_loop(values, offsets, max_length, padding=0.0):
    if isinstance(offsets, list):
        for level, length in zip(offsets[::-1], max_length[::-1], strict=True):
            values = pad_by_loop(values, level, length, padding)
        return values
    dense = values.new_full((len(offsets) - 1, max_length, *values.shape[1:]), padding) + values[:0].sum(
        dtype=values.dtype
    )
    for row, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        dense[row, : min(end - start, max_length)] = values[start:end][:max_length]
    return dense


def unpad_by_loop(dense, offsets, total=None):
    for level in offsets if isinstance(offsets, list) else [offsets]:
        rows = [row[:length] for row, length in zip(dense, level.diff().tolist(), strict=True)]
        dense = torch.cat([dense.flatten(0, 1)[:0], *rows])
    return dense


def aten_pad(values, offsets, max_length, padding=0.0):
    offsets, max_length = (offsets, max_length) if isinstance(offsets, list) else ([offsets], [max_length])
    return aten._jagged_to_padded_dense_forward(values, offsets, max_length, padding)


def aten_unpad(dense, offsets, total=None):
    return aten._padded_dense_to_jagged_forward(dense, offsets if isinstance(offsets, list) else [offsets], total)


OURS, ATEN = (to_padded, from_padded), (aten_pad, aten_unpad)
BOTH = pytest.mark.parametrize("api", [OURS, ATEN], ids=["ours", "aten"])


def agrees(model, *args, api=OURS, also=(), **options):
    """`model(pad, unpad, *args)` is as with the loops when compiled, and for our functions in eager too."""
    function = compiled(lambda *args: model(*api, *args), **options)
    for arguments in (args, *also):
        want = observed(lambda *args: model(pad_by_loop, unpad_by_loop, *args), arguments)
        torch.testing.assert_close(observed(function, arguments), want, equal_nan=True)
        if api is OURS:
            torch.testing.assert_close(observed(lambda *args: model(*api, *args), arguments), want, equal_nan=True)
    return function


SHAPES = pytest.mark.parametrize(
    ("inner", "dtype", "options"),
    [((), torch.int32, {}), ((3,), torch.int64, {"target": TINY}), ((2, 5), torch.int32, {})],
)


@BOTH
@SHAPES
def test_empty_truncated_and_unused_rows(inner, dtype, api, options):
    def model(pad, unpad, values, offsets):
        return pad(values * 2, offsets, 4, -1.5) + 1

    layouts = [offsets_of(0, 6, 0, 3, 4, dtype=dtype), offsets_of(1, 0, 5, 2, 0, first=2, dtype=dtype)]
    first, *more = [(rand(13, *inner, grad=api is OURS), offsets) for offsets in layouts]
    agrees(model, *first, also=more, api=api, **options)


@BOTH
@SHAPES
def test_unpadding_with_and_without_a_total(inner, dtype, api, options):
    def model(pad, unpad, dense, offsets):
        return unpad(dense + 1, offsets, 7) * 2, unpad(dense, offsets).sin().cumsum(0)

    layouts = [offsets_of(0, 0, 4, 3, 0, dtype=dtype), offsets_of(1, 0, 0, 2, 4, dtype=dtype)]
    first, *more = [(rand(5, 4, *inner, grad=api is OURS), offsets) for offsets in layouts]
    agrees(model, *first, also=more, api=api, **options)


@BOTH
@pytest.mark.parametrize("lengths", [(), (0, 0), (1,)])
def test_no_rows_and_no_elements(lengths, api):
    def model(pad, unpad, values, offsets):
        dense = pad(values, offsets, 3, 2.0)
        return dense, dense.sum(1), unpad(dense, offsets), unpad(dense, offsets, len(values)), pad(values, offsets, 0)

    agrees(model, rand(sum(lengths), 2, grad=api is OURS), offsets_of(*lengths), api=api)


@BOTH
def test_several_jagged_dimensions(api):
    def model(pad, unpad, values, outer, inner):
        dense = pad(values, [outer, inner], [3, 4], 0.5)
        return dense, dense.exp().sum((1, 2)), unpad(dense * 2, [outer, inner]), pad(values, [outer, inner], [2, 2])

    agrees(model, rand(10, 2, grad=api is OURS), offsets_of(2, 0, 3, 0), offsets_of(4, 0, 1, 3, 2), api=api)


@BOTH
def test_dynamic_shapes(api):
    def model(pad, unpad, values, offsets, longest):
        dense = pad(values, offsets, len(longest), -INF)
        return unpad(dense.softmax(1), offsets, len(values)), dense.exp().mean(1)

    calls = [((3, 1, 2), 5, 7), ((9, 1, 4, 4, 1), 2, 9)]
    first, *more = [(rand(sum(ns), d, grad=api is OURS), offsets_of(*ns), torch.empty(n)) for ns, d, n in calls]
    assert len(agrees(model, *first, also=more, api=api, dynamic=True).graphs) == 1 + (api is OURS)


@BOTH
def test_integers_bools_and_halves(api):
    def model(pad, unpad, values, offsets):
        tensors = values.long(), values > 5, values.bfloat16()
        padded = [pad(x, offsets, 4, 1) for x in tensors]
        return padded, [unpad(dense, offsets, 6) for dense in padded]

    agrees(model, rand(6, 2, grad=False) * 8, offsets_of(2, 0, 4), api=api)


@BOTH
def test_meta_tensors(api):
    pad, unpad = api
    outer, inner = (torch.empty(n, dtype=torch.int64, device="meta") for n in (4, 6))
    dense = pad(torch.empty(9, 2, device="meta"), [outer, inner], [3, 5])
    assert (dense.shape, unpad(dense, [outer, inner], 9).shape) == ((3, 3, 5, 2), (9, 2))


REDUCTIONS = {
    "sum": lambda unpad, x: x.exp().sum(1),
    "mean": lambda unpad, x: (x * 2 + 1).mean(1),
    "max": lambda unpad, x: (-x).amax(1),
    "max and position": lambda unpad, x: (-x).round().max(1),
    "product": lambda unpad, x: (x / 1000 + 1).prod(1),
    "two dimensions": lambda unpad, x: x.exp().sum((1, 2)),
    "variance": lambda unpad, x: x.tanh().var(1),
    "softmax": lambda unpad, x: unpad(x.softmax(1)),
    "centred": lambda unpad, x: unpad(x - x.mean(1, keepdim=True)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_padding_counts_but_is_neither_stored_nor_visited(name):
    def model(pad, unpad, values, offsets, length):
        return REDUCTIONS[name](lambda x: unpad(x, offsets, len(values)), pad(values, offsets, len(length), 0.25))

    values, offsets = rand(14, 3, grad=False), offsets_of(2, 0, 8, 4)
    tight, loose = (agrees(model, values, offsets, torch.empty(n, 0)) for n in (8, 8000))
    for function in tight, loose:
        assert (len(function.report().kernels), function.report().temp_bytes) == (1, 0)
    (nest,) = next(iter(loose.graphs.values())).optimised.nests
    assert all(axis.extent not in (8000, 3 * 8000) for axis in (*nest.axes, *(fold.axis for fold in nest.folds)))


@pytest.mark.parametrize("name", [name for name in REDUCTIONS if name != "product"])
def test_gradients_stay_jagged(name):
    def model(pad, unpad, values, offsets):
        return REDUCTIONS[name](lambda x: unpad(x, offsets, len(values)), pad(values, offsets, 1000, 0.25))

    function = agrees(model, rand(50, 3), offsets_of(2, 0, 44, 4), target=TINY)
    assert not touches_padding(function, 1000)


def touches_padding(function, max_length):
    nests = [nest for graph in function.graphs.values() for nest in graph.optimised.nests]
    extents = [axis.extent for nest in nests for axis in (*nest.axes, *(fold.axis for fold in nest.folds))]
    return max_length in extents or any(max_length in buffer.shape for nest in nests for buffer in nest.writes)


def test_reductions_over_other_dimensions_stay_jagged():
    def model(pad, unpad, items, offsets, query):
        dense = pad(items, offsets, 1000, 0.5)
        weights = (dense * query).sum(2).softmax(1)
        return (weights[..., None] * dense).sum(1), unpad(F.layer_norm(dense, (3,)), offsets, len(items))

    assert not touches_padding(agrees(model, rand(14, 3), offsets_of(2, 0, 8, 4), rand(3)), 1000)


def test_reductions_across_rows_stay_jagged():
    def model(pad, unpad, values, offsets, weight):
        dense = pad(values, offsets, 1000, 0.5)
        return (dense * weight).tanh().sum(1), dense.square().sum(), dense.var((0, 1))

    function = agrees(model, rand(14, 3), offsets_of(2, 0, 8, 4), rand(3))
    assert not any(touches_padding(function, size) for size in (1000, 3000, 4000, 12000))


def test_masks_by_length_and_second_rows_end_the_loop_too():
    def model(pad, unpad, values, offsets, others, limits):
        dense, steps, limits = pad(values, offsets, 1000, 0.5), torch.arange(1000, device=DEVICE), limits[:, None]
        weights = dense.masked_fill(steps >= offsets.diff()[:, None], -INF).softmax(1)
        masks = steps < limits, steps <= limits, limits < steps, limits <= steps
        sums = [(dense * mask).sum(1) for mask in masks]
        return (weights * dense).sum(1), (dense * pad(values, others, 1000, 2.0)).sum(1), sums

    limits = torch.tensor([4, -3, 2**63 - 1, 999], device=DEVICE)
    function = agrees(model, rand(14, grad=False), offsets_of(2, 1, 7, 4), offsets_of(5, 0, 0, 9), limits)
    assert not touches_padding(function, 1000)


def test_unpadding_without_a_total_takes_no_second_kernel():
    def model(pad, unpad, values, offsets):
        return unpad(pad(values, offsets[1:], 9).softmax(1), offsets[1:])

    report = agrees(model, rand(7, 2, grad=False), offsets_of(0, 3, 0, 4, dtype=torch.int32)).report()
    assert (len(report.kernels), report.temp_bytes) == (1, 0)


def test_infinite_padding_adds_nothing_to_a_full_row():
    def model(pad, unpad, values, offsets):
        dense = pad(values, offsets, 3, -INF)
        return dense.sum(1), dense.amax(1), dense.logsumexp(1), unpad(dense.softmax(1), offsets, 5)

    agrees(model, rand(5, 2, grad=False), offsets_of(3, 0, 2))


def test_padding_that_varies_or_is_returned_is_visited_and_still_fused():
    def biased(pad, unpad, values, offsets, bias):
        return (pad(values, offsets, 999) + bias).exp().sum(1)

    def returned(pad, unpad, values, offsets, bias):
        return (pad(values.erf().sin(), offsets, 999) + bias).tanh()

    for model in biased, returned:
        report = agrees(model, rand(9, 4, grad=False), offsets_of(2, 0, 7), rand(999, 1, grad=False)).report()
        assert (len(report.kernels), report.temp_bytes) == (1, 0)


@BOTH
def test_bad_offsets(api):
    pad, unpad = api
    values, dense = rand(6, 2, grad=False), rand(3, 3, 2, grad=False)
    anywhere = [[0, -1, 4, 6], [-2, 1, 4, 6], [0, 3, 2, 6], [0, 3, 6, 7], [0, 2**40, 4, 6]]
    unpadding = [[0, 2, 4, 5], [0, 4, 5, 6], [1, 2, 4, 6]]
    cases = [
        (lambda offsets: pad(values, offsets, 3), anywhere),
        (lambda offsets: pad(values, offsets, 3).sum(1), anywhere),
        (lambda offsets: unpad(dense, offsets, 6), anywhere + unpadding),
        (lambda offsets: unpad(dense, offsets), [[0, 2, 1, 3], [0, 1, 2, -5], [0, 1, 2, 2**40]]),
    ]
    for fn, bad in cases:
        functions = [compiled(fn, bounds="raise")] + [fn] * (api is OURS)
        for function, offsets in itertools.product(functions, bad):
            with pytest.raises(IndexError, match="offset|row"):
                function(torch.tensor(offsets, device=DEVICE))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, offsets: to_padded(x, offsets.float(), 2), "1-D int32 or int64"),
        (lambda x, offsets: to_padded(x, [0, 2], 2), "must be a tensor"),
        (lambda x, offsets: to_padded(x, offsets, -1), "cannot be negative"),
        (lambda x, offsets: to_padded(x, offsets, [2, 2]), "one max_length for each"),
        (lambda x, offsets: to_padded(x, offsets[:0], 2), "one more element"),
        (lambda x, offsets: from_padded(x, offsets), "4 rows need 5 offsets"),
        (lambda x, offsets: from_padded(x[0], offsets), "at least 2 dimensions"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(rand(4, 2), offsets_of(1, 3))


def test_second_derivatives_in_eager():
    offsets = offsets_of(3, 0, 2)
    assert torch.autograd.gradgradcheck(lambda x: from_padded(to_padded(x, offsets, 3).sin(), offsets), [rand(5, 2)])


@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_tensors(dynamic):
    def fn(rows):
        normed = F.layer_norm(rows, (4,))
        pooled = rows.tanh().sum(1), (rows * rows + 1).mean(1)
        return *pooled, rows.softmax(1).values(), normed.values(), normed.to_padded_tensor(-1.0)

    values, offsets = rand(9, 4, grad=False), offsets_of(2, 6, 1)
    rows = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=1, max_seqlen=6)
    torch.testing.assert_close(compiled(fn, dynamic)(rows), fn(rows))


def test_a_nested_tensor_made_in_the_graph_is_pooled_in_one_kernel():
    def fn(values, offsets):
        rows = torch.nested.nested_tensor_from_jagged(values, offsets, min_seqlen=0, max_seqlen=8)
        return rows.tanh().sum(1) / offsets.diff().clamp(min=1)[:, None]

    report = check(fn, torch.randn(9, 4), offsets_of(2, 0, 7))
    assert (len(report.kernels), report.temp_bytes) == (1, 0)


@pytest.mark.parametrize(("mode", "options"), [("sum", {"target": TINY}), ("mean", {}), ("max", {})])
def test_embedding_bag(mode, options):
    def fn(table, indices, offsets, factors):
        return (
            F.embedding_bag(
                indices, table, offsets[:-1], mode=mode, per_sample_weights=factors if mode == "sum" else None
            ),
            F.embedding_bag(indices.int(), table, offsets.int(), mode=mode, include_last_offset=True, padding_idx=1),
            F.embedding_bag(indices.view(4, -1), table, mode=mode),
        )

    indices = torch.randint(6, (48,))
    indices[:2] = 1
    check(fn, rand(6, 5), indices, offsets_of(2, 0, 41, 5, 0), rand(48), **options)


def test_embedding_bag_is_one_kernel():
    def fn(table, indices, offsets):
        return F.embedding_bag(indices, table, offsets).relu()

    report = check(fn, torch.randn(6, 5), torch.randint(6, (9,)), offsets_of(2, 0, 4))
    assert (len(report.kernels), report.temp_bytes) == (1, 0)


@pytest.mark.parametrize("reduction", ["sum", "mean", "max", "min", "prod"])
def test_segment_reduce(reduction):
    def fn(x, offsets, lengths):
        return (
            torch.segment_reduce(x, reduction, offsets=offsets),
            torch.segment_reduce(x, reduction, lengths=offsets.diff().int(), initial=2),
            torch.segment_reduce(x.t(), reduction, lengths=lengths, axis=1),
        )

    x = torch.randint(-2, 3, (9, 2)).double()
    check(fn, x, offsets_of(2, 0, 6, 1), torch.tensor([[4, 5, 0], [1, 1, 7]]), grad=True)


@pytest.mark.parametrize(
    ("fn", "numbers"),
    [
        (lambda x, i: F.embedding_bag(i, x, i[:1] * 0), [0, 4]),
        (lambda x, i: F.embedding_bag(i, x, i[:1] * 0), [0, -1]),
        (lambda x, i: F.embedding_bag(i * 0, x, i), [0, 3]),
        (lambda x, i: F.embedding_bag(i * 0, x, i), [1, 2]),
        (lambda x, i: torch.segment_reduce(x, "sum", lengths=i), [5, -1]),
        (lambda x, i: torch.segment_reduce(x, "sum", lengths=i), [1, 2]),
        (lambda x, i: torch.segment_reduce(x, "sum", offsets=i), [0, 5]),
    ],
)
def test_bad_bags_and_segments(fn, numbers):
    with pytest.raises(IndexError):
        compiled(fn, bounds="raise")(*to_device((torch.randn(4, 2), torch.tensor(numbers))))
