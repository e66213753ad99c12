"""Keeps inside their buffers the loads that are hoisted out of a loop which may be empty.

Such a load runs although the loop does not, and its address is in range only if the loop has a step.
"""

from dataclasses import replace

from millihenry.ir.index.arithmetic import between
from millihenry.ir.index.atoms import Axis
from millihenry.ir.index.ranges import at_most
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Fold, Load, Node, load
from millihenry.schedule.space import Outline


class _KeepInside(Rewriter):
    def __init__(self, may_be_empty: set[Axis]) -> None:
        super().__init__()
        self.may_be_empty = may_be_empty

    def node(self, node: Node) -> Node:
        new = super().node(node)
        if not isinstance(new, Load) or self.may_be_empty <= node.axes:
            return new
        (address,), (size,) = new.index, new.buffer.shape
        return load(new.buffer, new.index, (*new.guard, *between(0, address, size)))

    def fold(self, node: Fold) -> Fold:
        """Its axis is a dimension of the outline, so it keeps its name."""
        at = None if node.at is None else self.index(node.at)
        return type(node)(node.combine, self.index(node.axis), tuple(map(self.value, node.operands)), at, node.reverse)


def safe_to_hoist(outline: Outline) -> Outline:
    may_be_empty = {dim.axis for dim in outline.dims if not at_most(1, dim.axis.extent)}
    if not may_be_empty:
        return outline
    guarded = _KeepInside(may_be_empty)
    dims = tuple(replace(dim, axis=guarded.index(dim.axis)) for dim in outline.dims)
    return Outline(outline.nest.rebuilt(guarded), dims, outline.vector)
