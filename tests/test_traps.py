"""Small programs that tensor compilers tend to get wrong."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.associative_scan import associative_scan

from tests.support import DEVICE, check, compiled, ramp, to_device

aten = torch.ops.aten
INF, NAN = float("inf"), float("nan")
TRAPS = []


def trap(build, calls=((),), bad_calls=(), exact=False, **settings):
    """`build(*call)` makes the decorated function's arguments. A bad call must raise an IndexError."""

    def register(function):
        TRAPS.append(pytest.param(function, build, calls, bad_calls, exact, settings, id=function.__name__))
        return function

    return register


# Indirect indexing


@trap(lambda: (ramp(6, 3), torch.tensor([-6, 5, -1, 2]), torch.tensor([[-1, 0, -4], [2, -2, 1]])))
def negative_indices_wrap_at_every_level(table, inner, outer):
    """Each level of a nested lookup wraps a negative index by the size of its own dimension."""
    rows = inner[outer]
    return table[rows], table[rows, outer % 3 - 3], table[:, [-1]]


@trap(lambda i: (ramp(9), torch.tensor([0, i, 2])), calls=[(4,), (-5,)], bad_calls=[(5,), (-6,)])
def lookup_in_arange_keeps_its_own_bounds(x, index):
    """Folding arange(n)[i] to i must keep the check against n, and must not wrap i twice."""
    return x[torch.arange(5, device=x.device)[index]]


@trap(lambda i: (ramp(2, 4), torch.tensor([[0, 3], [i, 1]])), calls=[(2,)], bad_calls=[(4,), (-1,)])
def gather_rejects_negative_indices(x, index):
    """Unlike x[index], gather accepts only indices from 0 to size - 1."""
    return x.gather(1, index) + 1


@trap(lambda: (ramp(5, 3), torch.tensor([1, 4, -4, 1, -1, 0, 1]), ramp(7, 3)))
def accumulating_index_put_adds_every_duplicate(x, index, values):
    """With accumulate=True all updates of a row add up, however its index is spelled."""
    return x.index_put((index,), values, accumulate=True), x.index_put((index,), values[0], accumulate=True)


@trap(lambda: (ramp(4), torch.tensor([103, 100, 102, 101, 103])))
def masked_lanes_skip_the_bounds_check(table, ids):
    """Points switched off by a pad, a cat or the block tail neither load nor fail a check."""
    picked = table[ids - 100]
    return F.pad(picked + 1, (2, 4), value=-7.0), torch.cat([table, picked.log(), table]) * 2


# Division and remainder


@trap(lambda: (torch.arange(-7, 8).view(-1, 1), torch.tensor([-4, -3, -1, 1, 2, 7])))
def integer_division_follows_its_rounding_mode(a, b):
    """// and % round toward minus infinity; trunc division and fmod round toward zero."""
    return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // 4, a % -4


@trap(lambda: (ramp(5), ramp(3, 4)))
def index_arithmetic_floors_negative_terms(x, y):
    """Division and remainder keep Python's meaning when they become part of an address."""
    i = torch.arange(13, device=x.device) - 8
    return x[i % 5], x[i // 3], x[(-i // 2) % 5], torch.cat([x, y.t().flatten().roll(-5)]) + 1


# Views, strides and aliasing


@trap(lambda: (ramp(24)[7:15],))
def as_strided_offset_counts_from_the_storage(x):
    """An explicit offset is relative to the storage; an omitted one is the view's own."""
    return x.as_strided((2, 3), (4, 1)) * 2, x.as_strided((3, 2), (8, 3), 1) * 2


@trap(lambda: (ramp(4, 6),))
def as_strided_on_a_slice_sees_the_whole_intermediate(x):
    """as_strided reaches the base of a computed view, also outside the view's own elements."""
    corner = (x * 3)[1:3, 2:4]
    return corner.as_strided((3, 3), (6, 1)) + 1, corner.as_strided((4,), (5,), 0) + 1


@trap(lambda: (ramp(2, 3, 4).permute(2, 0, 1), ramp(3, 5)))
def outputs_keep_their_eager_strides(x, y):
    """Permuted, contiguous, expanded and gapped outputs have the strides that eager gives."""
    gapped = torch.empty_strided((3, 5), (8, 1), device=y.device).copy_(y)
    return x + 1, (x * 2).contiguous(), y.sum(0).expand(4, 5), gapped


@trap(lambda: (ramp(3, 4),))
def copies_stay_fresh_and_views_stay_shared(x):
    """An operation that changes no value still returns new memory, and a view never does."""
    y = x.sin()
    return x.clone(), x * 1, F.pad(x, (0, 0)), x[1:].t(), y, y[1], y.clone()


# Mutation. The sizes span several blocks, since a hazard inside one block stays hidden.


@trap(lambda: (ramp(67, 70), ramp(4500), torch.tensor([3, 66])))
def copy_from_own_flip_reads_old_values(x, y, rows):
    """A tensor overwritten with its mirror image is read in full before it is written."""
    x[rows] = -1.0
    x.copy_(x.flip(0))
    y.add_(y.flip(0))
    return x.sum(1)


@trap(lambda: (ramp(4500),))
def shifted_update_reads_old_values(x):
    """Dropping the clone must not let an element see its already updated neighbour."""
    x[1:] += x[:-1].clone()
    return x * 2


def overlapping_windows():
    base = ramp(16)
    return base[2:10], base[6:14]


@trap(overlapping_windows)
def overlapping_inputs_see_each_others_writes(a, b):
    """Writes through two views of one storage land in program order, and nowhere else."""
    before = b + 0.5
    a.mul_(2)
    b.sub_(3)
    return before, a + b


# NaN and infinities


@trap(lambda: (torch.tensor([[1, NAN, -INF], [INF, -2, 0], [-3, -4, -5]]), torch.tensor([NAN, 0.5, 2])))
def extrema_and_clamp_propagate_nan(x, y):
    """NaN in either operand wins in maximum, minimum, clamp, relu, amax and amin, not in fmax."""
    return x.maximum(y), x.minimum(y), x.clamp(-1, 1), x.clamp(min=y), x.relu(), x.amax(1), x.amin(0), x.fmax(y)


def rows_with_ties():
    x = -ramp(4, 37)
    x[0, [5, 20, 36]] = 0.0
    x[1, [9, 30]], x[1, 2] = NAN, INF
    x[2] = -INF
    return (x,)


@trap(rows_with_ties)
def argmax_takes_the_first_nan_or_first_tie(x):
    """NaN beats every number, the lowest index wins a tie, and tail lanes never win."""
    return x.argmax(1), (-x).argmin(1), *x.max(1)


def masked_scores():
    x = torch.randn(4, 1100)
    x[0], x[1, :1090] = -INF, -INF
    x[2] -= 1e4
    return (x,)


@trap(masked_scores)
def softmax_survives_masked_rows(x):
    """Only a row that is all -inf gives NaN; its logsumexp is -inf; a -inf prefix is harmless."""
    return x.softmax(1), x.log_softmax(1), x.logsumexp(1)


# Dtypes


@trap(lambda: (torch.tensor([0, 3, 130, 255]).byte(), torch.tensor([-128, -100, 7, 127]).char()))
def narrow_integers_wrap_before_they_widen(u, s):
    """uint8 and int8 arithmetic wraps at each step, while sums and mixed operands promote."""
    return (u + u).int(), -u > 100, (u - 5) // 2, (s * 3).float(), s.abs().long(), u + s, u.sum()


@trap(lambda: (torch.tensor([2**53 + 1, -(2**40), 5, 0, 1, 2]),))
def int64_values_never_pass_through_int32_or_float(x):
    """Values made from a loop index or a large constant keep all 64 bits."""
    steps = torch.arange(6, device=x.device) * 900_000_007
    return steps, steps % 1000, x + steps, x // 3, x + (2**35 + 1), x.amax()


@trap(lambda: (torch.tensor([0.1, 1.00390625, 1.01171875, 2049.0, 70000.0, -2.7]),), exact=True)
def explicit_casts_round_their_values(x):
    """A cast to a narrower type rounds to nearest even, or truncates, even if widened at once."""
    return x.half().float() - x, x.bfloat16().float() - x, x.int().float(), x.bool().float()


# Empty tensors and reductions


@trap(lambda: (torch.zeros(3, 0), ramp(3, 1)))
def empty_reductions_give_their_identity(empty, column):
    """Over no elements sum is 0, prod is 1, all is true and mean is NaN."""
    reduced = empty.sum(1), empty.prod(1), (empty > 0).all(1), empty.mean(1), empty.sum(0)
    return *reduced, empty + column, torch.cat([empty, column], 1), empty.cumsum(1)


@trap(lambda: (torch.randn(3, 301) + 4000,))
def variance_survives_a_large_mean(x):
    """Variance is not the mean square minus the squared mean, which cancels in float32."""
    return x.var(1), x.std(correction=0), F.layer_norm(x, (301,))


# Scans


def compose_affine(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


# PyTorch's scan traces with other strides than it runs with.
@trap(lambda n: (torch.rand(2, n) + 0.5, torch.randn(2, n)), calls=[(2,), (9,)], strides=False)
def tuple_scan_keeps_operand_order_in_both_directions(scale, shift):
    """A non-commutative combine gets the earlier element first, in the direction of the scan."""
    mode = "pointwise" if scale.is_cuda or torch.__version__ >= "2.14" else "generic"
    forward = associative_scan(compose_affine, (scale, shift), 1, combine_mode=mode)
    backward = associative_scan(compose_affine, (scale, shift), 1, reverse=True, combine_mode=mode)
    return *forward, *backward


@trap(lambda: (torch.rand(2, 300) < 0.9,))
def cumsum_of_bool_counts_in_the_result_dtype(mask):
    """cumsum widens bool and small integers to int64 first, unless it is given a dtype."""
    ones = torch.ones(2, 5, dtype=torch.bool, device=mask.device)
    return mask.cumsum(1), mask.to(torch.int8).cumsum(1), ones.cumsum(1, dtype=torch.float32)


# Jagged tensors


@trap(lambda *ends: (ramp(9, 2), torch.tensor([0, *ends])), calls=[(0, 6, 6, 9, 9), (1, 2, 5, 5, 9)])
def jagged_to_padded_truncates_long_rows_and_fills_empty_ones(values, offsets):
    """A row stops at its own end or at max_length, and the rest holds the padding value."""
    return aten._jagged_to_padded_dense_forward(values * 2, [offsets], [4], -1.5) + 1


@trap(lambda *ends: (ramp(5, 4, 2), torch.tensor([0, *ends])), calls=[(0, 0, 4, 7, 7), (1, 1, 1, 3, 7)])
def padded_to_jagged_skips_empty_rows(dense, offsets):
    """Repeated offsets are empty rows: a position belongs to the last row that starts there."""
    return aten._padded_dense_to_jagged_forward(dense + 1, [offsets], 7) * 2


# Dynamic and unbacked sizes


@trap(lambda limit: (ramp(3, 5), torch.tensor(limit)), calls=[(9.0,), (99.0,), (14.0,), (0.0,)])
def nonzero_may_find_none_one_or_all(x, limit):
    """One graph serves every data-dependent size, 0 and 1 included."""
    where = (x > limit).nonzero()
    picked = x[where[:, 0], where[:, 1]]
    return where, picked.cumsum(0), picked.sum(), x[x > limit] * 2


@trap(lambda *shape: (ramp(*shape),), calls=[(2, 3), (5, 4), (3, 37), (3, 3), (1, 4)], dynamic=True)
def flip_of_a_reshaped_transpose_holds_for_every_size(x):
    """Symbolic index simplification may not assume that a reversed term is non-negative."""
    return (x.t() + 1).flatten().repeat_interleave(3).flip(0), x.mean(1)


# Custom operators


@torch.library.custom_op("millihenry_traps::memory_order", mutates_args=(), tags=[torch.Tag.needs_exact_strides])
def memory_order(x: torch.Tensor) -> torch.Tensor:
    return x.as_strided((x.numel(),), (1,)).clone()


memory_order.register_fake(lambda x: x.new_empty(x.numel()))


@trap(lambda: (ramp(3, 5),))
def custom_op_receives_eager_strides(x):
    """An operator that reads raw memory is handed the layout that it would get in eager."""
    return memory_order(x.t() * 2), memory_order((x.t() * 2).contiguous()), memory_order(x.flip(0).t())


@pytest.mark.parametrize(("function", "build", "calls", "bad_calls", "exact", "settings"), TRAPS)
def test_trap(function, build, calls, bad_calls, exact, settings):
    first, *others = (build(*call) for call in calls)
    check(function, *first, also=others, recompiles=True, **settings)
    if exact:
        arguments = to_device(first)
        torch.testing.assert_close(compiled(function)(*arguments), function(*arguments), rtol=0, atol=0)
    for call in bad_calls:
        with pytest.raises(IndexError):
            compiled(function, bounds="raise")(*to_device(build(*call)))


# Random numbers


def test_identical_rand_calls_draw_different_numbers():
    """Two equal-looking draws are never merged, and a later call does not replay an earlier one."""
    draw = compiled(lambda x: (torch.rand_like(x), torch.rand_like(x), x + torch.rand(500, device=x.device)))
    zeros = torch.zeros(500, device=DEVICE)
    draws = torch.stack([*draw(zeros), *draw(zeros)])
    assert draws.min() >= 0 and draws.max() < 1 and (draws.mean(1) - 0.5).abs().max() < 0.1
    assert torch.corrcoef(draws).triu(1).abs().max() < 0.3


def test_dropout_uses_one_mask_forward_and_backward():
    x = ramp(20, 30).to(DEVICE).requires_grad_()
    result = compiled(lambda x: F.dropout(x.t().contiguous(), 0.25))(x)
    result.sum().backward()
    assert torch.equal(result != 0, x.grad.t() != 0)
    assert 0.6 < (result != 0).float().mean() < 0.9
