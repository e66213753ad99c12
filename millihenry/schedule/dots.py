"""How a dot sits in a tiling: which dimensions are its rows and columns, and which of its accesses TMA can make."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from millihenry.ir.access import Access, affine, without
from millihenry.ir.contraction import as_dot, dots_in
from millihenry.ir.index.arithmetic import ceildiv, exact_quotient
from millihenry.ir.index.atoms import Axis, Index, axes_of, varies
from millihenry.ir.index.ranges import at_most, factor
from millihenry.ir.interning import memoised
from millihenry.ir.program import Nest, Store
from millihenry.ir.values import Fold, Load, Node, Value, walk
from millihenry.schedule.space import VECTOR_BYTES

LEAST_BLOCK = 16  # of each side of a dot; along the sum, in elements of up to two bytes
WARP_GROUP_ROWS = 64  # of Hopper's asynchronous instruction, which a smaller dot cannot use
LARGEST_BOX = 256  # elements along each side of a TMA copy


class Dot(NamedTuple):
    left: Value
    right: Value
    row: Axis
    column: Axis
    is_tf32: bool

    def frames(self, axis: Axis) -> list[tuple[Value, tuple[Axis, Axis]]]:
        """Each factor, with the two dimensions of its block."""
        return [(self.left, (self.row, axis)), (self.right, (axis, self.column))]


class Descriptor(NamedTuple):
    """A tensor map: a view of a flat buffer, whose last dimension is contiguous."""

    axes: tuple[Axis, ...]
    strides: tuple[Index, ...]
    offset: Index
    matrix: Index | None  # where the block lies along the first of three dimensions


def tiled_dots(nest: Nest, blocks: Mapping[Axis, int]) -> dict[Fold, Dot]:
    """A dot that feeds the left factor of another has that one's rows, so that its result stays in registers."""
    dots, rows, reduced = {}, dict[Node, Axis](), {fold.axis for fold in nest.folds}
    for fold in reversed(dots_in(nest)):
        if dot := _tiled_dot(fold, blocks, rows.get(fold), reduced):
            dots[fold] = dot
            rows = dict.fromkeys(_folds_in(dot.left, fold.axis), dot.row) | rows
    return dict(reversed(dots.items()))


@memoised
def _folds_in(factor: Value, axis: Axis) -> list[Node]:
    return [node for node in walk([factor], lambda node: axis not in node.axes, False) if isinstance(node, Fold)]


def _tiled_dot(fold: Fold, blocks: Mapping[Axis, int], row: Axis | None, reduced: Collection[Axis]) -> Dot | None:
    """None unless the blocks give it one row dimension and one column dimension. It is then an ordinary reduction."""
    if (found := as_dot(fold)) is None or blocks[fold.axis] < least_depth(found.left):
        return None
    m, n, batch = (
        [axis for axis in axes if blocks[axis] > 1] for axes in (found.m, found.n, fold.axes - found.m - found.n)
    )
    if (len(m), len(n), len(batch)) != (1, 1, 0) or min(blocks[m[0]], blocks[n[0]]) < LEAST_BLOCK:
        return None
    if fold.order == "mma" and max(blocks[m[0]], blocks[n[0]]) < WARP_GROUP_ROWS:  # it would take another instruction
        return None

    def suits_the_left(factor: Value, axis: Axis) -> tuple[bool, ...]:
        """Only the left factor can come straight from registers, and only along the columns is a reduction cheap."""
        return (
            blocks[axis] >= WARP_GROUP_ROWS,
            axis is row,
            factor.height > 0,
            axis not in reduced,
            not isinstance(factor, Load),
        )

    if suits_the_left(found.right, n[0]) > suits_the_left(found.left, m[0]):
        return Dot(found.right, found.left, n[0], m[0], found.is_tf32)
    return Dot(found.left, found.right, m[0], n[0], found.is_tf32)


def can_flatten(factors: Iterable[Value], loops: Collection[Axis]) -> bool:
    """Whether a persistent program's loop over tiles can merge with its inner loop, to prefetch the next tile.

    Triton 3.6 fails to build that if it would fetch a factor in only some of the iterations.
    """
    return len(loops) == 1 and all(x.axes.intersection(loops) for x in factors if isinstance(x, Load))


def least_depth(factor: Value) -> int:
    return LEAST_BLOCK * (2 if factor.dtype.itemsize == 1 else 1)


def is_streamed(access: Access, modes: Mapping[Axis, str]) -> bool:
    """Whether a loop loads a new block of it in each step, which is then worth a descriptor even if it is no factor."""
    return isinstance(access, Load) and any(modes[axis] == "loop" for axis in access.axes)


def descriptor(access: Access, blocks: Mapping[Axis, int]) -> Descriptor | None:
    """If TMA can copy the access's block, given a buffer that is aligned."""
    wide = frozenset(axis for axis in access.axes if blocks[axis] > 1)
    if len(wide) != 2 or max(blocks[axis] for axis in wide) > LARGEST_BOX or not (found := _view(access, wide)):
        return None
    return None if blocks[found.axes[-1]] * access.buffer.dtype.itemsize % VECTOR_BYTES else found


@memoised
def _view(access: Access, wide: frozenset[Axis]) -> Descriptor | None:
    """Along two axes, whatever the blocks."""
    (address,), size, is_store = access.index, access.buffer.dtype.itemsize, isinstance(access, Store)
    strides = {axis: stride for axis, stride in affine(address)[0].items() if axis in wide}
    axes = sorted(strides, key=lambda axis: strides[axis] == 1)
    rest = without(address, strides)
    if access.guard or getattr(access, "combine", None) or access.buffer.dtype == torch.bool or size not in (1, 2, 4):
        return None
    if len(axes) != 2 or strides[axes[1]] != 1:
        return None
    aligned = [rest, strides[axes[0]], *[axes[1].extent] * is_store]
    fits = all(not varies(a.extent) and at_most(1, a.extent) and at_most(1, strides[a]) for a in axes)
    if not fits or any(factor(each) * size % VECTOR_BYTES for each in aligned) or axes_of(rest) & {*axes}:
        return None
    if not varies(rest):
        return Descriptor(tuple(axes), (strides[axes[0]], 1), rest, None)
    # However the batch is laid out, one more dimension can count through it.
    step, reach = factor(rest), sum((axis.extent - 1) * strides[axis] for axis in axes)
    batch = Axis("batch", ceildiv(access.buffer.numel - reach, step))
    return Descriptor((batch, *axes), (step, strides[axes[0]], 1), 0, exact_quotient(rest, step))
