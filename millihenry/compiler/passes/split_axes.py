"""Splits an axis that is used as `e // c` or `e % c` in two, so that later passes see plain strides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from millihenry.compiler.passes.names import unused_names
from millihenry.ir.atoms import Axis, FloorDiv, Index, Mod, atoms_of, varies
from millihenry.ir.index import exact_quotient, linear
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import Substitution


def split_axes(program: Program) -> Program:
    return program.with_body([_refined(each) if isinstance(each, Nest) else each for each in program.body])


def _refined(nest: Nest) -> Nest:
    for axis, unit in _cuts(nest):
        if (finer := split(nest, axis, unit)) is not None:
            return _refined(finer)
    return nest


def _cuts(nest: Nest) -> Iterator[tuple[Axis, Index]]:
    for atom in atoms_of(*nest.indices):
        if isinstance(atom, FloorDiv | Mod) and not varies(atom.right):
            numerator, unit = (atom.left.left, atom.left.right) if isinstance(atom.left, FloorDiv) else atom.operands
            for atoms, weight in linear(numerator).items():
                if len(atoms) == 1 and atoms[0] in nest.axes and (cut := exact_quotient(unit, weight)) is not None:
                    yield atoms[0], cut  # type: ignore[misc]


def split(nest: Nest, axis: Axis, unit: Index) -> Nest | None:
    """The nest with `axis == high * unit + low`, if the unit divides its extent and no scan runs along it."""
    count = exact_quotient(axis.extent, unit)
    if count in (None, 1) or unit == 1 or varies(axis.extent) or any(fold.at is axis for fold in nest.folds):
        return None
    if type(unit) is int and unit < 0:
        return None
    high, low = Axis(axis.name, count), Axis(next(unused_names(nest)), unit)
    return moved(nest, {axis: high * unit + low}, {axis: (high, low)})


def moved(nest: Nest, indices: Mapping[Axis, Index], domains: Mapping[Axis, tuple[Axis, ...]]) -> Nest:
    """The nest over other axes: each old one has a new index, and its new axes in the domains of the effects."""
    move = Substitution(indices)
    effects = []
    for effect in nest.effects:
        axes = (new for axis in effect.axes for new in (domains[axis] if axis in domains else [move.index(axis)]))
        effects.append(effect.rebuilt(move, tuple(dict.fromkeys(axes))))
    return Nest(tuple(effects), nest.origins)
