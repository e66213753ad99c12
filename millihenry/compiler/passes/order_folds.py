"""Makes a reduction over several dimensions walk them as memory has them, with the contiguous one innermost.

Lowerings follow eager's strides, but inlining a copy can put another layout beneath them. Reductions take any order.
"""

from __future__ import annotations

from millihenry.compiler.passes.rows import main_address
from millihenry.ir.atoms import Axis, FloorDiv, Index, varies
from millihenry.ir.folds import reduce
from millihenry.ir.index import exact_quotient, linear, unflatten
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import Rewriter, Substitution
from millihenry.ir.values import Pick


def order_folds(program: Program) -> Program:
    return program.with_body([_ordered(each, program) if isinstance(each, Nest) else each for each in program.body])


def _ordered(nest: Nest, program: Program) -> Nest:
    rewriter = Rewriter()
    for fold in nest.folds:
        if fold.height == 1 and fold.at is None and (position := _turned(fold.axis, main_address(nest, program))):
            results = reduce(fold.combine, fold.axis, [*map(Substitution({fold.axis: position}).value, fold.operands)])
            rewriter.done.update({Pick(fold, slot): result for slot, result in enumerate(results)})
    return nest.rebuilt(rewriter) if rewriter.done else nest


def _turned(axis: Axis, address: Index) -> Index | None:
    """The axis with its outermost digit moved innermost, if that digit is the contiguous one."""
    for atoms, weight in linear(address).items():
        match atoms:
            case (FloorDiv(left=left, right=unit),) if left is axis and weight == 1 and not varies(axis.extent):
                if (count := exact_quotient(axis.extent, unit)) is not None:
                    rest, digit = unflatten(axis, [unit, count])
                    return digit * unit + rest
    return None
