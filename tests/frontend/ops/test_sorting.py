import math
from dataclasses import replace

import pytest
import torch
from torch.export import Dim

from millihenry import Target, export
from millihenry.schedule.tiling import must_hold
from tests.support import DEVICE, TINY, check, compiled
from tests.ties import StableTies

SMALL = Target(processors=4, block=32, row=256)
DTYPES = [torch.float32, torch.float16, torch.float64, torch.uint8, torch.int32]


def awkward(*shape, dtype=torch.float32):
    """Many ties, and the ends of the dtype's range."""
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        choices = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, info.max, info.min, info.tiny / 2, 1, -1.5, 2]
    else:
        choices = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1, 2, 100]
    return torch.tensor(choices, dtype=dtype)[torch.randint(len(choices), shape)].to(DEVICE)


def check_ties(fn, *calls, signs=True, **options):
    """Exactly as a stable sort has it, down to the sign of a zero."""
    function = compiled(fn, **options)
    for x in calls:
        with StableTies():
            want = fn(x)
        got = function(x)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        for a, b in zip(*map(torch.utils._pytree.tree_leaves, (got, want)), strict=True):
            assert not signs or torch.equal(a.signbit() & (a == 0), b.signbit() & (b == 0))
    assert len(function.graphs) == 1
    return function.report()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16])
def test_ties_keep_their_order(dtype):
    def fn(x):
        return x.sort(stable=True), x.sort(stable=True, dim=0, descending=True), x[0, 0].sort(), x[:0].sort(0)

    check(fn, torch.randint(-2, 3, (5, 19)).to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_lowest_index_wins_a_tie_and_nan_is_the_largest(dtype):
    def fn(x):
        return x.topk(3), x.topk(11, largest=False), x.topk(2, 0), x.kthvalue(9), x.median(1), x.sort(stable=True)[0]

    assert not check_ties(fn, awkward(4, 21, dtype=dtype)).externs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_values_alone(dtype):
    def fn(x):
        return x.topk(5)[0], x.topk(12, largest=False)[0], x.sort(0)[0], x.kthvalue(2)[0], x[0, :3].median()

    check_ties(fn, awkward(6, 13, dtype=dtype), signs=False)


def test_the_median_of_a_repeated_element_is_that_element():
    """Eager on CPU takes the stride of 0 for 1, and gives zeros."""
    x = torch.tensor([[5.0, 0], [7, 0]], device=DEVICE)[:, :1].expand(2, 2)
    assert compiled(lambda x: x.median(1).values)(x).tolist() == [5, 7]


def test_the_first_few_joined_to_a_tensor_of_any_length():
    check(lambda x, y: torch.cat([x[x.topk(3)[1]], y, y]) * 2, torch.randn(65), torch.randn(5), dynamic=True)


def test_a_sort_of_at_most_one_element():
    def fn(x, counts):
        last = x.chunk(3, 2)[-1].flip(2).sort(dim=2, stable=True)[0]
        return last, x.gather(2, x.kthvalue(2, 2, True)[1]).repeat_interleave(counts, 0).cumsum(0)

    check(fn, torch.randint(9, (1, 16, 3), dtype=torch.uint8), torch.tensor([2]), dynamic=True)


@pytest.mark.parametrize("block", [1, 2, 8])
@pytest.mark.parametrize("bound", [6, 12])
def test_a_block_that_assumes_fewer_elements_than_there_could_be(bound, block):
    def shorter(outline, usual):
        blocks = (
            block if must_hold(outline, dim) else old for dim, old in zip(outline.dims, usual.blocks, strict=True)
        )
        return replace(usual, blocks=tuple(blocks))

    x = torch.randperm(bound).float()
    check(lambda x: x[x < block].sort(), x, tiling=shorter)


def test_none_one_and_all_of_a_row():
    check_ties(lambda x: (x.topk(0), x.topk(1), x.topk(7), x[:, :1].topk(1), x[:0].topk(2)), awkward(3, 7))


def test_gradients():
    def fn(x):
        return x.sort(0), x.t().argsort(), x.topk(2), x.kthvalue(2, 0, keepdim=True), x.median(1), x.median()

    check(fn, torch.randn(6, 3), grad=True)


@pytest.mark.parametrize(("dtype", "largest"), [(torch.float32, False), (torch.bfloat16, True), (torch.int64, True)])
def test_long_rows_go_by_the_extremes_of_their_blocks(dtype, largest):
    x = awkward(4, 1301, dtype=dtype)
    x[1], x[2] = torch.arange(1301) % 211, x[2, 0]
    x[3, :-2] = 1  # the last block is short, and wins
    report = check_ties(lambda x: x.topk(5, largest=largest), x, target=SMALL)
    assert len(report.kernels) > 2 and not report.externs


def test_a_loop_keeps_the_best_so_far():
    check_ties(lambda x: (x.topk(13), x.kthvalue(3, 0)), awkward(40, 70), target=TINY)


@pytest.mark.parametrize("first", [20, 300])
def test_rows_of_any_length_share_one_graph(first):
    calls = [awkward(2, n) for n in (first, 5, 37, 450)]
    assert not check_ties(lambda x: x.topk(4), *calls, dynamic=True, target=SMALL).externs


def test_a_router_is_one_kernel():
    def route(scores):
        weights, experts = scores.softmax(-1).topk(4)
        return weights / weights.sum(-1, keepdim=True), experts

    report = check(route, torch.randn(9, 32))
    assert (len(report.kernels), report.temp_bytes) == (1, 0)


def test_what_follows_a_sort_fuses():
    def nucleus(x):
        return (x * 2).topk(12)[0].softmax(-1).cumsum(-1)

    def threshold(x):
        return x.masked_fill(x < x.topk(5)[0][:, -1:], -math.inf)

    for fn in (nucleus, threshold, lambda x: x - x.median(-1, keepdim=True)[0], lambda x: x.sort()[0] * x):
        assert len(check(fn, torch.randn(3, 40)).kernels) == 1


def test_other_ways_to_read_a_sort():
    def fn(x):
        values = x.sort()[0]
        return values.flip(1) * 2, values[:, 1::3] + 1, values.diagonal() + 1, values @ values.T, values[:, 1:].sum(1)

    check(fn, torch.randn(6, 6))


def test_the_scores_of_a_search_are_never_stored():
    queries, items = (torch.randint(-4, 5, shape).bfloat16() for shape in ((96, 16), (4200, 16)))
    target = Target(processors=4, bandwidth=1e9)
    report = check(lambda q, x: (q @ x.T).topk(3)[0], queries, items, contractions="generated", target=target)
    assert not any("sort(" in nest and "reduce(add" in nest for nest in "".join(report.ir).split("with nest():"))
    assert not report.externs and report.temp_bytes < 96 * 4200


@pytest.mark.parametrize("others", ["held", "loop"])
def test_a_program_may_loop_over_the_rows_of_a_product(others):
    def looping(outline, usual):
        modes = ["loop" if dim.spread else others for dim in outline.dims]
        return replace(usual, blocks=tuple(32 if mode == "held" else 16 for mode in modes), modes=tuple(modes))

    def fn(q, x):
        scores = q @ x.T
        return scores.amax(1), scores - scores.amax(1, keepdim=True)

    queries, items = (torch.randint(-4, 5, shape).bfloat16() for shape in ((40, 24), (30, 24)))
    assert len(check(fn, queries, items, contractions="generated", tiling=looping).kernels) == 1


def test_long_sorts_are_left_to_the_library():
    def fn(x):
        return x.sort(), x.topk(300)[0], x.median(), x.kthvalue(2500)[0]

    assert len(check_ties(fn, torch.randint(9, (3000,), device=DEVICE).float()).externs) == 4


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("select", [torch.topk, torch.kthvalue])
def test_a_bad_k(select, dynamic):
    function = compiled(select, dynamic, fullgraph=False)
    function(torch.randn(2, 9, device=DEVICE), 6)
    for k in (6, -1):
        with pytest.raises(RuntimeError, match="k (out of|not in) range" if k > 0 else None):
            function(torch.randn(2, 5, device=DEVICE), k)


@pytest.mark.parametrize("select", [torch.topk, torch.kthvalue])
def test_a_k_or_a_row_that_the_data_makes_bad(select):
    def fn(x, k, limit):
        k = k.sum().item()
        torch._check(k <= 16)
        return select(x[x < limit], k)[0], select(x, k)[0]

    x, function = torch.arange(40.0, device=DEVICE), compiled(fn, fallback="allow")
    good, *bad = ([torch.tensor([n], device=DEVICE) for n in pair] for pair in ((3, 5), (6, 5), (-1, 5), (3, 0)))
    torch.testing.assert_close(function(x, *good), fn(x, *good))
    for args in bad:
        with pytest.raises(RuntimeError, match="Runtime assertion failed"):
            function(x, *args)


def test_an_export_refuses_a_row_that_is_shorter_than_k():
    model = export(lambda x: x.topk(3)[0], (torch.randn(8, device=DEVICE),), dynamic_shapes=[{0: Dim.AUTO}])
    assert model(torch.arange(3.0, device=DEVICE)).tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match="out of its exported range of 3"):
        model(torch.randn(2, device=DEVICE))
