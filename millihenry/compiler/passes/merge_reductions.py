"""Online reductions: computes dependent statistics of a long row in one pass, where that is estimated to be faster.

    m = reduce(maximum, [x[r] ...]); s = reduce(add, [fast_exp(x[r] - m) ...])
becomes
    m, s = reduce(online_softmax, [(x[r], 1) ...])

With `m` the maximum of x and `mean` its mean, for any k, `sum(exp(x - k))` is `sum(exp(x - m)) * exp(m - k)`, and
`sum((x - k) ** 2)` is `sum((x - mean) ** 2) + n * (mean - k) ** 2`. Both right-hand sums have a one-pass combiner.
"""

from collections.abc import Collection

from millihenry.compiler.passes.fusion.splits import MARGIN, fastest
from millihenry.compiler.passes.weighted_sums import with_weighted_sums
from millihenry.ir.folds import moments, online_softmax, reduce, simple_op
from millihenry.ir.index.arithmetic import guard
from millihenry.ir.index.atoms import Index, varies
from millihenry.ir.loops import per_nest
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import Rewriter, substitute
from millihenry.ir.values import Apply, Fold, Node, Projection, Value, apply, const, holds, walk, where
from millihenry.schedule import estimates
from millihenry.schedule.reductions import may_be_long


def merge_reductions(program: Program) -> Program:
    return per_nest(program, lambda nest: _fastest_form(nest, program), with_dots=False)


def _fastest_form(nest: Nest, program: Program) -> Nest:
    """Fewer passes take more instructions."""
    long = {fold.axis.extent for fold in nest.folds if fold.height > 1 and may_be_long(fold, nest, program)}
    online = _merged(nest, long)
    forms = list(dict.fromkeys([nest, online, with_weighted_sums(online, long)]))
    if len(forms) == 1 or any(map(varies, long)) or not estimates.is_priced(nest, program):
        return forms[-1]
    # A tie goes to the plain form, since the caches serve its later passes better than is estimated.
    return min(forms, key=lambda form: fastest(form, program).seconds * (1 if form is nest else MARGIN))


def _merged(nest: Nest, extents: Collection[Index]) -> Nest:
    for fold in nest.folds:
        is_sum = fold.at is None and simple_op(fold.combine) == "add" and fold.axis.extent in extents
        if changes := is_sum and fold.height > 1 and fold.axes <= {*nest.axes} and _online(fold):
            return _merged(nest.rebuilt(Rewriter(changes)), extents)
    return nest


def with_online_softmax(nest: Nest) -> Nest:
    """Whatever the length of the rows, for a pass that will take them a piece at a time."""
    for fold in nest.folds:
        is_sum = fold.at is None and simple_op(fold.combine) == "add" and fold.height > 1
        if is_sum and getattr(fold.operands[0], "op", None) == "fast_exp" and (changes := _online(fold)):
            return with_online_softmax(nest.rebuilt(Rewriter(changes)))
    return nest


def _earlier(fold: Fold, op: str, x: Value, k: Value) -> Projection | None:
    """The reduction of x by `op`, along the same axis, that k depends on."""
    if fold.axis in k.axes:
        return None
    reductions = (node for node in walk([k], into_folds=False) if isinstance(node, Fold) and node.at is None)
    for node in reductions:
        is_alike = simple_op(node.combine) == op and node.axis.extent == fold.axis.extent
        if is_alike and substitute(node.operands[0], {node.axis: fold.axis}) is x:
            return Projection(node, 0)
    return None


def _online(fold: Fold) -> dict[Node, Value] | None:
    axis, total = fold.axis, Projection(fold, 0)
    match fold.operands[0]:
        case Apply("fast_exp", (Apply("sub", (x, k)),)) if (peak := _earlier(fold, "maximum", x, k)) is not None:
            new_peak, scaled = reduce(online_softmax(x.dtype), axis, [x, const(1, x.dtype)])
            rescaled = scaled * apply("fast_exp", new_peak - Rewriter({peak: new_peak}).value(k))
            return {peak: new_peak, total: where(holds(guard(axis.extent - 1)), rescaled, 0)}
        case Apply("mul", (Apply("sub", (x, k)) as gap, same)) if gap is same and x.dtype.is_floating_point:
            scanned = any(isinstance(node, Fold) and node.at is not None for node in walk([x]))  # no first on its own
            if not scanned and _earlier(fold, "add", x, k) is not None:
                # Measured from the first element, so that a large mean costs the running one no digits.
                first = substitute(x, {axis: 0}, guard(axis.extent - 1))
                mean, squares, count = reduce(moments(x.dtype), axis, [x - first, const(0, x.dtype), const(1, x.dtype)])
                off = mean - (k - first)
                return {total: where(count > 0, squares + count * off * off, 0)}
    return None
