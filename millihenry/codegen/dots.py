"""Lowers a contraction to a dot of two blocks, each computed with just its own two dimensions."""

from millihenry.codegen import accesses
from millihenry.codegen import kernel as K
from millihenry.codegen.scalars import blocks, full
from millihenry.codegen.scope import Scope
from millihenry.ir.index.atoms import Axis
from millihenry.ir.values import Fold, Load, Predicate, Value, const, walk, where
from millihenry.schedule.dots import Dot


def zeros(fold: Fold, scope: Scope) -> K.Expr:
    tiled = scope.context.grid.dots[fold]
    return full(const(0, fold.operands[0].dtype), scope.framed((tiled.row, tiled.column)).shape(fold.axes))


def dot(fold: Fold, tiled: Dot, scope: Scope, total: K.Expr | None = None) -> K.Expr:
    """Of one block along the sum, added to `total`."""
    left, right = (_operand(factor, fold.axis, scope.framed(frame)) for factor, frame in tiled.frames(fold.axis))
    if fold.order == "mma":
        left, right = _unpermuted(left, tiled.left), _unpermuted(right, tiled.right)
    return K.Dot(left, right, total or zeros(fold, scope), tiled.is_tf32)


def _operand(factor: Value, axis: Axis, scope: Scope) -> K.Expr:
    if isinstance(factor, Load) and (tile := accesses.load_tile(factor, scope.hoisted(factor.axes))):
        return tile
    return blocks([_zeroed(factor, axis, scope)], factor.axes, scope)[0]


def _unpermuted(block: K.Expr, factor: Value) -> K.Expr:
    """Triton deals the terms out to `mma` in another order if it sees that a factor comes from narrower loads.

    It does not look through a reduction, even of one element.
    """
    loads = (x for x in walk([factor], into_folds=False) if isinstance(x, Load))
    if all(x.dtype.itemsize >= factor.dtype.itemsize for x in loads):
        return block
    return K.Reduce("add", (K.reshape(block, (*block.shape, K.Side(block.shape[0].axis, 1))),), len(block.shape))


def _zeroed(factor: Value, axis: Axis, scope: Scope) -> Value:
    """Past the end of the sum. Both factors must be, since zero times a stray NaN is NaN."""
    inside = tuple(scope.context.grid.inside([axis]))
    if isinstance(factor, Load):  # its own mask does it, so that it is still copied asynchronously
        return Load(factor.buffer, factor.index, factor.guard + inside)
    return where(Predicate(inside), factor, 0) if inside else factor
