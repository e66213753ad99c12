"""Finds the first few of a long row among the few blocks of it whose own first elements come first.

    for j in loops(4): y[j] = sort([x[r] for r in range(65536)], at=j)
becomes
    for b in loops(512): least[b] = reduce(minimum, [x[128 * b + r] for r in range(128)])
    for j in loops(4): _, block[j] = sort([(least[r], index(r)) for r in range(512)], at=j)
    for j in loops(4): y[j] = sort([x[128 * indirect(block[r // 128], below=512) + r % 128] for r in range(512)], at=j)

An element of any other block has the first of each of those blocks before it. Only the reduction reads the whole row,
and it fuses with what computes the row as any reduction does: it can be the epilogue of a matrix product.
"""

import itertools
import math
from collections.abc import Iterator

import torch

from millihenry.ir.bounds import bounds
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import floordiv, guard, maximum, mod, normal
from millihenry.ir.index.atoms import Axis, estimate, varies
from millihenry.ir.loops import fresh_names, per_nest, stored, unused_names, with_results
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import substitute
from millihenry.ir.sorting import encoded, sort, sorts_in, wanted
from millihenry.ir.values import Sort, Value, cast, holds, index_value, indirect, load, walk, where
from millihenry.schedule.target import Target, target_of
from millihenry.schedule.tiling import power_of_two

LEAST_SAVING = 4  # from the length of the row to that of the chosen blocks together


def split_sorts(program: Program) -> Program:
    names = fresh_names(program, "blocks")

    def split_all(nest: Nest) -> list[Nest]:
        for fold in sorts_in(nest):
            if fold.axes <= {*nest.axes} and (length := _block_length(fold, target_of(program))):
                extremes, choice, rest = _split(nest, fold, length, names)
                return [extremes, *split_all(choice), rest]
        return [nest]

    return per_nest(program, split_all)


def _block_length(fold: Sort, target: Target) -> int | None:
    """It makes the two sorts about as long as each other."""
    extent, count = estimate(fold.axis.extent), wanted(fold)
    is_plain = fold.height == 1 and not any(varies(axis.extent) for axis in (fold.axis, *fold.axes))
    # Between blocks with equal keys the earlier one wins, so the same must hold of elements.
    if not is_plain or fold.operands[1:2] not in ((), (index_value(fold.axis),)) or extent <= 4 * target.block:
        return None
    length = min(max(power_of_two(math.sqrt(extent / count)), target.block // 32), max(target.block // 8, 2))
    return length if length > 1 and LEAST_SAVING * count * length <= extent else None


def _split(nest: Nest, fold: Sort, length: int, names: Iterator[str]) -> tuple[Nest, Nest, Nest]:
    """What is left of the row after its whole blocks is always searched, so that the reduction needs no mask."""
    key, extent, count = fold.operands[0], fold.axis.extent, int(wanted(fold))
    rows = [axis for axis in nest.axes if any(axis in operand.axes for operand in fold.operands)]
    blocks, has_rest = maximum(floordiv(extent, length), count), int(mod(extent, length) != 0)
    extents = blocks, length, count, (count + has_rest) * length
    block, step, rank, each = (Axis(*pair) for pair in zip(unused_names(nest, fold.axis), extents, strict=False))

    def in_block(x: Value) -> Value:  # a row that is too short has all its blocks chosen, whatever they give
        return substitute(x, {fold.axis: block * length + step}, guard(floordiv(extent, length) - 1 - block))

    if (number := _descending_float(key)) is None:
        extreme = reduce_by("minimum", step, in_block(key))
    else:  # its maximum takes one instruction for each element, and its key several
        wide = cast(number, torch.promote_types(number.dtype, torch.float32))
        extreme = cast(reduce_by("maximum", step, in_block(wide)), number.dtype)
    extremes = stored(next(names), [*rows, block], extreme)
    best = load(extremes.buffer, extremes.axes)
    ranked = sort(block, [best, index_value(block)] if number is None else encoded(best, True, block)[:2], rank)
    choice = stored(next(names), [*rows, rank], ranked[1])

    is_chosen = guard(count - 1 - floordiv(each, length))
    chosen = where(holds(is_chosen), load(choice.buffer, [*rows, floordiv(each, length)], is_chosen), blocks)
    position = normal(indirect(chosen, blocks + has_rest) * length + mod(each, length))
    inside, last = guard(extent - 1 - position), bounds(key)[1]
    first, *others = (substitute(x, {fold.axis: position}, inside) for x in fold.operands)
    padded = where(holds(inside), first, last if type(last) is int else torch.iinfo(key.dtype).max)
    rest = with_results(nest, {fold: sort(each, [padded, *others], fold.at)})
    return Nest((extremes,), nest.origins), Nest((choice,), nest.origins), rest


def _descending_float(key: Value) -> Value | None:
    floats = (x for x in walk([key]) if isinstance(x, Value) and x.dtype.is_floating_point and x.dtype.itemsize > 1)
    return next(
        (x for x, position in itertools.product(floats, (0, None)) if encoded(x, True, position)[0] is key), None
    )
