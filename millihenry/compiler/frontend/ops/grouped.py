"""`_grouped_mm`: a matrix product for each group of rows, of columns or of terms."""

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import only_if, store_at
from millihenry.compiler.frontend.lower.tensor import At, Meta, Tensor, scalar
from millihenry.compiler.frontend.ops.scans import running
from millihenry.ir.contraction import contracted
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import ceildiv, guard, loops, maximum
from millihenry.ir.index.atoms import Axis, Index, estimate
from millihenry.ir.index.ranges import at_most
from millihenry.ir.values import Value, apply, cast, holds, indirect, where
from millihenry.schedule.dots import LEAST_BLOCK
from millihenry.schedule.tiling import power_of_two

aten = torch.ops.aten

LARGEST_TILE = 128  # rows


@lowers(aten._grouped_mm.default)
def grouped_mm(
    build: Builder, a: Tensor, b: Tensor, ends: Tensor | None, bias: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    if ends is None or ends.ndim != 1 or ends.dtype != torch.int32:
        return NotImplemented
    total = b.shape[1] if a.ndim == 3 else a.shape[0] if b.ndim == 3 else a.shape[1]
    if (key := ((_checked, ends[loops(ends.shape)]), (total,))) not in build.copies:
        build.copies[key] = build.buffer(_checked(build, ends, total))
    ends, is_plain = Tensor.of(build.copies[key]), bias is None and dtype in (None, a.dtype)
    if is_plain and build.settings.generates_products and b.ndim == 3 and at_most(2 * total, b.shape[0]):
        return _row_by_row(build, a, b, ends)
    has_tiles = at_most(2, total) and at_most(1, ends.shape[0])  # an index into one row could not point nowhere
    if not (is_plain and has_tiles and (build.settings.contractions == "generated" or build.settings.batch_invariant)):
        return build.call(aten._grouped_mm.default, a, b, ends, bias, dtype)
    if a.ndim == b.ndim:
        return _over_terms(build, a, b, ends)
    return _in_tiles(build, a, b, ends) if b.ndim == 3 else _in_tiles(build, _turned(b), _turned(a), ends, turns=True)


def _turned(x: Tensor) -> Tensor:
    return x.permute([*range(x.ndim - 2), -1, -2])


def _start(ends: Tensor, group: Index) -> Value:
    return ends.guarded([group - 1], guard(group - 1), 0)


def _checked(build: Builder, ends: Tensor, total: Index) -> Tensor:
    """The library trusts the ends of the groups. A failed check may stop nothing, so it gets ends that are safe."""
    (group,) = groups = loops(ends.shape)
    build.check(groups, ends[groups], total + 1, message="the offset {index} is not below {size}")
    shortfall = apply("minimum", ends[groups] - _start(ends, group), 0)
    build.check(groups, shortfall, 1, message="offsets must not decrease, but a group's size is {index}")
    inside = ends.map(lambda end: apply("minimum", apply("maximum", end, 0), scalar(total, end.dtype)))
    return build.store(running("maximum", inside, 0))


def _groups(build: Builder, ends: Tensor, count: Index) -> Tensor:
    """The group of each of the first few positions. Past the last end, it is the number of groups."""
    each = Axis("r", ends.shape[0])
    return build.store(
        Tensor((count,), torch.int32, lambda at: reduce_by("add", each, cast(ends[[each]] <= at[0], torch.int32)))
    )


def _row_by_row(build: Builder, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """With far fewer rows than groups, as in decoding, few share a matrix. So each is a matrix-vector product."""
    groups, k = _groups(build, ends, a.shape[0]), Axis("k", a.shape[1])

    def element(at: At) -> Value:
        return contracted(k, a[at[0], k], b[indirect(groups[at[:1]], b.shape[0]), k, at[1]])

    return Tensor(build.result.shape, torch.float32, element)


def _tiles(build: Builder, given: Tensor, total: Index, side: int) -> list[Tensor]:
    """For each tile its group, its first row and its group's end, and where each group's tiles end.

    The rows past the last end are one more group, so that each row is in a tile.
    """
    (count,) = given.shape
    whole = scalar(total, given.dtype)
    ends = Tensor((count + 1,), given.dtype, lambda at: given.guarded(at, guard(count - 1 - at[0]), whole))
    needed = Tensor(
        ends.shape, ends.dtype, lambda at: apply("floordiv", ends[at] - _start(ends, at[0]) + side - 1, side)
    )
    tile_ends = build.store(running("add", needed, 0))
    groups = _groups(build, tile_ends, ceildiv(total, side) + count)

    def first_row(at: At) -> Value:
        group = indirect(groups[at], count + 1)
        return _start(ends, group) + (scalar(at[0], ends.dtype) - _start(tile_ends, group)) * side

    last = Tensor(groups.shape, ends.dtype, lambda at: ends[[indirect(groups[at], count + 1)]])
    return [groups, *build.store_all([Tensor(groups.shape, ends.dtype, first_row), last]), tile_ends]


def _in_tiles(build: Builder, a: Tensor, b: Tensor, ends: Tensor, turns: bool = False) -> Tensor:
    """Each group's rows are cut into tiles. There is a bound on how many that makes, so the host need not count them.

    A tile computes all of its rows, which needs no mask, and stores those of its own group.
    """
    (total, depth), (count, _, width) = a.shape, b.shape
    side = min(max(power_of_two(estimate(total) / max(estimate(count), 1)), LEAST_BLOCK), LARGEST_TILE)
    keys = [((_tiles, ends.buffer, n), (total, side)) for n in range(4)]
    if keys[0] not in build.copies:  # products with the same tiles can fuse
        build.copies.update(zip(keys, map(build.buffer, _tiles(build, ends, total, side)), strict=True))
    groups, firsts, lasts, tile_ends = (Tensor.of(build.copies[key]) for key in keys)
    tile, row, column = axes = loops((*groups.shape, side, width))
    first, group, k = firsts[[tile]], groups[[tile]], Axis("k", depth)
    latest = maximum(total - side, 0)  # the last tiles move back, to end where the tensor does
    position = indirect(apply("minimum", first, scalar(latest, ends.dtype)), latest + 1) + row
    rows = a.guarded([position, k], guard(total - 1 - position), 0)
    product = contracted(k, rows, b[indirect(group, count), k, column])
    number, least = scalar(position, ends.dtype), ceildiv(total, side)
    own = indirect(where((number >= first) & (number < lasts[[tile]]), number, -1), total)  # or nowhere
    is_used = guard(least + indirect(tile_ends[[count]] - scalar(least, ends.dtype), count + 1) - 1 - tile)
    value = where(holds(only_if(group < scalar(count, ends.dtype))), product, 0)
    place = (column, own) if turns else (own, column)
    return store_at(build, Meta.dense(build.result.shape, a.dtype), axes, place, value, is_used)


def _over_terms(build: Builder, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    def element(at: At) -> Value:
        start = indirect(_start(ends, at[0]), a.shape[1] + 1)
        k = Axis("k", indirect(ends[at[:1]] - start, a.shape[1] - start + 1))
        return contracted(k, a[at[1], start + k], b[start + k, at[2]])

    return Tensor(build.result.shape, torch.float32, element)
