"""Turns a scatter into a gather where each element can work out which updates land on it.

That holds for affine indices (slices, diagonals, overlapping windows), and for a loaded index of which there is one
a row. A gather needs no atomics and no fill, and it can be inlined.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field

from millihenry.codegen.traffic import points
from millihenry.compiler.passes.producers import solve
from millihenry.ir.atoms import Axis, Index, axes_of, estimate, varies
from millihenry.ir.folds import reduce_by
from millihenry.ir.index import between, ceildiv, equal, floordiv, guard, linear, loops, mod, normal, prod, unflatten
from millihenry.ir.program import Nest, Program, Statement, Store
from millihenry.ir.ranges import at_most
from millihenry.ir.rewrite import Substitution, substitute
from millihenry.ir.values import Buffer, Value, apply, holds, load, neutral, where

LONGEST_CHAIN = 8  # of scatters into one another: each adds a guard to every element
UNROLLED = 16


def invert_scatters(program: Program) -> Program:
    bases = {buffer: base for statement in program.body for buffer, base in statement.bases}
    in_place: set[Buffer] = set()  # updates of an input are cheapest as stores to just their elements
    for target, final in program.updates.items():
        chain = [final]
        while chain[-1] in bases:
            chain.append(bases[chain[-1]])
        in_place.update(chain if chain[-1] is target else ())
    # The buffers that take a pass over all their elements anyway, with the number of scatters already folded in.
    swept: dict[object, int] = {buffer: 0 for buffer in (*program.inputs, *program.kept) if isinstance(buffer, Buffer)}
    body: list[Statement] = []
    for statement in program.body:
        match statement:
            case Nest([Store(buffer, axes, base=Buffer() as base) as store]) if buffer not in in_place:
                large = 4 * points(axes) >= estimate(buffer.numel)
                if (large or swept.get(base, LONGEST_CHAIN) < LONGEST_CHAIN) and (gather := as_gather(store, base)):
                    statement = Nest((gather,), statement.origins)
                    swept[buffer] = swept.get(base, 0) + 1
            case Nest([Store() as store]) if not store.value.height and solve(store, store.index) is not None:
                swept[store.buffer] = 0
        body.append(statement)
    return program.with_body(body)


@dataclass
class _Solution:
    """The update that lands on an element: a point of the scatter's axes, for each point of `searched`."""

    point: dict[Axis, Index] = field(default_factory=dict)
    conditions: list[Index] = field(default_factory=list)
    searched: list[Axis] = field(default_factory=list)

    def search(self, count: Index) -> Axis:
        self.searched.append(Axis(f"w{len(self.searched)}", count))
        return self.searched[-1]

    def require(self, written: Index, wanted: Index) -> bool:
        """Solve `written == wanted` for the axes that it is affine in, from the largest stride down."""
        unknown = {
            atoms[0]: weight
            for atoms, weight in linear(written).items()
            if len(atoms) == 1 and isinstance(atoms[0], Axis) and atoms[0] not in self.point
        }
        known = normal(written - sum(axis * weight for axis, weight in unknown.items()))
        if not axes_of(known) <= self.point.keys() or not all(at_most(1, weight) for weight in unknown.values()):
            return False
        rest = normal(wanted - Substitution(self.point, guard(*self.conditions)).index(known))
        for axis in sorted(unknown, key=lambda axis: (estimate(unknown[axis]), estimate(axis.extent)), reverse=True):
            stride = unknown.pop(axis)
            reach = normal(sum(weight * (other.extent - 1) for other, weight in unknown.items()))
            back = 0 if at_most(reach + 1, stride) else self.search(ceildiv(reach + 1, stride))
            self.point[axis], rest = normal(floordiv(rest, stride) - back), normal(mod(rest, stride) + back * stride)
            self.conditions += between(0, self.point[axis], axis.extent)
        self.conditions += equal(rest, 0)
        return True


def as_gather(store: Store, base: Buffer) -> Store | None:
    """The same result from a store of each element, if that takes no more than a few times the work."""
    if store.value.height or any(varies(axis.extent) for axis in store.axes):
        return None
    element = loops(store.buffer.shape)
    solution = _Solution({axis: 0 for axis in store.axes if axis.extent == 1})
    solution.point |= {
        axis: solution.search(axis.extent)
        for axis in store.axes
        if axis not in axes_of(*store.index) and axis.extent != 1
    }
    pending = list(zip(store.index, element, strict=True))
    while pending:
        unsolved = [equation for equation in pending if not solution.require(*equation)]
        if len(unsolved) == len(pending):
            return None
        pending = unsolved
    work = points(element) * points(solution.searched)
    if solution.searched and (store.combine is None or work > 4 * (points(element) + points(store.axes))):
        return None
    located = guard(*solution.conditions)
    conditions = guard(*located, *Substitution(solution.point, located).all(store.guard))
    update, old = substitute(store.value, solution.point, conditions), load(base, element)
    if store.combine is None:
        return Store(store.buffer, element, element, where(holds(conditions), update, old))
    identity = 0 if store.combine == "add" else neutral(store.combine, old.dtype)
    assert identity is not None
    value = _combine_all(store.combine, old, where(holds(conditions), update, identity), solution.searched)
    return Store(store.buffer, element, element, value)


def _combine_all(op: str, total: Value, update: Value, axes: list[Axis]) -> Value:
    extents = [axis.extent for axis in axes]
    count = prod(extents)
    if type(count) is not int or count > UNROLLED:
        flat = Axis("w", count)
        return apply(
            op, total, reduce_by(op, flat, substitute(update, dict(zip(axes, unflatten(flat, extents), strict=True))))
        )
    for point in itertools.product(*map(range, extents)):
        total = apply(op, total, substitute(update, dict(zip(axes, point, strict=True))))
    return total
