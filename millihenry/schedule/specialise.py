"""What a fast kernel may assume of dynamic sizes: that they divide as their hints do, and fit 32-bit indices."""

import math
from typing import Any

from millihenry.ir.access import stride_along
from millihenry.ir.index.arithmetic import NEVER, Guard, extreme, floordiv, guard, linear, mod, replace
from millihenry.ir.index.atoms import Atom, Axis, Binary, Index, Size, atoms_of, axes_of, estimate, leaves_of
from millihenry.ir.index.ranges import interval
from millihenry.ir.interning import memoised
from millihenry.ir.program import Effect, Nest
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Buffer, Load, Value
from millihenry.schedule.choice import choices
from millihenry.schedule.flatten import outline
from millihenry.schedule.space import Outline, large_accesses
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Choice

INT32_LIMIT = 2**31 - 2**21  # leaves room for a block that reaches past the end of a dimension
SIZE_CLASSES = [(0, 32, 16), (33, 1024, 256), (1025, 0, 8192)]  # from, to (or without end), and a typical size


class Resizing(Rewriter):
    """For one that replaces sizes, which the shapes of flat buffers hold too."""

    def buffer(self, buffer: Buffer) -> Buffer:
        return Buffer(buffer.name, buffer.dtype, self.all(buffer.shape), buffer.place)

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        return Load(self.buffer(buffer), index, guard(*conditions))


class Divisibility(Resizing):
    """Writes each size that decides alignment as a multiple of what divides its hint, for us and Triton to see."""

    def __init__(self, nest: Nest, target: Target) -> None:
        super().__init__()
        deciding = []
        for access in large_accesses(nest):
            weights = linear(access.index[0])
            inner = [axis for axis in axes_of(access.index[0]) if stride_along(access.index[0], axis) == 1]
            outer = [weight for atoms, weight in weights.items() if weight not in (1, -1)]
            deciding += [axis.extent for axis in inner] + sorted(outer, key=lambda weight: abs(estimate(weight)))[:1]
            if any(estimate(axis.extent) % 2 and estimate(axis.extent) > target.row for axis in inner):
                deciding += access.buffer.shape  # long odd rows are read in whole vectors, up to the buffer's end
        self.units = {
            leaf: unit
            for index in deciding
            for leaf in leaves_of(index)
            if isinstance(leaf, Size) and (unit := math.gcd(leaf.hint, 32)) >= 4 and leaf.hint
        }
        self.originals: dict[Atom, Index] = {}

    def atom(self, atom: Atom) -> Index:
        if not isinstance(atom, Size) or atom not in self.units:
            return super().atom(atom)
        unit = self.units[atom]
        low, high = (
            None if end is None else sign * (sign * end // unit) for end, sign in ((atom.low, -1), (atom.high, 1))
        )
        count = Size(f"{atom.name}/{unit}", low, high, atom.hint // unit)
        self.originals[count] = floordiv(atom, unit)
        return unit * count

    @property
    def guards(self) -> list[Index]:
        return [-mod(size, unit) for size, unit in self.units.items()]

    def restore(self, index: Index) -> Index:
        return replace(index, lambda atom: self.originals.get(atom, atom))


def int32_guards(flat: Outline) -> Guard | None:
    """What must hold for 32-bit indices to do. Sums and products may wrap on the way; operands of the rest may not."""
    pending, ends = [*flat.nest.indices, *(dim.axis for dim in flat.dims)], []
    for index in pending:
        atoms = atoms_of(index)
        pending += (operand for atom in atoms for operand in atom.operands if operand not in pending)
        pending += (atom for atom in atoms if not isinstance(atom, Binary) and atom not in pending)
        for largest, limit in enumerate(interval(index)):
            if abs(limit) > INT32_LIMIT:
                end = extreme(index, bool(largest))
                if end is None or abs(estimate(end)) > INT32_LIMIT:
                    return None
                ends.append(INT32_LIMIT - end if largest else INT32_LIMIT + end)
    return guard(*ends)


@memoised
def specialised(effects: tuple[Effect, ...], target: Target) -> tuple[Outline, Choice, Divisibility]:
    """How addressed effects run while their sizes stay near the hints."""
    nest = Nest(effects)
    multiples = Divisibility(nest, target)
    space = outline(nest.rebuilt(multiples) if multiples.units else nest, target)
    return space, choices(space, target)[0], multiples


def size_classes(space: Outline) -> list[tuple[Guard, tuple[tuple[Axis, int], ...]]]:
    """For a nest with dots: a guard for each range of its longest dynamic dimension, and the extents to plan it for.

    The class of the hint comes first, and the last needs no guard.
    """
    dynamic = [dim.axis for dim in space.dims if dim.spread and type(dim.axis.extent) is not int]
    if not dynamic:
        return [((), ())]
    axis, classes = max(dynamic, key=lambda axis: estimate(axis.extent)), list[Any]()
    for low, high, typical in SIZE_CLASSES:
        conditions, is_hint = (
            guard(axis.extent - low, *[high - axis.extent] * bool(high)),
            low <= estimate(axis.extent) <= (high or math.inf),
        )
        if conditions != NEVER:
            classes.insert(0 if is_hint else len(classes), (conditions, () if is_hint else ((axis, typical),)))
    return [*classes[:-1], ((), classes[-1][1])]
