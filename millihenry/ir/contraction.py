"""Finds matrix products in folds. There is no node for one: it is a sum of products, whatever its factors are."""

import math
from typing import NamedTuple

import torch

from millihenry.ir.folds import reduce_by, simple_op
from millihenry.ir.index.atoms import Axis, estimate, varies
from millihenry.ir.interning import memoised
from millihenry.ir.ops import HALVES, kind
from millihenry.ir.program import Nest
from millihenry.ir.values import Apply, Fold, Load, Value, cast, walk

LEAST_TILE = 64  # results that share their factors: fewer are better computed one by one
LEAST_FLOAT32 = 16  # along each axis, for a product that no tensor core takes
LEAST_GROWTH = 4  # from the bytes of its factors to its own, of a product that may be better computed again than stored
_NARROW = {torch.float32: HALVES, torch.int32: (torch.int8,)}  # what tensor cores multiply, by what they add up in


class Contraction(NamedTuple):
    """The factors are in their narrow dtype, if they have one. Their other axes, which both use, are the batch."""

    left: Value
    right: Value
    m: frozenset[Axis]  # of the left factor alone
    n: frozenset[Axis]

    @property
    def is_tf32(self) -> bool:
        return all(isinstance(x, Apply) and x.op == "tf32" for x in (self.left, self.right))

    @property
    def is_float32(self) -> bool:
        """Whether it needs the full precision of float32, which tensor cores lack."""
        return self.left.dtype == torch.float32 and not self.is_tf32

    @property
    def order(self) -> str:
        """In which a dot adds its terms."""
        return "fma" if self.is_float32 else "mma"


def needs_dot(fold: Fold) -> bool:
    """Whether only a dot adds in its order, however few rows it has."""
    return fold.order in ("mma", "fma")


def contracted(axis: Axis, left: Value, right: Value) -> Value:
    """The sum of products. Those of narrow factors are exact."""
    wide = torch.float32 if left.dtype.is_floating_point else torch.int32
    return reduce_by("add", axis, cast(left, wide) * cast(right, wide))


@memoised
def contraction(fold: Fold) -> Contraction | None:
    is_sum = simple_op(fold.combine) == "add" or needs_dot(fold)
    match fold.operands:
        case (Apply("mul", factors, dtype),) if fold.at is None and is_sum and dtype in _NARROW:
            narrow = [x.operands[0] if isinstance(x, Apply) and x.op == "cast" else x for x in factors]
            is_narrow = narrow[0].dtype == narrow[1].dtype and narrow[0].dtype in _NARROW[dtype]
            left, right = narrow if is_narrow and fold.order != "fma" else factors
            found = Contraction(left, right, left.axes - right.axes, right.axes - left.axes)
            if fold.axis in left.axes & right.axes and left.dtype != torch.int32:
                return found if fold.order in (None, found.order) else None
    return None


@memoised
def as_dot(fold: Fold) -> Contraction | None:
    """If it is worth computing a tile of results at a time. A matrix times a vector is an ordinary reduction."""
    found = contraction(fold)
    if found is None or any(varies(axis.extent) for axis in found.m | found.n):
        return None
    if needs_dot(fold):
        return found
    m, n, k = (_at_most(axes) for axes in (found.m, found.n, frozenset([fold.axis])))
    return (
        found
        if min(m, n) > 1 and m * n >= LEAST_TILE and (min(m, n, k) >= LEAST_FLOAT32 or not found.is_float32)
        else None
    )


@memoised
def dequantises(fold: Fold) -> bool:
    """Whether it multiplies a matrix that is computed from integer codes."""
    found = contraction(fold)
    sides = [] if found is None else [(found.left, found.m), (found.right, found.n)]
    loads = (x for factor, own in sides for x in walk([factor]) if isinstance(x, Load) and own & x.axes)
    return any(kind(x.dtype) == "i" and fold.axis in x.axes for x in loads)


def dots_in(nest: Nest) -> list[Fold]:
    return list(filter(as_dot, nest.folds))


@memoised
def matrix_and_vector(fold: Fold) -> tuple[Value, Value] | None:
    """Its factors, if just one of them has rows of its own."""
    if (found := contraction(fold)) is None or needs_dot(fold):
        return None
    m, n = (any(axis.extent != 1 for axis in side) for side in (found.m, found.n))
    return None if m == n else (found.left, found.right) if m else (found.right, found.left)


def matrix_vector_products(nest: Nest) -> list[Fold]:
    return list(filter(matrix_and_vector, nest.folds))


def _at_most(axes: frozenset[Axis]) -> float:
    """A dynamic size may grow far beyond its hint."""
    fixed = (type(axis.extent) is int or varies(axis.extent) for axis in axes)
    return math.prod(estimate(axis.extent) for axis in axes) if all(fixed) else math.inf
