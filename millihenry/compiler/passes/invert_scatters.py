"""Turns a scatter into a gather, where each element can work out which updates land on it.

    y = f32[8](base=x); for i in loops(4): y[2 * i] += u[i]
becomes
    for k in loops(8): y[k] = x[k] + load(u[k // 2], when=k % 2 == 0)

That holds for affine indices (slices, diagonals, overlapping windows), and for a loaded index of which there is one
a row. A gather needs no atomics and no fill, and it can be inlined.
"""

from millihenry.ir.access import Preimage, inverse, points
from millihenry.ir.folds import combiner, reduce_by
from millihenry.ir.index.arithmetic import guard, loops, prod, unflatten
from millihenry.ir.index.atoms import Axis, axes_of, estimate, varies
from millihenry.ir.loops import unrolled
from millihenry.ir.program import Nest, Program, Statement, Store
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
    rewritten: dict[object, int] = {
        buffer: 0 for buffer in (*program.inputs, *program.kept) if isinstance(buffer, Buffer)
    }
    body: list[Statement] = []
    for statement in program.body:
        match statement:
            case Nest([Store(buffer, axes, base=Buffer() as base) as store]) if buffer not in in_place:
                large = 4 * points(axes) >= estimate(buffer.numel)
                if (large or rewritten.get(base, LONGEST_CHAIN) < LONGEST_CHAIN) and (gather := as_gather(store, base)):
                    statement = Nest((gather,), statement.origins)
                    rewritten[buffer] = rewritten.get(base, 0) + 1
            case Nest([Store() as store]) if not store.value.height and inverse(store, store.index) is not None:
                rewritten[store.buffer] = 0
        body.append(statement)
    return program.with_body(body)


def as_gather(store: Store, base: Buffer) -> Store | None:
    """The same result from a store of each element, if that takes no more than a few times the work."""
    if store.value.height or any(varies(axis.extent) for axis in store.axes):
        return None
    element = loops(store.buffer.shape)
    solution = Preimage({axis: 0 for axis in store.axes if axis.extent == 1})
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
    flat = Axis("w", prod(extents))
    update = substitute(update, dict(zip(axes, unflatten(flat, extents), strict=True)))
    if type(flat.extent) is not int or flat.extent > UNROLLED:
        return apply(op, total, reduce_by(op, flat, update))
    return unrolled(combiner(lambda a, b: [apply(op, a[0], b[0])], [total.dtype]), flat, [update], [total])[0]
