"""Sums of `exp(x - m)`, for m the maximum of x, can be taken beside that maximum, in the same pass.

With the maximum so far in place of m, a total is repaired by the factor `exp(old - new)` whenever the maximum grows.
Nothing here looks inside x, nor at what multiplies the exponential.
"""

import torch

from millihenry.ir.folds import simple_op
from millihenry.ir.index.atoms import Axis
from millihenry.ir.interning import memoised
from millihenry.ir.rewrite import substitute
from millihenry.ir.values import Apply, Fold, Projection, Value, cast, walk


def unrounded(x: Value) -> Value:
    """Without the conversions between floats that end it."""
    while isinstance(x, Apply) and x.op == "cast" and x.operands[0].dtype.is_floating_point:
        if not x.dtype.is_floating_point:
            break
        x = x.operands[0]
    return x


def shift_of(x: Value, axis: Axis) -> Fold | None:
    """The fold m, if x is `exp(y - m)` but for roundings, and m the maximum of y along the axis. So x is at most 1."""
    match unrounded(x):
        case Apply("exp" | "fast_exp", (gap,)) if isinstance(gap := unrounded(gap), Apply) and gap.op == "sub":
            y, shift = gap.operands
        case _:
            return None
    if not isinstance(found := unrounded(shift), Projection) or found.fold.at is not None:
        return None
    peak, narrow = found.fold, y.operands[0] if isinstance(y, Apply) and y.op == "cast" else y
    is_exact = shift is found or shift is cast(cast(found, narrow.dtype), y.dtype)
    is_alike = simple_op(peak.combine) == "maximum" and peak.axis.extent == axis.extent and axis not in peak.axes
    return peak if is_exact and is_alike and substitute(peak.operands[0], {peak.axis: axis}) is y else None


@memoised
def running_peak(fold: Fold) -> Fold | None:
    """The maximum that a sum can be taken beside. Both bind one axis, as they do in an outline."""
    peak = peak_of(fold)
    return peak if peak and peak.axis is fold.axis else None


@memoised
def peak_of(fold: Fold) -> Fold | None:
    """The maximum m, if the fold is a sum that has the factor `exp(-m)`, and uses m in no other way."""
    if fold.at is not None or simple_op(fold.combine) != "add" or fold.operands[0].dtype != torch.float32:
        return None

    def earlier(x: Value) -> set[Fold]:
        folds = (node for node in walk([x]) if isinstance(node, Fold) and fold.axis not in node.axes)
        return {each for each in folds if each.axis.extent == fold.axis.extent}

    term, others = fold.operands[0], list[Value]()
    while (peak := shift_of(term, fold.axis)) is None:
        match term:
            case Apply("cast" | "tf32", (inner,), dtype) if dtype != torch.float16 and inner.dtype.is_floating_point:
                term = inner  # before the maximum is known a term is larger, which float16 might not hold
            case Apply("mul", (a, b)) if not (earlier(a) and earlier(b)):
                term, other = (a, b) if earlier(a) else (b, a)
                others.append(other)
            case Apply("div" | "fast_div", (a, b)) if not earlier(b):
                term = a
            case _:
                return None
    # A score under a finite mask, as a factor, would overflow the total before a live key repairs it.
    score = unrounded(substitute(peak.operands[0], {peak.axis: fold.axis}))
    return peak if isinstance(score, Projection) or score not in walk(others, into_folds=False) else None


def level(fold: Fold) -> int:
    """Folds along one axis that have the same level can share a pass."""
    return (running_peak(fold) or fold).height
