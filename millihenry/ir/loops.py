"""The primitives that loops are rescheduled with. None changes a value, but for the order of a reduction's terms."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from millihenry.ir.contraction import dots_in
from millihenry.ir.folds import combined, reduce
from millihenry.ir.index.arithmetic import exact_quotient, extreme, guard, normal, prod, unflatten
from millihenry.ir.index.atoms import Axis, Index, Min, axes_of, varies
from millihenry.ir.index.ranges import at_most, factor, within
from millihenry.ir.program import Nest, Program, Statement, Store, buffers_in
from millihenry.ir.rewrite import Rewriter, Substitution
from millihenry.ir.values import Buffer, Combiner, Fold, IRError, Projection, Value, load


def per_nest(program: Program, change: Callable[[Nest], Nest | Sequence[Statement]], with_dots: bool = True) -> Program:
    """Without `with_dots`, it leaves alone the nests whose loops a tiling for tensor cores will decide."""
    changed = (change(s) if isinstance(s, Nest) and (with_dots or not dots_in(s)) else [s] for s in program.body)
    return program.with_body([new for each in changed for new in ([each] if isinstance(each, Nest) else each)])


def moved(nest: Nest, indices: Mapping[Axis, Index] | Substitution, domains: Mapping[Axis, tuple[Axis, ...]]) -> Nest:
    """The nest over other axes: each old one has a new index, and its new axes in the domains of the effects."""
    move = indices if isinstance(indices, Substitution) else Substitution(indices)
    effects = []
    for effect in nest.effects:
        axes = (new for axis in effect.axes for new in (domains[axis] if axis in domains else [move.index(axis)]))
        effects.append(effect.rebuilt(move, tuple(dict.fromkeys(axes))))
    return Nest(tuple(effects), nest.origins)


def split(nest: Nest, axis: Axis, unit: Index) -> Nest | None:
    """The nest with `axis == high * unit + low`, if the unit divides its extent and no scan runs along it."""
    count = exact_quotient(axis.extent, unit)
    if count in (None, 1) or unit == 1 or varies(axis.extent) or any(fold.at is axis for fold in nest.folds):
        return None
    if type(unit) is int and unit < 0:
        return None
    high, low = Axis(axis.name, count), Axis(next(unused_names(nest)), unit)
    return moved(nest, {axis: high * unit + low}, {axis: (high, low)})


def padded(nest: Nest) -> Nest | None:
    """With a guard in place of a ragged extent, if what the nest reads is there for the padding too."""
    ragged = [axis for axis in nest.axes if varies(axis.extent)]
    if len(ragged) != 1 or len(nest.stores) < len(nest.effects) or (most := extreme(ragged[0].extent, True)) is None:
        return None
    whole = Axis(ragged[0].name, most)
    ends = ragged[0].extent.operands if isinstance(ragged[0].extent, Min) else [ragged[0].extent]
    inside = [end - 1 - whole for end in ends]
    result = moved(nest, {ragged[0]: whole}, {ragged[0]: (whole,)})
    if not all(all(map(within, x.index, x.buffer.shape)) for x in result.loads if whole in x.axes):
        return None
    stores = (replace(x, guard=guard(*x.guard, *inside * (whole in x.axes))) for x in result.stores)
    return Nest(tuple(stores), nest.origins)


def reindexed(fold: Fold, axis: Axis, position: Index) -> list[Value]:
    """The reduction over another axis, which stands for `position`: a part of the old one, or another order."""
    if fold.order and not _is_subtree(fold, axis, normal(position - axis)):
        raise IRError(f'a reduction in the order "{fold.order}" cannot be taken in these parts')
    return reduce(fold.combine, axis, [*map(Substitution({fold.axis: position}).value, fold.operands)])


def _is_subtree(fold: Fold, axis: Axis, start: Index) -> bool:
    """A pairwise tree has one for each aligned run whose length is a power of two."""
    run = factor(start) & -factor(start)
    return fold.order == "pairwise" and axis not in axes_of(start) and (start == 0 or at_most(axis.extent, run))


def unrolled(combine: Combiner, axis: Axis, operands: Sequence[Value], *start: Sequence[Value]) -> Sequence[Value]:
    """The reduction with each term spelled out, after `start` if that is given."""
    terms = ([*map(Substitution({axis: n}).value, operands)] for n in range(int(axis.extent)))
    return functools.reduce(functools.partial(combined, combine), [*start, *terms])


def rfactor(
    fold: Fold, outer: Sequence[Axis], inner: Axis, position: Index, layout: Sequence[Axis], names: Iterator[str]
) -> tuple[list[Store], list[Value]]:
    """Splits a reduction. Gives stores over `layout` of the partial results for `outer`, and their totals."""
    stores = [stored(next(names), layout, partial) for partial in reindexed(fold, inner, position)]
    counts = [axis.extent for axis in outer]
    each = Axis(outer[0].name, prod(counts))
    point = dict(zip(outer, unflatten(each, counts), strict=True))
    partials = [load(store.buffer, [point.get(axis, axis) for axis in layout]) for store in stores]
    return stores, reduce(fold.combine, each, partials)


def stored(name: str, axes: Sequence[Axis], value: Value) -> Store:
    """In a new buffer, which has a dimension for each axis."""
    return Store(Buffer(name, value.dtype, tuple(axis.extent for axis in axes), ""), tuple(axes), tuple(axes), value)


def with_results(nest: Nest, results: Mapping[Fold, Sequence[Value]]) -> Nest:
    """The nest with other values in place of what these folds give."""
    rewriter = Rewriter(
        {Projection(fold, slot): x for fold, values in results.items() for slot, x in enumerate(values)}
    )
    return nest.rebuilt(rewriter) if results else nest


def fresh_names(program: Program, stem: str) -> Iterator[str]:
    buffers = (*buffers_in(program.inputs), *program.constants, *(b for each in program.body for b in each.writes))
    taken = {buffer.name for buffer in buffers}
    return (name for n in itertools.count() if (name := f"{stem}{n}") not in taken)


def unused_names(*beside: Nest | Axis) -> Iterator[str]:
    """For new axes, which must not be mistaken for any of these."""
    taken = {axis.name for each in beside for axis in (each.axes if isinstance(each, Nest) else [each])}
    return (name for n in itertools.count() if (name := f"i{n}") not in taken)
