"""Splits an axis that is divided by a constant in two, so that later passes see plain strides.

    for e in loops(32): y[e] = x[e % 8, e // 8]
becomes
    for i, j in loops(4, 8): y[8 * i + j] = x[j, i]
"""

from collections.abc import Iterator

from millihenry.ir.index.arithmetic import exact_quotient, linear
from millihenry.ir.index.atoms import Axis, FloorDiv, Index, Mod, atoms_of, varies
from millihenry.ir.loops import per_nest, split
from millihenry.ir.program import Nest, Program


def split_axes(program: Program) -> Program:
    return per_nest(program, refined, with_dots=False)


def refined(nest: Nest) -> Nest:
    for axis, unit in _cuts(nest):
        if (finer := split(nest, axis, unit)) is not None:
            return refined(finer)
    return nest


def _cuts(nest: Nest) -> Iterator[tuple[Axis, Index]]:
    for atom in atoms_of(*nest.indices):
        if isinstance(atom, FloorDiv | Mod) and not varies(atom.right):
            numerator, unit = (atom.left.left, atom.left.right) if isinstance(atom.left, FloorDiv) else atom.operands
            for atoms, weight in linear(numerator).items():
                if len(atoms) == 1 and atoms[0] in nest.axes and (cut := exact_quotient(unit, weight)) is not None:
                    yield atoms[0], cut  # type: ignore[misc]
