"""Splits the outermost sums of a nest with too few tiles. Partial results are added up in a fixed order.

Sums of `exp(y - max(y))` are taken with each chunk's own maximum, and repaired as they are added up.
"""

import math
from collections.abc import Iterator, Sequence

from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import ceildiv, guard
from millihenry.ir.index.atoms import Axis, Index, estimate, varies
from millihenry.ir.loops import rfactor, stored, unused_names, with_results
from millihenry.ir.program import Nest, Program, Store
from millihenry.ir.repair import peak_of
from millihenry.ir.rewrite import Rewriter, substitute
from millihenry.ir.values import Apply, Const, Fold, Load, Projection, Value, apply, holds, load, reapply, walk, where
from millihenry.schedule import estimates
from millihenry.schedule.reductions import Split
from millihenry.schedule.target import target_of
from millihenry.schedule.tiling import power_of_two

STEP = 64  # that a chunk's length is a multiple of, at the usual size of a block
LEAST_STEPS = 4  # in a chunk

Results = dict[Fold, Sequence[Value]]


def splits(nest: Nest, program: Program, names: Iterator[str]) -> Iterator[list[Nest]]:
    top = max(nest.folds, key=lambda fold: fold.height)
    if any(fold.order for fold in nest.folds):
        return
    if not top.axes <= {*nest.axes} or any(varies(axis.extent) for axis in (*top.axes, top.axis)):
        return
    outermost = [x for x in walk((store.value for store in nest.stores), into_folds=False) if isinstance(x, Fold)]
    peak, length, step = peak_of(top), top.axis.extent, min(STEP, max(target_of(program).block // 8, 16))
    if peak is None:
        is_alike = all((fold.axis, fold.axes) == (top.axis, top.axes) for fold in outermost)
        if not is_alike or type(length) is not int or any({*store.axes} != {*nest.axes} for store in nest.stores):
            return  # what would be left is no plain kernel over the results
    elif any(peak not in (fold, peak_of(fold)) for fold in outermost):
        return
    # Masks make rows uneven, and more programs even them out.
    wanted = power_of_two((32 if peak else 4) / max(estimates.fills_the_gpu(top, program), 1e-9))
    longest = length if type(length) is int else max(estimate(length), estimates.GROWN)
    most = min(wanted, max(longest // (LEAST_STEPS * step), 1))
    for count in {most, most // 2, most // 4} - {0, 1}:
        chunk, unused = ceildiv(length, count * step) * step, unused_names(nest, *(f.axis for f in nest.folds))
        outer = Axis(next(unused), ceildiv(length, chunk) if type(length) is int else count)
        if peak is None:
            stores, results = _plain(nest, outermost, outer, chunk, next(unused), names)
        else:
            stores, results = _repaired(nest, peak, outermost, outer, Axis(next(unused), chunk), names)
        yield [Nest(tuple(stores), nest.origins), with_results(nest, results)]


def _layout(nest: Nest, fold: Fold, outer: Axis) -> list[Axis]:
    return [outer, *(axis for axis in nest.axes if axis in fold.axes)]


def _plain(
    nest: Nest, folds: list[Fold], outer: Axis, chunk: Index, name: str, names: Iterator[str]
) -> tuple[list[Store], Results]:
    inner, position = Split(chunk).within(folds[0].axis.extent, [outer], name)
    parts = {fold: rfactor(fold, [outer], inner, position, _layout(nest, fold, outer), names) for fold in folds}
    return [store for stores, _ in parts.values() for store in stores], {fold: parts[fold][1] for fold in folds}


def _repaired(
    nest: Nest, peak: Fold, folds: list[Fold], outer: Axis, inner: Axis, names: Iterator[str]
) -> tuple[list[Store], Results]:
    """Every chunk is as long as the others, since it is a side of a dot. What lies past the end is masked."""
    position = outer * inner.extent + inner
    inside = guard(peak.axis.extent - 1 - position)
    score = substitute(peak.operands[0], {peak.axis: position}, inside)
    masked = where(holds(inside), score, -math.inf)
    peaks = stored(next(names), _layout(nest, peak, outer), reduce_by("maximum", inner, masked))
    own = load(peaks.buffer, peaks.axes)
    stores, whole = [peaks], reduce_by("maximum", outer, own)
    results: Results = {peak: [whole]}
    for fold in (fold for fold in folds if fold is not peak):
        term = substitute(Rewriter({Projection(peak, 0): own}).value(fold.operands[0]), {fold.axis: position}, inside)
        term = _zero_outside(term, own, holds(inside), Rewriter({score: masked, own: peaks.value}))
        part = reduce_by("add", inner, term)
        stores.append(store := stored(next(names), _layout(nest, fold, outer), part))
        is_hidden = apply("eq", own, -math.inf) & (whole > -math.inf)
        repaired = where(is_hidden, 0, load(store.buffer, store.axes) * apply("fast_exp", own - whole))
        results[fold] = [reduce_by("add", outer, repaired)]
    return stores, results


def _zero_outside(term: Value, peak: Value, inside: Value, masking: Rewriter) -> Value:
    """Its exponential is masked through the score. Its other factors must then be finite, as a guarded load is."""
    match term:
        case Apply("exp" | "fast_exp") if peak in walk([term]):
            return masking.value(term)
        case Apply("div" | "fast_div", (above, below)) if peak in walk([above]):
            return reapply(term, [_zero_outside(above, peak, inside, masking), where(inside, below, 1)])
        case Apply(op, operands) if op in ("cast", "tf32") or peak in walk([term]):
            return reapply(term, [_zero_outside(x, peak, inside, masking) for x in operands])
    return term if isinstance(term, Const | Load) else where(inside, term, 0)
