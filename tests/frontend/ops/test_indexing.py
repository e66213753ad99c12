"""Reading and writing through indices: values, gradients, which indices are accepted, and what is left to run."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, TINY, check, compiled, ramp, to_device

aten = torch.ops.aten
NAN, INF = float("nan"), float("inf")
T = torch.tensor
TARGETS = pytest.mark.parametrize("options", [{}, {"target": TINY}], ids=["default", "tiny"])
MODES = pytest.mark.parametrize(
    ("dynamic", "options"), [(False, {"target": TINY}), (True, {})], ids=["tiny", "dynamic"]
)


def arange(n, like):
    return torch.arange(n, device=like.device)


# What index propagation promises


@pytest.mark.parametrize("dynamic", [False, True])
def test_lookup_in_arange_is_one_checked_load(dynamic):
    report = check(lambda x, y, i: x[arange(len(y), x)[i]], ramp(9), ramp(5), T([0, -5, 4, -1]), dynamic=dynamic)
    assert (len(report.kernels), report.temp_bytes, report.checks) == (1, 0, 1)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("size", "count", "bad"), [(9, 5, 5), (9, 5, -6), (4, 7, 4), (4, 7, -1)])
def test_lookup_in_arange_checks_the_tighter_bound(size, count, bad, dynamic):
    fn = compiled(lambda x, y, i: x[arange(len(y), x)[i]], dynamic, bounds="raise")
    with pytest.raises(IndexError):
        fn(*to_device((ramp(size), ramp(count), T([0, bad, 1]))))


@pytest.mark.parametrize("dynamic, dtype", [(False, torch.int64), (True, torch.int64), (True, torch.int32)])
def test_arithmetic_on_a_looked_up_index_needs_no_second_check(dynamic, dtype):
    def fn(x, y, i):
        return x[torch.arange(len(y), dtype=dtype, device=x.device)[i] + 1]

    report = check(fn, ramp(9), ramp(5), T([0, -5, 4, -1]), dynamic=dynamic)
    assert (len(report.kernels), report.checks) == (1, 1)


@pytest.mark.parametrize("dynamic, dtype", [(False, torch.int64), (True, torch.int64), (True, torch.int32)])
def test_indices_in_range_by_construction_are_not_checked(dynamic, dtype):
    def fn(x, y, i):
        return x[i % len(x)], x[i.clamp(0, len(x) - 1)], x[y.argmax(-1)]

    x, i = ramp(7), T([-20, 3, 99, 7], dtype=dtype)
    may_be_zero = dtype == torch.int32 and DEVICE.type == "cpu"  # the divisor wraps at 2**32, and a CPU reports that
    assert check(lambda x, y, i: fn(x, y * x, i), x, torch.randn(3, 7), i, dynamic=dynamic).checks == may_be_zero


def test_lookup_in_an_arange_of_data_dependent_length():
    def fn(x, count, i):
        count = count.sum().item()
        torch._check(count >= 0)
        return x[arange(count, x)[i]]

    assert check(fn, ramp(9), T([5]), T([0, -5, 4])).checks == 1
    with pytest.raises(IndexError, match="size 0"):
        compiled(fn, bounds="raise")(*to_device((ramp(9), T([0]), T([0]))))


@pytest.mark.parametrize("shape", [(6,), (6, 3)])
def test_a_chain_of_lookups_is_one_kernel(shape):
    tables = [torch.randint(-6, 6, (6,)) for _ in range(4)]
    report = check(lambda a, b, c, d, i: a[b[c[d[i]]]], ramp(*shape), *tables)
    assert (len(report.kernels), report.temp_bytes) == (1, 0)


@MODES
def test_repeat_interleave(dynamic, options):
    def fn(x, repeats, total):
        rows = arange(len(x), x)
        sized = x.index_select(0, rows.repeat_interleave(repeats, output_size=total))
        return sized, x.index_select(0, rows.repeat_interleave(repeats)), repeats.int().repeat_interleave(repeats.int())

    more = [(ramp(7, 3), T([0, 0, 50, 0, 1, 2, 0]), 53)] if dynamic else [(ramp(5, 3), T([0, 0, 0, 0, 8]), 8)]
    check(fn, ramp(5, 3), T([2, 0, 1, 5, 0]), 8, also=more, dynamic=dynamic, grad=True, **options)


def test_repeat_interleave_may_give_nothing():
    check(lambda x, r: x.repeat_interleave(r, 0) * 2, ramp(3, 2), T([1, 2, 0]), also=[(ramp(3, 2), T([0, 0, 0]))])


# Values and gradients


def test_gathers():
    def fn(x, i, j, scalar):
        return (
            x.gather(1, j),
            x.index_select(2, i.int()),
            x.index_select(0, scalar),
            x.take(j - 3),
            x.transpose(0, 2).take(j),
            x[0, 0, 0].gather(0, scalar * 0),
            x[0, 0, 0].index_select(0, scalar * 0),
            x.gather(0, j[:0]),
            torch.take_along_dim(x, j[:1, :, :1], 1),
        )

    check(fn, ramp(3, 4, 5), T([4, 0, 4]), torch.randint(4, (2, 6, 5)), T(2), grad=True)


def test_advanced_indexing():
    def fn(x, i, j):
        return x[i], x[:, i], x[i, j], x[:, i, j], x[i, :, j], x[..., j], x[:, j, :, i.int()], x[i[:1], 1:, j], x[i[:0]]

    check(fn, ramp(3, 4, 5, 3), T([-3, 2, 0, -1]), T([[0], [-3]]), grad=True, dynamic=True)


def test_masks_and_nonzero_serve_every_count():
    def fn(x, limit):
        mask = x > limit
        found = mask.nonzero()
        picked = x[found[:, 0], found[:, 1], found[:, 2]]
        return found, picked.cumsum(0), x[mask] * 2, x[:, mask[1]].sum(1), x[mask[..., 0]], x.masked_select(mask[1])

    x = ramp(2, 5, 4)
    check(fn, x, T(23.0), also=[(x, T(limit)) for limit in (99.0, 39.0, 0.0)], grad=True)


def test_a_mask_is_counted_once_however_often_it_is_used():
    report = check(lambda x, y, mask: x.index_put((mask,), x[mask] * y[mask]), ramp(4, 2), ramp(4, 2), ramp(4, 2) > 3)
    assert report.ir.count("_local_scalar_dense.default") == 1


def test_nonzero_of_any_rank_and_of_a_static_size():
    def fn(x):
        static = [torch.nonzero_static(x, size=size, fill_value=-7) for size in (0, 2, 9)]
        return x.nonzero(), x[0, 1].nonzero(), x[:0].nonzero(), *x.t().nonzero(as_tuple=True), *static

    check(fn, T([[0.0, NAN, 2.0], [0.0, -0.0, 1.0]]), strides=False)


def test_item_and_checked_sizes_flow_through_kernels():
    def fn(x, lengths):
        count = lengths.sum().item()
        torch._check(count >= 0)
        torch._check(count <= len(x))
        return x[:count].sin() + arange(count, x), x[:count].sum(), x * count

    check(fn, ramp(9), T([2, 3]), also=[(ramp(9), T([0, 0])), (ramp(9), T([1, 0]))])


def test_stores_through_masks():
    def fn(x, mask, values, columns):
        return (
            x.index_put((mask,), values[0]),
            x.index_put((mask,), values[0], accumulate=True),
            x.index_put((mask,), values),
            x.index_put((mask[:, 0],), values, accumulate=True),
            x.index_put((mask[:, 0], columns), values[:2].detach()),  # PyTorch cannot trace that gradient
            x.masked_scatter(mask, x.t() * 3),
            x.masked_scatter(mask[0], x.t() * 3),
        )

    mask = T([[True, False, False, True], [False] * 4, [True, True, False, False]])
    check(fn, ramp(3, 4), mask, -ramp(4), T([3, -2]), grad=True)


@TARGETS
def test_index_put(options):
    def fn(x, unique, repeated, values):
        return (
            x.index_put((unique,), values[:3]),
            x.index_put((repeated,), values, accumulate=True),
            x.index_put((repeated,), values[0], accumulate=True),
            aten.index_put(x, [None, unique[1:]], values[:5, :2]),
            x.index_put((unique[:, None], unique[1:]), values[0, 0]),
            x.t().put(repeated, values[:, 0], accumulate=True),
        )

    check(fn, ramp(5, 3), T([4, -3, 1]), T([1, 4, -4, 1, -1, 0, 1]), ramp(7, 3), grad=True, **options)


@MODES
def test_scatters_and_their_gradients(dynamic, options):
    def fn(x, unique, repeated, source):
        return (
            x.scatter(1, unique, source[:3, :2]),
            x.scatter(1, unique, 2.5),
            x.scatter_add(0, repeated, source),
            x.index_add(0, repeated[:, 0], source, alpha=0.5),
            x.index_copy(1, unique[0], source[:3, :2]),
            x.index_fill(1, unique[0] - 4, -1.0),
            x.index_fill(0, repeated[0, 0], source[0, 0]),
        )

    unique, repeated = T([[3, 0], [1, 2], [0, 1]]), torch.randint(3, (9, 4))
    check(fn, ramp(3, 4), unique, repeated, ramp(9, 4), grad=True, dynamic=dynamic, **options)


REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8])
def test_reducing_scatters(dtype):
    def fn(x, index, source):
        results = [
            x.scatter_reduce(0, index, source, how, include_self=own) for how in REDUCTIONS for own in (True, False)
        ]
        return results + [x.index_reduce(0, index[:, 0], source, how, include_self=False) for how in REDUCTIONS[1:]]

    x, source = torch.randint(-3, 4, (4, 3)).to(dtype), torch.randint(-2, 3, (6, 3)).to(dtype)
    check(fn, x, torch.randint(3, (6, 3)), source)


def test_a_scattered_mean_of_narrow_integers_wraps_as_in_eager():
    def fn(index, *sources):
        return [source[:2].scatter_reduce(0, index, source, "mean") for source in sources]

    check(fn, (torch.arange(140) < 5).long(), (ramp(140) + 90).to(torch.uint8), (ramp(140) - 20).to(torch.int8))


def test_gradients_of_reducing_scatters():
    def fn(x, index, source):
        return [
            x.scatter_reduce(0, index, source, how, include_self=how != "amin")
            for how in ("sum", "mean", "amax", "amin")
        ]

    check(fn, torch.randn(4, 3), torch.randint(3, (6, 3)), torch.randn(6, 3), grad=True)


def test_scattered_extremes_propagate_nan_and_order_signs():
    def fn(x, index, source):
        return x.scatter_reduce(0, index, source, "amax"), x.scatter_reduce(0, index, source, "amin")

    check(fn, T([NAN, -1.0, -5.0, -INF, 0.5]), T([0, 1, 1, 2, 2, 3]), T([1.0, -NAN, 3.0, -2.0, -7.0, INF]))


def test_scatters_of_bools_and_scalars():
    def fn(flags, index, x):
        zero = index[0] * 0
        added = flags.index_put((index,), flags[index.flip(0)], accumulate=True)
        return added, flags.scatter(0, index, True), x.scatter_add(0, zero, x), x.index_add(0, zero, x)

    check(fn, T([False, True, False]), T([1, 2, 2, 0]), T(3.0))


@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {"target": TINY}), (torch.bfloat16, {})])
def test_embedding(dtype, options):
    def fn(tokens, table):
        padded = F.embedding(tokens.int(), table, padding_idx=2)
        return F.embedding(tokens, table), padded, F.embedding(tokens[0], table, scale_grad_by_freq=True)

    check(fn, torch.randint(4, (3, 11)), ramp(6, 5).to(dtype), grad=True, **options)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_embedding_of_few_tokens_in_a_large_table(dtype, dynamic):
    def fn(tokens, table, tied):
        padded = F.embedding(tokens.int().T, table, padding_idx=2, scale_grad_by_freq=True)
        return padded, F.embedding(tokens[0, 0], table), F.embedding(tokens, tied) @ tied.T

    def arguments(tokens):
        return T(tokens), (ramp(40, 5) / 64).to(dtype), torch.randn(40, 5).to(dtype)

    longer = [arguments([[39] * 15, [0] * 15, [*range(15)]])] * dynamic  # here tokens outnumber the rows
    check(fn, *arguments([[39, 2, 0, 7], [7, 7, 2, 39]]), grad=True, dynamic=dynamic, also=longer)


def test_an_embedding_keeps_no_wide_copy_of_a_large_gradient():
    grad, tokens = torch.ones(300, 8, dtype=torch.bfloat16), torch.zeros(300, dtype=torch.int64)
    function = compiled(lambda *args: aten.embedding_dense_backward(*args, 5000, -1, False))
    result = function(*to_device((grad, tokens)))
    assert result[0].tolist() == [300] * 8 and not result[1:].any()  # a sum in bfloat16 stops at 256
    assert function.report().temp_bytes < result.nbytes


def test_unchecked_operators_of_the_stock_decompositions():
    def fn(x, index, mask, values):
        return (
            aten._unsafe_index(x, [None, index % 3]),
            aten._unsafe_index_put(x, [index % 4], values, True),
            aten._unsafe_masked_index(x, mask, [index], -1.0),
            aten._unsafe_masked_index_put_accumulate(x, mask, [index], values),
        )

    assert check(fn, ramp(4, 3), T([3, 77, 0]), T([[True], [False], [True]]), ramp(3, 3)).checks == 0


@pytest.mark.parametrize("length", [0, 1, 8, 13])
def test_searchsorted_and_bucketize(length):
    def fn(rows, needles, shuffled, sorter):
        return (
            torch.searchsorted(rows, needles),
            torch.searchsorted(rows, needles, side="right", out_int32=True),
            torch.searchsorted(shuffled, needles, sorter=sorter),
            torch.searchsorted(rows[0].long(), 2.5),
            torch.bucketize(needles.double(), rows[1], right=True),
        )

    shuffled = torch.randint(6, (2, length)).float()
    shuffled[1, :1] = NAN
    needles = T([[-1, 0, 2, 2.5, 5, 9], [NAN, INF, -INF, 3, 3, 1]])
    check(fn, shuffled.sort().values, needles, shuffled, shuffled.argsort())


def test_search_serves_every_dynamic_length():
    needles = torch.rand(5) * 300
    more = [(ramp(length), needles) for length in (2, 64, 257)]
    check(torch.searchsorted, ramp(3), needles, also=more, dynamic=True)


# Bad indices

ACCEPTS = {
    "index": (lambda x, i: x[i], True),
    "take": (lambda x, i: x[:, 0].take(i), True),
    "index_put": (lambda x, i: x.index_put((i,), x[:2], accumulate=True), True),
    "index_fill": (lambda x, i: x.index_fill(0, i, 7.0), True),
    "embedding": (lambda x, i: F.embedding(i, x), False),
    "gather": (lambda x, i: x.gather(0, i[None]), False),
    "index_select": (lambda x, i: x.index_select(0, i), False),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), False),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2]), False),
    "index_reduce": (lambda x, i: x.index_reduce(0, i, x[:2], "amax"), False),
    "scatter": (lambda x, i: x.scatter(0, i[None], 1.0), False),
}


@pytest.mark.parametrize("name", ACCEPTS)
def test_accepts_just_the_indices_that_eager_does_on_cpu(name):
    fn, wraps = ACCEPTS[name]
    function, x = compiled(fn, bounds="raise"), ramp(4, 3)
    for index in (3, 4, -1, -4, -5, 2**32, 0):
        args = x, T([1, index])
        if -4 * wraps <= index < 4:
            assert torch.equal(function(*to_device(args)).cpu(), fn(*args))
            continue
        with pytest.raises((IndexError, RuntimeError)):
            fn(*args)
        with pytest.raises(
            IndexError, match=rf"index {index} is out of bounds .* size 4\n.*{name}.*test_indexing.py:\d+"
        ):
            function(*to_device(args))


@pytest.mark.parametrize(
    ("fn", "numbers", "message"),
    [
        (lambda x, i: x[i][:1], [0, 9], "index 9"),
        (lambda x, i: x[:0].index_select(0, i), [0, 0], "size 0"),
        (lambda x, i: x[x > 99][i], [0, 0], "size 0"),
        (lambda x, i: x[:2].repeat_interleave(i), [3, -1], "negative"),
        (lambda x, i: x[:2].repeat_interleave(i, output_size=4), [3, 2], "output_size"),
        (lambda x, i: x.masked_scatter(x > i[0], x[:2]), [0, 0], "4 true elements"),
        (lambda x, i: x.index_put((x > i[0],), x[:2]), [1, 0], "shape mismatch"),
        (lambda x, i: torch.searchsorted(x[:2], x, sorter=i), [0, 2], "sorter"),
        (lambda x, i: (torch._assert_async(i[0] > 0, "not positive"), x + 1), [0, 0], "not positive"),
    ],
)
def test_bad_data_is_reported(fn, numbers, message):
    with pytest.raises(IndexError, match=message):
        compiled(fn, bounds="raise")(*to_device((ramp(4), T(numbers))))


def test_stores_of_empty_slices_take_any_index_as_eager_does():
    def fn(x, i):
        return x.index_add(0, i, x[:1]), x.index_copy(0, i, x[:1]), x.index_fill(0, i, 1.0), x.index_put((i,), x[0])

    results = compiled(fn, bounds="raise")(*to_device((ramp(3, 0), T([5]))))
    assert [y.shape for y in results] == [y.shape for y in fn(ramp(3, 0), T([5]))]


def test_a_bad_store_touches_nothing_outside_its_tensor():
    def fn(x, index, values):
        x.index_add_(0, index, values)

    storage = torch.zeros(12, device=DEVICE)
    with pytest.raises(IndexError):
        compiled(fn, bounds="raise")(storage[4:8], *to_device((T([-1, 4, 7, -4]), ramp(4))))
    assert not storage[:4].any() and not storage[8:].any()
