"""Takes sums that a softmax weights, such as an entropy or a divergence, in the pass that finds its maximum.

    m = reduce(maximum, [x[r] ...]); e = reduce(add, [exp(x[r] - m - k) * (x[r] - m - k) ...])
becomes
    m, s, t = reduce(..., [(x[r], 1, 0) ...]); e = exp(-k) * (t - k * s)

`s` and `t` are the sums of `exp(x - m)` and of `exp(x - m) * (x - m)`. Both are repaired whenever the maximum grows, so
nothing is ever measured from far away, and no digits cancel. A term may use the maxima of other rows as well.
"""

import functools
import math
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from millihenry.ir.folds import Values, combiner, online_softmax, reduce, simple_op
from millihenry.ir.index.arithmetic import guard
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.index.ranges import interval
from millihenry.ir.loops import with_results
from millihenry.ir.program import Nest
from millihenry.ir.rewrite import Rewriter, substitute
from millihenry.ir.values import Apply, Combiner, Const, Fold, Node, Projection, Value, apply, const, holds, walk, where

MOST_TERMS = 2**24  # that a total leaves room for


class _Affine(NamedTuple):
    """`own + rest`, plus a multiple of `y - max(y)` for some maxima. Only `own` and the y vary along the sum."""

    gaps: Mapping[Fold, float]
    own: Value
    rest: Value

    def negated(self) -> "_Affine":
        return _Affine({peak: -each for peak, each in self.gaps.items()}, -self.own, -self.rest)

    def plus(self, other: "_Affine") -> "_Affine":
        gaps = {peak: self.gaps.get(peak, 0) + other.gaps.get(peak, 0) for peak in (*self.gaps, *other.gaps)}
        return _Affine(gaps, _sum(self.own, other.own), _sum(self.rest, other.rest))


class _Weighted(NamedTuple):
    """The sum of `scale * exp(x - peak) * term`."""

    peak: Fold
    scale: Value
    term: _Affine


def with_weighted_sums(nest: Nest, extents: Collection[Index]) -> Nest:
    """For the sums along axes of these extents."""
    sums = [
        fold
        for fold in nest.folds
        if fold.at is None and simple_op(fold.combine) == "add" and fold.height > 1 and fold.axis.extent in extents
    ]
    found = {fold: parts for fold in sums if fold.axes <= {*nest.axes} and (parts := _weighted(fold))}
    if not found:
        return nest
    first = next(iter(found))
    axis, dtype = first.axis, first.operands[0].dtype
    alike = {fold: parts for fold, parts in found.items() if _kind(fold) == _kind(first)}
    peaks = list(dict.fromkeys(peak for parts in alike.values() for peak in (parts.peak, *parts.term.gaps)))
    # Eager's weights add up to 1. Scaled by this, a total overflows no sooner than eager's.
    unit = 2.0 ** -math.ceil(math.log2(max(min(interval(axis.extent)[1], MOST_TERMS), 1)))
    shifts = [
        (peaks.index(parts.peak), tuple(unit * parts.term.gaps.get(peak, 0) for peak in peaks))
        for parts in alike.values()
    ]
    rows = [each for peak in peaks for each in (_along(axis, peak, peak.operands[0]), const(1, dtype))]
    terms = [_along(axis, fold, parts.term.own * unit) for fold, parts in alike.items()]
    results = reduce(_repairing(dtype, len(peaks), shifts), axis, [*rows, *terms])
    statistics = {peak: results[2 * n : 2 * n + len(peak.operands)] for n, peak in enumerate(peaks)}
    renewed = Rewriter({Projection(peak, n): x for peak, each in statistics.items() for n, x in enumerate(each)})
    totals = {}
    for (fold, parts), total, (own, _) in zip(alike.items(), results[len(rows) :], shifts, strict=True):
        scale, rest = renewed.value(parts.scale), renewed.value(parts.term.rest)
        whole = total * scale * (1 / unit) + rest * (results[2 * own + 1] * scale)
        totals[fold] = [where(holds(guard(axis.extent - 1)), whole, 0)]
    return with_results(nest, statistics | totals)


def _kind(fold: Fold) -> tuple[object, ...]:
    return fold.axis.extent, fold.axes, fold.operands[0].dtype


def _along(axis: Axis, fold: Fold, x: Value) -> Value:
    return substitute(x, {fold.axis: axis})


def _is_zero(x: Value) -> bool:
    return isinstance(x, Const) and x.value == 0


def _sum(a: Value, b: Value) -> Value:
    return b if _is_zero(a) else a if _is_zero(b) else a + b


def _repairing(dtype: torch.dtype, count: int, shifts: Sequence[tuple[int, Sequence[float]]]) -> Combiner:
    """Over `count` pairs of a maximum and its sum, and then a total for each of `shifts`.

    One of those says which pair weights the total, and by how much its terms move as each maximum does.
    """

    def merge(a: Values, b: Values) -> Values:
        merged, sides = list[Value](), list[list[tuple[Value, Value]]]()  # for each side its gap, and its exponential
        for n in range(0, 2 * count, 2):
            gap = where(apply("eq", a[n], b[n]), 0, a[n] - b[n])  # equal infinities must not be subtracted
            lesser = apply("fast_exp", -apply("abs", gap))
            scales = where(gap < 0, lesser, 1), where(gap < 0, 1, lesser)
            sides.append([(apply("minimum", gap, 0), scales[0]), (apply("minimum", -gap, 0), scales[1])])
            merged += apply("maximum", a[n], b[n]), apply("fma", a[n + 1], scales[0], b[n + 1] * scales[1])
        for slot, (own, weights) in enumerate(shifts, 2 * count):
            parts = []
            for side, state in enumerate((a, b)):
                scale, mass = sides[own][side][1], state[2 * own + 1]
                moves = [sides[n][side][0] * weight for n, weight in enumerate(weights) if weight]
                moved = where(mass > 0, mass * scale * functools.reduce(operator.add, moves), 0) if moves else None
                parts.append(state[slot] * scale if moved is None else apply("fma", state[slot], scale, moved))
            merged.append(parts[0] + parts[1])
        return merged

    return combiner(merge, [dtype] * (2 * count + len(shifts)), [-math.inf, 0] * count + [0] * len(shifts))


def _weighted(fold: Fold) -> _Weighted | None:
    """Of the factors that vary along the sum, one must be the exponential. The others must be affine together."""
    pending, scales, others, peak = [fold.operands[0]], list[Value](), list[Value](), None
    if not pending[0].dtype.is_floating_point:
        return None
    for x in pending:
        match x:
            case _ if fold.axis not in x.axes:
                scales.append(x)
            case Apply("mul", factors):
                pending += factors
            case Apply("div" | "fast_div", (above, below)) if fold.axis not in below.axes:
                pending += above, apply("div", const(1, x.dtype), below)
            case Apply("exp" | "fast_exp" as exp, (power,)) if peak is None and (gap := _centred(power, fold)):
                (peak,) = gap.gaps
                scales.append(apply(exp, gap.rest))
            case _:
                others.append(x)
    term = _affine(functools.reduce(operator.mul, others), fold) if others and peak else None
    return _Weighted(peak, functools.reduce(operator.mul, scales), term) if peak and term else None


def _centred(x: Value, fold: Fold) -> _Affine | None:
    """If it is `y - max(y) + rest`."""
    found = _affine(x, fold)
    return found if found and [*found.gaps.values()] == [1] and _is_zero(found.own) else None


def _affine(x: Value, fold: Fold) -> _Affine | None:
    zero = const(0, x.dtype)
    if fold.axis not in x.axes:
        return _Affine({}, zero, x)
    if not _needs_a_pass(x, fold):
        return _Affine({}, x, zero)
    match x:
        case Apply("sub", (y, Projection(peak, 0) as most)) if _is_peak(peak, y, fold):
            return _Affine({peak: 1}, zero, most - most)  # NaN, as in eager, if the maximum is infinite
        case Apply("add" | "sub" as op, (a, b)) if (left := _affine(a, fold)) and (right := _affine(b, fold)):
            return left.plus(right if op == "add" else right.negated())
        case Apply("neg", (a,)) if found := _affine(a, fold):
            return found.negated()
    return None


def _needs_a_pass(x: Node, fold: Fold) -> bool:
    return any(
        isinstance(node, Fold) and (node.at is not None or node.axis.extent == fold.axis.extent) for node in walk([x])
    )


def _is_peak(peak: Fold, y: Value, fold: Fold) -> bool:
    is_online = peak.combine is online_softmax(y.dtype) and peak.operands[1] is const(1, y.dtype)
    is_alike = peak.at is None and _kind(peak) == _kind(fold) and _along(fold.axis, peak, peak.operands[0]) is y
    return is_alike and (is_online or simple_op(peak.combine) == "maximum") and not _needs_a_pass(y, fold)
