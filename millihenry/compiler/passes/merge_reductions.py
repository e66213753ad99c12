"""On a row too long for registers, computes a statistic in the same sweep as the one that it depends on.

With `m` the maximum of x and `mean` its mean, for any k:

    sum(exp(x - k))   == sum(exp(x - m)) * exp(m - k)
    sum((x - k) ** 2) == sum((x - mean) ** 2) + n * (mean - k) ** 2

and both right-hand sums have a one-sweep combine function.
"""

from __future__ import annotations

from millihenry.codegen.traffic import row_axes
from millihenry.compiler.passes.rows import rows_per_program, too_few_rows
from millihenry.ir.atoms import estimate, varies
from millihenry.ir.folds import moments, online_softmax, reduce, simple_op
from millihenry.ir.index import guard
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import Rewriter, substitute
from millihenry.ir.values import Apply, Fold, Node, Pick, Value, apply, const, holds, walk, where


def merge_reductions(program: Program) -> Program:
    return program.with_body([_merged(each, program) if isinstance(each, Nest) else each for each in program.body])


def _merged(nest: Nest, program: Program) -> Nest:
    is_rewritten = any(set(store.axes) - set(row_axes(nest)) for store in nest.stores)
    longest_held = program.target.row // (1 if is_rewritten else 2)  # for statistics alone, a loop is as good
    for fold in nest.folds:
        if fold.height > 1 and fold.at is None and fold.axes <= set(nest.axes) and simple_op(fold.combine) == "add":
            held = estimate(fold.axis.extent) * rows_per_program(nest, program) <= longest_held
            if (varies(fold.axis.extent) or not held or too_few_rows(nest, program)) and (changes := _one_sweep(fold)):
                rewriter = Rewriter()
                rewriter.done.update(changes)
                return _merged(nest.rebuilt(rewriter), program)
    return nest


def _earlier(fold: Fold, op: str, x: Value, k: Value) -> Pick | None:
    """The reduction of x by `op`, along the same axis, that k depends on."""
    if fold.axis in k.axes:
        return None
    reductions = (node for node in walk([k], into_folds=False) if isinstance(node, Fold) and node.at is None)
    for node in reductions:
        is_alike = simple_op(node.combine) == op and node.axis.extent == fold.axis.extent
        if is_alike and substitute(node.operands[0], {node.axis: fold.axis}) is x:
            return Pick(node, 0)
    return None


def _one_sweep(fold: Fold) -> dict[Node, Value] | None:
    axis, total = fold.axis, Pick(fold, 0)
    match fold.operands[0]:
        case Apply("fast_exp", (Apply("sub", (x, k)),)) if (peak := _earlier(fold, "maximum", x, k)) is not None:
            new_peak, scaled = reduce(online_softmax(x.dtype), axis, [x, const(1, x.dtype)])
            rewriter = Rewriter()
            rewriter.done[peak] = new_peak
            rescaled = scaled * apply("fast_exp", new_peak - rewriter.value(k))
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
