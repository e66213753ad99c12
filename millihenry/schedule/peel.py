"""Alignment peeling: starts a long row at the 16-byte boundary before it, so that it keeps its vector accesses."""

from dataclasses import replace

from millihenry.ir.access import stride_along
from millihenry.ir.index.arithmetic import floordiv, mod, normal
from millihenry.ir.index.atoms import Axis, Index, axes_of, estimate, indirects_of
from millihenry.ir.index.ranges import factor
from millihenry.ir.loops import moved
from millihenry.ir.rewrite import Substitution
from millihenry.ir.sorting import sorts_in
from millihenry.ir.values import Fold, Node
from millihenry.schedule.space import Dim, Outline, large_accesses
from millihenry.schedule.target import Target


class _Shift(Substitution):
    def __init__(self, old: Axis, new: Axis, start: Index) -> None:
        super().__init__({old: new - start})
        self.old, self.new = old, new

    def leaves_alone(self, node: Node) -> bool:
        return not node.height and super().leaves_alone(node)

    def fold(self, node: Fold) -> Fold:
        axis = self.new if node.axis is self.old else node.axis
        operands = tuple(map(self.value, node.operands))
        return Fold(node.combine, axis, operands, None if node.at is None else axis, node.reverse)


def _is_better_plain(plain: Outline, dim: Dim, base: Index, target: Target) -> bool:
    """With 8 elements to a vector, peeling slows the accesses that it does not align, such as a norm's weights, and
    the edges of a long held row cost too many registers.
    """
    along = (each.index[0] for each in plain.nest.loads if stride_along(each.index[0], dim.axis) == 1)
    is_long = target.row // 4 < estimate(dim.axis.extent) <= target.row // 2
    return bool(plain.later_stores(dim)) and (is_long or any(factor(a - dim.axis - base) % plain.vector for a in along))


def peeled(plain: Outline, target: Target) -> Outline:
    if not plain.dims or not plain.dims[-1].contiguous or sorts_in(plain.nest):
        return plain
    *others, dim = plain.dims
    length, first = estimate(dim.axis.extent), large_accesses(plain.nest)[0].index[0]
    base = normal(first - dim.axis)
    if (
        4 * length < target.block
        or factor(base) % plain.vector == 0
        or not axes_of(base, dim.axis.extent) <= {other.axis for other in others if other.spread}
        or indirects_of(base)
        or any(dim.axis in effect.axes and not axes_of(base) <= set(effect.axes) for effect in plain.nest.effects)
        or any(dim.axis in other.axis.axes or other.contiguous for other in others)
        or any(fold.order and fold.axis is dim.axis for fold in plain.nest.folds)
        or any(scan.combine.identity is None for scan in plain.scans(dim))
        or (plain.vector > 4 and _is_better_plain(plain, dim, base, target))
        or (length <= target.row and (length - 1).bit_length() < (length + plain.vector - 2).bit_length())
    ):
        return plain
    start = normal(base - plain.vector * floordiv(base, plain.vector))  # in this form it cancels in addresses
    widened = Axis(dim.axis.name, normal(dim.axis.extent + mod(base, plain.vector)))
    nest = moved(plain.nest, _Shift(dim.axis, widened, start), {dim.axis: (widened,)})
    return Outline(nest, (*others, replace(dim, axis=widened, start=start)), plain.vector)
