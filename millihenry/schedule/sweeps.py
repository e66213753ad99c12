"""In which loops of a kernel each value is computed. A dimension may be swept by several loops."""

import collections
import operator
from collections.abc import Collection
from typing import NamedTuple

from millihenry.ir import repair
from millihenry.ir.contraction import dots_in
from millihenry.ir.index.atoms import Axis
from millihenry.ir.program import Effect, Nest, roots_of
from millihenry.ir.values import Fold, Node, walk


class Sweep(NamedTuple):
    axis: Axis
    level: int  # folds along the axis that have the same one share the sweep


Place = tuple[Sweep, ...]  # the outermost first
Places = dict[Node | Effect, set[Place]]


def places(nest: Nest, loops: Collection[Axis]) -> Places:
    """A value is hoisted out of the loops that it does not use. A fold counts as inside its own."""
    found: Places = collections.defaultdict(set)
    pending: list[tuple[Node, Place]] = []
    level = repair.level if dots_in(nest) else operator.attrgetter("height")
    needed = set(walk(root for effect in nest.effects if {*effect.axes} & {*loops} for root in roots_of(effect)))
    beside = {
        fold.axis: level(fold)
        for fold in sorted(nest.folds, key=level)
        if needed.isdisjoint([fold, repair.running_peak(fold)])
    }
    for effect in nest.effects:
        place = tuple(Sweep(axis, beside.get(axis, 0)) for axis in effect.axes if axis in loops)
        found[effect].add(place)
        pending += ((root, place) for root in roots_of(effect))
    while pending:
        node, place = pending.pop()
        while place and place[-1].axis not in node.axes:
            place = place[:-1]
        if isinstance(node, Fold) and node.axis in loops and node.at is None:
            place = (*place, Sweep(node.axis, level(node)))
        if place not in found[node]:
            found[node].add(place)
            pending += ((each, place) for each in node.inputs)
    return found
