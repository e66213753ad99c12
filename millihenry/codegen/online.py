"""Takes sums of exponentials in the loop that finds their maximum, and repairs each total as that maximum grows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from millihenry.codegen import kernel as K
from millihenry.codegen.scalars import value
from millihenry.codegen.scope import Scope
from millihenry.ir.index.arithmetic import guard
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Fold, Projection, Value, apply, holds, where


@dataclass(eq=False, repr=False)
class Running(Value):
    """What is subtracted in place of a maximum, inside the loop that computes it."""

    peak: Fold

    def __post_init__(self) -> None:
        self._link()
        self.dtype, self.axes = self.peak.operands[0].dtype, self.peak.axes | {self.peak.axis}


def so_far(node: Running, scope: Scope) -> K.Expr:
    return scope.let(K.aligned(scope.folds[node.peak][0], scope.shape(node.peak.axes)), node.axes)


class Repairs:
    """For the folds of one loop, in which a maximum comes before the sums that use it."""

    def __init__(self, folds: Sequence[Fold], inner: Scope) -> None:
        self.peaks = {fold: peak for fold in folds if (peak := inner.context.grid.peak(fold)) in folds and peak}
        self.factors: dict[Fold, K.Expr] = {}
        self.others = {fold: fold for fold in inner.context.grid.nest.folds}

    def update(self, fold: Fold, old: Value, new: Value, inner: Scope) -> None:
        if fold in self.peaks.values():
            shift = where(apply("eq", new, -math.inf), 0, new)  # so that a row's masked start adds zeros, and not NaN
            inner.folds[fold], self.factors[fold] = [value(shift, inner)], value(apply("fast_exp", old - shift), inner)

    def term(self, fold: Fold, x: Value) -> Value:
        if (peak := self.peaks.get(fold)) is None:
            return x
        return Rewriter({**self.others, Projection(peak, 0): Running(peak)}).value(x)

    def repaired(self, fold: Fold, total: K.Expr, scope: Scope) -> K.Expr:
        if (peak := self.peaks.get(fold)) is None:
            return total
        return scope.assign(total * K.aligned(self.factors[peak], scope.shape(peak.axes)))

    def finish(self, scope: Scope) -> None:
        """A row whose maximum is -inf after all has the terms `exp(-inf - -inf)`."""
        for fold, peak in self.peaks.items():
            (total,) = scope.folds[fold]
            own = scope.framed(tuple(side.axis for side in total.shape))
            is_hidden = apply("eq", Projection(peak, 0), -math.inf) & holds(guard(fold.axis.extent - 1))
            scope.folds[fold] = [value(where(is_hidden, math.nan, own.register(total, fold.axes)), own)]
