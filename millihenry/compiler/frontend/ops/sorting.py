"""Sorting of short rows: an element goes to the place given by how many come before it. ATen sorts longer rows."""

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.lower.tensor import At, Tensor, with_item
from millihenry.compiler.frontend.ops.pointwise import is_nan
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import guard, loops
from millihenry.ir.index.atoms import Axis
from millihenry.ir.index.ranges import at_most
from millihenry.ir.values import Value, cast, holds, index_value, indirect, where

aten = torch.ops.aten

LONGEST = 64  # each element is compared with its whole row


def _less(a: Value, b: Value) -> Value:
    """NaN is greater than every number."""
    return ~a & b if a.dtype == torch.bool else ~(is_nan(a) | (a >= b))


@lowers(aten.sort.default, aten.sort.stable)
def sort(build: Builder, x: Tensor, dim: int, descending: bool, stable: bool | None = None) -> tuple[Tensor, Tensor]:
    """It is stable, whether or not that is asked for."""
    if not x.ndim:
        return x, Tensor.full((), 0, torch.int64)
    dim = x.dim(dim)
    other = Axis("r", x.shape[dim])
    if not at_most(other.extent, LONGEST):
        return NotImplemented

    def rank(at: At) -> Value:
        pair = x[with_item(at, dim, other)], x[at]
        theirs, mine = pair[::-1] if descending else pair
        before = where(holds(guard(at[dim] - 1 - other)), ~_less(mine, theirs), _less(theirs, mine))
        return reduce_by("add", other, cast(before, torch.int32))

    axes, ranks = loops(x.shape), build.store(Tensor(x.shape, torch.int32, rank))
    place = with_item(axes, dim, indirect(ranks[axes], other.extent))
    values, positions = build.result
    return store_at(build, values, axes, place, x[axes]), store_at(
        build, positions, axes, place, index_value(axes[dim])
    )
