"""Lowers the reductions whose order is fixed, so that no block size, mode or layout of Triton's changes a bit.

A pairwise tree is made of reductions of two elements, which are the same either way round. Padding, and the blocks
that a mask skips, only bring the identity.
"""

import functools
from collections.abc import Sequence

from millihenry.codegen import kernel as K
from millihenry.codegen.scalars import ZERO, full
from millihenry.codegen.scope import Scope
from millihenry.ir.contraction import needs_dot
from millihenry.ir.index.ranges import interval
from millihenry.ir.values import Fold, const
from millihenry.schedule.tiling import longest, power_of_two

MOST_TERMS = {4: 2**31, 8: 2**48}  # by the bytes of an index


def within_block(fold: Fold, block: K.Expr, combine: K.Function, scope: Scope) -> K.Expr:
    position = scope.frame.index(fold.axis)
    before, (side, *after) = block.shape[:position], block.shape[position:]
    for length in (side.size >> level for level in range(1, side.size.bit_length())):
        pairs = K.reshape(block, (*before, K.Side(fold.axis, length), K.Side(fold.axis, 2), *after))
        block = scope.assign(K.Reduce("add" if fold.op == "add" else combine, (pairs,), position + 1))
    # A single element becomes a scalar.
    return block if any(side.size > 1 for side in block.shape) else scope.assign(K.Reduce(combine, (block,)))


def across_blocks(fold: Fold, part: K.Expr, outer: Scope, inner: Scope) -> list[K.Var]:
    """Adds a block's result to the totals of the subtrees that the loop is in, of 2, 4, 8... blocks, and returns those.

    When the loop has left a subtree, its total is first carried to the next.
    """
    assert fold.combine.identity is not None and fold.op is not None
    grid, dtype, identity = outer.context.grid, outer.context.index_dtype, full(fold.combine.identity[0], part.shape)
    block, most = grid.blocks[fold.axis], min(interval(longest(grid.dims[fold.axis]))[1], MOST_TERMS[dtype.itemsize])
    totals = [outer.assign(identity, "total") for _ in range(max(power_of_two(most / block).bit_length() - 1, 1))]
    first, last = inner.first(fold.axis), outer.assign(full(const(0, dtype)), "j")
    moved, new = inner.assign(K.op("bit_xor", first, last) // block, "j"), list[K.Expr](totals)
    for level in range(len(totals) - 1):
        has_left = inner.assign(K.op("ne", moved >> level + 1, ZERO), "m")
        new[level + 1] = inner.assign(K.op(fold.op, totals[level + 1], K.op("where", has_left, new[level], identity)))
        new[level] = K.op("where", has_left, identity, new[level])
    inner.add(K.Assign((last, *totals), (first, K.op(fold.op, new[0], part), *new[1:])))
    return totals


def finished(fold: Fold, totals: Sequence[K.Expr], scope: Scope) -> K.Expr:
    """Adding zero settles the sign of a zero sum. Triton would also start a dot from what is next added to it."""
    assert fold.op is not None
    total = functools.reduce(functools.partial(K.op, fold.op), totals)
    if needs_dot(fold):
        return scope.assign(K.op("plus_zero", total))
    return scope.assign(total + full(const(0, total.dtype)) if fold.op == "add" else total)
