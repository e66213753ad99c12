"""Lowers scans: within a block, with a carry from one iteration of a loop to the next, and by decoupled look-back."""

import functools
import math
import operator
from collections.abc import Sequence

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.reductions import combiner_function, masked, reduced
from millihenry.codegen.scalars import ZERO, blocks, full, operand, value
from millihenry.codegen.scope import Scope
from millihenry.ir.folds import combined, combiner
from millihenry.ir.index.arithmetic import normal, prod
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.ops import SIGNED
from millihenry.ir.values import Combiner, Fold, Predicate, Value, apply, bitcast, cast, const, where
from millihenry.schedule.tiling import WARP

SCRATCH = K.Var("scratch", torch.int64)
_READY = 1 << 32  # the flag beside the 32 bits of data in each word of scratch


def scan(fold: Fold, scope: Scope) -> list[K.Expr]:
    grid, axis, combine, operands = scope.context.grid, fold.axis, fold.combine, fold.operands
    if (fold.reverse or grid.dims[axis].start != 0) and grid.inside([axis]):  # masked elements come first
        if combine.identity is not None:
            operands = tuple(masked(axis, operands, combine.identity, scope))
        else:
            combine, operands = _skipping(combine), (*operands, Predicate(tuple(grid.inside([axis]))))
    results, reverse = blocks(operands, fold.axes, scope), fold.reverse and axis not in grid.mirrored
    if axis in scope.frame:
        results = _within_block(combine, results, axis, reverse, scope)
    if grid.modes[axis] == "held":
        return results
    partial = [scope.register(block, fold.axes) for block in results]

    def ends(values: Sequence[Value]) -> list[Value]:
        if axis not in scope.frame:
            return list(values)
        is_last = K.op("eq", scope.arange(axis, grid.blocks[axis]), 0 if reverse else grid.blocks[axis] - 1)
        return [_pick(each, fold, is_last, scope) for each in values]

    if grid.modes[axis] == "chain":
        carry, started = _look_back(fold, combine, ends(partial), scope)
        return [value(each, scope) for each in _after(combine, carry, started, partial, scope)]
    assert scope.axis is axis and scope.parent is not None and scope.counter is not None
    shape = scope.shape(fold.axes - {axis})
    carried = tuple(scope.parent.assign(full(const(0, each.dtype), shape), "carry") for each in operands)
    result = _after(combine, [scope.register(each, fold.axes) for each in carried], scope.counter > 0, partial, scope)
    scope.add(K.Assign(carried, tuple(value(end, scope) for end in ends(result))))
    return [value(each, scope) for each in result]


def _after(
    combine: Combiner, carry: Sequence[Value], started: K.Expr, values: Sequence[Value], scope: Scope
) -> list[Value]:
    flag = scope.register(scope.assign(started, "m"), frozenset())
    return [where(flag, *pair) for pair in zip(combined(combine, carry, values), values, strict=True)]


def _within_block(combine: Combiner, operands: list[K.Expr], axis: Axis, reverse: bool, scope: Scope) -> list[K.Expr]:
    """Without its dimensions of size 1: Triton may repeat threads along one, and then shuffles the wrong lanes."""
    shape = operands[0].shape
    kept = tuple(side for side in shape if side.size > 1)
    squeezed, position = tuple(K.reshape(each, kept) for each in operands), [side.axis for side in kept].index(axis)
    results = scope.unpack(K.Scan(combiner_function(combine, scope), squeezed, position, reverse))
    return results if kept == shape else [scope.assign(K.reshape(each, shape)) for each in results]


def _pick(x: Value, fold: Fold, chosen: K.Expr, scope: Scope) -> Value:
    """The value where `chosen` holds along the scan, bit for bit."""
    (bits,) = reduced("add", [K.op("where", chosen, value(_to_bits(x), scope), 0)], fold.axis, scope)
    return _from_bits(scope.register(bits, fold.axes), x.dtype)


def _look_back(fold: Fold, combine: Combiner, totals: list[Value], scope: Scope) -> tuple[list[Value], K.Expr]:
    """The carry from the earlier tiles, which other programs scan, and whether there are any.

    Tile k publishes its own total in slot k + 1, except that the last tile of each window publishes the total of all
    tiles so far. So a tile combines the slots from its window's first up to its own, always in the same order. Each
    word of a slot has its own flag, so no fence is needed.
    """
    context, grid, axis = scope.context, scope.context.grid, fold.axis
    tile, others = operand(grid.tile[axis], scope), [other for other in grid.tiles if other is not axis]
    beside = math.prod(grid.blocks[other] for other in others)
    window = max(WARP * grid.tiling.warps // beside, 2)  # a slot for each thread, so that none has a stale copy
    padded = [grid.tiles[other] * grid.blocks[other] for other in others]
    row: Index = 0
    for other, extent in zip(others, padded, strict=True):
        row = row * extent + other
    plane, count = prod([*padded, grid.tiles[axis] + 1]), sum(len(_words(total)) for total in totals)
    starts = [operand(normal(context.scratch + n * plane + row * (grid.tiles[axis] + 1)), scope) for n in range(count)]
    context.scratch = normal(context.scratch + count * plane)
    never = operand(grid.program, scope) < 0  # for a single tile: Triton cannot negate a Python bool
    closes = scope.assign(never if tile == ZERO else K.op("eq", (tile + 1) % window, 0), "m")

    def publish(values: Sequence[Value], when: K.Expr) -> None:
        for start, word in zip(starts, (word for each in values for word in _words(each)), strict=True):
            scope.add(K.Atomic("exchange", SCRATCH, SCRATCH + (start + tile + 1), value(word | _READY, scope), when))

    publish(totals, ~closes)
    slots = scope.assign(tile // window * window + scope.arange(axis, window), "j")
    wanted = scope.assign((slots > 0) & (slots <= tile), "m")
    loads = [K.Load(SCRATCH + (start + slots), wanted, K.literal(_READY), "volatile") for start in starts]
    words = [scope.assign(each, "word") for each in loads]
    is_missing = K.op("eq", K.Reduce("minimum", (functools.reduce(operator.and_, words) >> 32,)), 0)
    scope.add(K.While(is_missing, tuple(K.Assign((word,), (each,)) for word, each in zip(words, loads, strict=True))))
    pieces = iter(scope.register(word, fold.axes) for word in words)
    found = [value(_from_words([next(pieces) for _ in _words(total)], total.dtype), scope) for total in totals]
    scanned = _within_block(_skipping(combine), [*found, wanted & K.op("ne", words[0], 0)], axis, False, scope)
    carry = [_pick(scope.register(each, fold.axes), fold, K.op("eq", slots, tile), scope) for each in scanned[:-1]]
    started = never if tile == ZERO else tile > 0
    publish(_after(combine, carry, started, totals, scope), closes)
    return carry, started


def _skipping(combine: Combiner) -> Combiner:
    """The combine function with one more leaf, a flag: tuples whose flag is off are passed over."""

    def merge(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        both = combined(combine, a[:-1], b[:-1])
        return [*(where(a[-1], where(b[-1], c, x), y) for c, x, y in zip(both, a, b, strict=False)), a[-1] | b[-1]]

    return combiner(merge, [*(result.dtype for result in combine.results), torch.bool])


def _to_bits(value: Value) -> Value:
    if value.dtype.is_floating_point:
        value = bitcast(value, SIGNED[value.dtype.itemsize])
    return value if value.dtype == torch.int64 else cast(value, torch.int32)


def _from_bits(bits: Value, dtype: torch.dtype) -> Value:
    return bitcast(cast(bits, SIGNED[dtype.itemsize]), dtype) if dtype.is_floating_point else cast(bits, dtype)


def _words(value: Value) -> list[Value]:
    bits = cast(_to_bits(value), torch.int64)
    return [apply("shift_right", bits, shift) & 0xFFFFFFFF for shift in range(0, 8 * value.dtype.itemsize, 32)]


def _from_words(words: list[Value], dtype: torch.dtype) -> Value:
    bits = words[0] & 0xFFFFFFFF
    return _from_bits(bits if len(words) == 1 else bits | apply("shift_left", words[1], 32), dtype)
