"""What an index is made of: a Python int, or a sympy polynomial over the atoms here.

Sympy only adds and multiplies. Never apply `//`, `%`, `min`, `max` or `<` to an index: `ir.index` has those.
Every atom holds its own range, so facts about an index need no context and can be memoised.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import sympy

from millihenry.ir.interning import Interning, memoised

if TYPE_CHECKING:
    from millihenry.ir.values import Value

Index: TypeAlias = Any  # int | sympy.Expr; sympy has no type stubs


class Atom(sympy.AtomicExpr, metaclass=Interning):
    is_commutative = True
    is_integer = True
    is_number = False

    key: int
    axes: frozenset[Axis]  # the loop axes that it depends on
    varies: bool  # depends on an axis or on loaded data, so that the host cannot compute it
    depth: int  # more than that of any atom in its definition

    def __new__(cls, *fields: Any) -> Any:
        return super().__new__(cls)

    def __post_init__(self) -> None:
        inner = atoms_of(*self.operands)
        self.axes = frozenset().union(*(atom.axes for atom in inner))
        self.varies = any(atom.varies for atom in inner)
        self.depth = 1 + max((atom.depth for atom in inner), default=0)

    @property
    def operands(self) -> tuple[Index, ...]:
        return ()

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return self.key

    def _hashable_content(self) -> tuple[int]:
        return (self.key,)

    def sort_key(self, order: object = None) -> Any:
        return self.class_key(), (1, (str(self.key),)), sympy.S.One.sort_key(), sympy.S.One

    def _sympystr(self, printer: object) -> str:
        return getattr(self, "name", None) or f"{type(self).__name__}{self.operands}"


@dataclass(eq=False, repr=False)
class Size(Atom):
    """An integer that the host knows at run time. `hint` guides the cost models and is never relied on."""

    name: str
    low: int | None
    high: int | None
    hint: int


@dataclass(eq=False, repr=False)
class Axis(Atom):
    """A loop variable in `range(extent)`. An extent that uses other axes makes the loop ragged."""

    name: str
    extent: Index

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes |= {self}
        self.varies = True

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.extent,)


@dataclass(eq=False, repr=False)
class Indirect(Atom):
    """An integer value as an index: `source`, plus `wrap` if it is negative, or 0 if that is not in `range(below)`.

    It is always safe to use. Reporting a bad value is the job of a separate `Check`.
    """

    source: Value
    below: Index
    wrap: Index

    def __post_init__(self) -> None:
        super().__post_init__()
        self.axes |= self.source.axes
        self.varies = True

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.below, self.wrap)


@dataclass(eq=False, repr=False)
class Binary(Atom):
    left: Index
    right: Index

    @property
    def operands(self) -> tuple[Index, ...]:
        return (self.left, self.right)


class FloorDiv(Binary):
    """Python's `//`. The divisor is positive wherever the result is used."""


class Mod(Binary):
    """Python's `%`. The divisor is positive wherever the result is used."""


class Min(Binary):
    """The smaller operand."""


class Max(Binary):
    """The larger operand."""


Monomial: TypeAlias = tuple[Atom, ...]  # sorted by key; a power repeats its atom
Polynomial: TypeAlias = Mapping[Monomial, int]


def terms(index: Index) -> Polynomial:
    """The expanded form of an index."""
    if type(index) is int:
        return {(): index} if index else {}
    return _terms(index)


@memoised
def _terms(index: Index) -> Polynomial:
    if isinstance(index, Atom):
        return {(index,): 1}
    if isinstance(index, int | sympy.Integer):
        return terms(int(index))
    if isinstance(index, sympy.Add):
        return total(map(terms, index.args))
    if isinstance(index, sympy.Mul):
        return multiplied(*map(terms, index.args))
    if isinstance(index, sympy.Pow) and index.exp.is_Integer and index.exp > 0:
        return multiplied(*[terms(index.base)] * int(index.exp))
    raise TypeError(f"{index!r} is not an index: build one with +, - and *, and with floordiv and mod for // and %")


def total(polynomials: Iterable[Polynomial]) -> Polynomial:
    result: dict[Monomial, int] = {}
    for polynomial in polynomials:
        for monomial, coefficient in polynomial.items():
            result[monomial] = result.get(monomial, 0) + coefficient
    return {monomial: coefficient for monomial, coefficient in result.items() if coefficient}


def multiplied(first: Polynomial, *others: Polynomial) -> Polynomial:
    for other in others:
        first = total(
            {tuple(sorted(m + n, key=lambda atom: atom.key)): c * d for n, d in other.items()} for m, c in first.items()
        )
    return first


def from_terms(polynomial: Polynomial) -> Index:
    if not any(polynomial):
        return polynomial.get((), 0)
    return _from_terms(frozenset(polynomial.items()))


@memoised
def _from_terms(items: frozenset[tuple[Monomial, int]]) -> Index:
    return sympy.Add(*(_product(coefficient, *monomial) for monomial, coefficient in items))


_product = memoised(sympy.Mul)


def ordered_terms(index: Index) -> list[tuple[Monomial, int]]:
    """Terms in an order for printing: positive before negative, large strides first, the constant last."""

    def rank(term: tuple[Monomial, int]) -> tuple[Any, ...]:
        monomial, coefficient = term
        return not monomial, coefficient < 0, -len(monomial), -abs(coefficient), [atom.key for atom in monomial]

    return sorted(terms(index).items(), key=rank)


@memoised
def atoms_of(*indices: Index) -> Sequence[Atom]:
    """The atoms that the indices add and multiply, not those inside them, in a stable order."""
    found = {atom for index in indices if type(index) is not int for monomial in _terms(index) for atom in monomial}
    return tuple(sorted(found, key=lambda atom: atom.key))


@memoised
def leaves_of(index: Index) -> tuple[Atom, ...]:
    """Every size, axis and indirect symbol in an index and in its atoms' operands; definitions come first."""
    found: dict[Atom, None] = {}
    for atom in atoms_of(index):
        for operand in atom.operands:
            found.update(dict.fromkeys(leaves_of(operand)))
        if not isinstance(atom, Binary):
            found[atom] = None
    return tuple(found)


@memoised
def indirects_of(*indices: Index) -> Sequence[Indirect]:
    """The loaded symbols among the leaves of each index."""
    leaves = (leaf for index in indices if type(index) is not int for leaf in leaves_of(index))
    return tuple(leaf for leaf in leaves if isinstance(leaf, Indirect))


@memoised
def axes_of(*indices: Index) -> frozenset[Axis]:
    return frozenset().union(*(atom.axes for index in indices for atom in atoms_of(index)))


def varies(index: Index) -> bool:
    return any(atom.varies for atom in atoms_of(index))


@memoised
def estimate(index: Index, position: float = 0.5) -> int:
    """A typical value: sizes at their hints, and axes and indirect symbols at `position` along their ranges."""
    if isinstance(index, Size):
        return index.hint
    if isinstance(index, Indirect) and varies(index.below) and 0 < position < 1:
        # A length, bounded by what its start leaves: typically the rows share that range among them.
        return -(-estimate(index.below, 0) // max(math.prod(estimate(axis.extent) for axis in index.axes), 1))
    if isinstance(index, Axis | Indirect):
        return int(max(estimate(index.operands[0], position) - 1, 0) * position)
    if isinstance(index, Binary):
        left, right = (estimate(operand, position) for operand in index.operands)
        if isinstance(index, Min | Max):
            return min(left, right) if isinstance(index, Min) else max(left, right)
        return divmod(left, max(right, 1))[isinstance(index, Mod)]
    return sum(c * math.prod(estimate(atom, position) for atom in monomial) for monomial, c in terms(index).items())
