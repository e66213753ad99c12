"""Loop interchange: makes a reduction over several dimensions walk them with the contiguous one innermost.

    reduce(add, [x[r % 8, r // 8] for r in range(32)])
becomes
    reduce(add, [x[r // 4, r % 4] for r in range(32)])

Lowerings follow eager's strides, but inlining a copy can put another layout beneath them. Reductions take any order.
"""

from millihenry.ir.index.arithmetic import exact_quotient, linear, unflatten
from millihenry.ir.index.atoms import Axis, FloorDiv, Index, axes_of, varies
from millihenry.ir.loops import per_nest, reindexed, with_results
from millihenry.ir.program import Nest, Program
from millihenry.schedule.reductions import main_address


def order_folds(program: Program) -> Program:
    def ordered(nest: Nest) -> Nest:
        innermost = (fold for fold in nest.folds if fold.height == 1 and fold.at is None and not fold.order)
        turns = {fold: _turned(fold.axis, main_address(nest, program)) for fold in innermost}
        return with_results(nest, {fold: reindexed(fold, fold.axis, turn) for fold, turn in turns.items() if turn})

    return per_nest(program, ordered, with_dots=False)


def _turned(axis: Axis, address: Index) -> Index | None:
    """The axis with its outermost digit moved innermost, if that digit is the contiguous one."""
    for atoms, weight in linear(address).items():
        match atoms:
            case (FloorDiv(left=left, right=unit),) if left is axis and weight == 1 and not varies(axis.extent):
                is_packed = axis not in axes_of(address - atoms[0])  # its other digit picks a part of one element
                if not is_packed and (count := exact_quotient(axis.extent, unit)) is not None:
                    rest, digit = unflatten(axis, [unit, count])
                    return digit * unit + rest
    return None
