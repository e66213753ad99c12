"""Unrolls a reduction of a few terms whose result outnumbers all that it reads, as distances between points do.

    d[i, j] = reduce(add, [a[i, k] * b[j, k] for k in range(2)])
becomes
    d[i, j] = a[i, 0] * b[j, 0] + a[i, 1] * b[j, 1]

Without the fold it is a producer like any other, which `inline` can keep out of memory.
"""

from millihenry.ir.access import points
from millihenry.ir.loops import per_nest, unrolled, with_results
from millihenry.ir.program import Nest, Program
from millihenry.ir.values import Fold, Load, walk

MOST_TERMS = 8


def unroll_folds(program: Program) -> Program:
    def spelled_out(nest: Nest) -> Nest:
        short = filter(_is_short_outer_product, nest.folds)
        return with_results(nest, {fold: unrolled(fold.combine, fold.axis, fold.operands) for fold in short})

    return per_nest(program, spelled_out)


def _is_short_outer_product(fold: Fold) -> bool:
    count = fold.axis.extent
    if fold.at is not None or fold.order or fold.height > 1 or type(count) is not int or not 0 < count <= MOST_TERMS:
        return False
    return all(points(node.axes) < points(fold.axes) for node in walk(fold.operands) if isinstance(node, Load))
