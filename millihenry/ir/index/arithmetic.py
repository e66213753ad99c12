"""Arithmetic on indices. Each function returns a simplified index in normal form, so `==` compares them."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from millihenry.ir.index.atoms import (
    Atom,
    Axis,
    Binary,
    FloorDiv,
    Index,
    Indirect,
    Max,
    Min,
    Mod,
    Monomial,
    Polynomial,
    Size,
    atoms_of,
    estimate,
    from_terms,
    leaves_of,
    multiplied,
    ordered_terms,
    terms,
    total,
    varies,
)
from millihenry.ir.index.ranges import at_most, interval, nonnegative, within
from millihenry.ir.interning import memoised

Guard: TypeAlias = tuple[Index, ...]  # holds where every one of these is non-negative
NEVER: Guard = (-1,)


def normal(index: Index) -> Index:
    """Expand, and join the digits of a number again: `e // 8 * 8 + e % 8` is `e`."""
    return index if type(index) is int else _normal(index)


@memoised
def _normal(index: Index) -> Index:
    index = from_terms(terms(index))
    if not any(isinstance(atom, Mod) for atom in atoms_of(index)):
        return index
    digits = {monomial[0]: weight for monomial, weight in linear(index).items() if len(monomial) == 1}
    for low, weight in digits.items():
        if not isinstance(low, Mod):
            continue
        above = floordiv(low.left, low.right)
        for high, high_weight in digits.items():
            if terms(high_weight) != terms(weight * low.right):
                continue
            if isinstance(high, FloorDiv) and not varies(above - high):
                return normal(index + weight * (low.left - low - low.right * above))
            if isinstance(high, Mod) and high == mod(above, high.right):
                joined = mod(low.left, low.right * high.right)
                if low not in atoms_of(joined):
                    return normal(index + weight * (joined - low - low.right * high))
    return index


@memoised
def linear(index: Index) -> Mapping[Monomial, Index]:
    """The index as a sum over products of varying atoms, each with a weight that the host knows."""
    groups: dict[Monomial, dict[Monomial, int]] = {}
    for monomial, coefficient in ordered_terms(index):
        fixed = tuple(atom for atom in monomial if not atom.varies)
        groups.setdefault(tuple(atom for atom in monomial if atom.varies), {})[fixed] = coefficient
    return {monomial: from_terms(weight) for monomial, weight in groups.items()}


def prod(indices: Iterable[Index]) -> Index:
    return normal(math.prod(indices))


def linearise(indices: Sequence[Index], strides: Sequence[Index]) -> Index:
    return _linearise(tuple(indices), tuple(strides))


@memoised
def _linearise(indices: tuple[Index, ...], strides: tuple[Index, ...]) -> Index:
    return normal(from_terms(total(multiplied(terms(i), terms(s)) for i, s in zip(indices, strides, strict=True))))


def dense_strides(shape: Sequence[Index], order: Sequence[int] | None = None) -> tuple[Index, ...]:
    """Strides without gaps. `order` lists the dimensions from outermost to innermost."""
    strides: list[Index] = [1] * len(shape)
    step: Index = 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim], step = step, prod([step, shape[dim] or 1])
    return tuple(strides)


def unflatten(flat: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """The row-major coordinates of position `flat`."""
    steps = dense_strides(shape)
    return tuple(
        0 if size in (0, 1) else mod(floordiv(flat, step), size) if dim else floordiv(flat, step)
        for dim, (size, step) in enumerate(zip(shape, steps, strict=True))
    )


def exact_quotient(numerator: Index, divisor: Index) -> Index | None:
    """Polynomial division, if it leaves no remainder."""
    quotient, rest = _long_division(terms(numerator), terms(divisor))
    return None if rest else from_terms(quotient)


def _long_division(numerator: Polynomial, divisor: Polynomial) -> tuple[Polynomial, Polynomial]:
    def rank(monomial: Monomial) -> tuple[int, list[int]]:
        return len(monomial), [atom.key for atom in monomial]

    if not divisor:
        return {}, numerator
    lead = max(divisor, key=rank)
    quotient, rest = {}, {}
    while numerator:
        monomial = max(numerator, key=rank)
        times, left_over = divmod(numerator[monomial], divisor[lead])
        if left_over or Counter(lead) - Counter(monomial):
            rest[monomial] = numerator[monomial]
            numerator = total([numerator, {monomial: -numerator[monomial]}])
        else:
            others = tuple((Counter(monomial) - Counter(lead)).elements())
            quotient[others] = times
            numerator = total([numerator, multiplied({others: -times}, divisor)])
    return quotient, rest


def _take_multiples(numerator: Index, divisor: Index) -> tuple[Index, Index]:
    """`(q, r)` with `numerator == q * divisor + r`, where q takes the terms that the divisor plainly divides."""
    quotients = []
    for monomial, weight in linear(numerator).items():
        quotient, rest = _long_division(terms(weight), terms(divisor))
        if not rest or not monomial:
            quotients.append(multiplied({monomial: 1}, quotient))
        if not monomial and type(divisor) is int:
            quotients.append(terms(rest.get((), 0) // divisor))
    whole = from_terms(total(quotients))
    return whole, from_terms(terms(numerator - whole * divisor))


def _digit_splits(numerator: Index, divisor: Index) -> Iterator[tuple[Index, Index, Index, Index]]:
    """Ways to write `numerator == unit * high + low` with `0 <= low < unit`, where `divisor == unit * count`."""
    units = []
    for weight in linear(numerator).values():
        if len(terms(weight)) == len(terms(divisor)) == 1:
            ((m, c),), ((n, d),) = terms(weight).items(), terms(divisor).items()
            weight = from_terms({tuple((Counter(m) & Counter(n)).elements()): math.gcd(c, d)})
        units.append(weight)
    for unit in sorted(dict.fromkeys(units), key=estimate, reverse=True):
        count = exact_quotient(divisor, unit)
        if count not in (None, 1) and unit != 1 and nonnegative(unit):
            high, low = _take_multiples(numerator, unit)
            if within(low, unit):
                yield unit, count, high, low


def _falls(index: Index) -> bool:
    """Whether every varying term is negative, as in a reversed axis."""
    signs = [c < 0 for monomial, c in terms(index).items() if any(atom.varies for atom in monomial)]
    return bool(signs) and all(signs)


@memoised
def floordiv(numerator: Index, divisor: Index) -> Index:
    """`numerator // divisor`, for a divisor that is positive wherever the result is used."""
    numerator, divisor = normal(numerator), normal(divisor)
    if divisor == 0:  # only an empty domain divides by zero
        return 0
    if type(numerator) is type(divisor) is int:
        return numerator // divisor
    whole, rest = _take_multiples(numerator, divisor)
    if rest == 0 or within(rest, divisor):
        return normal(whole)
    if _falls(rest):
        return normal(whole - 1 - floordiv(-1 - rest, divisor))
    for _, count, high, _ in _digit_splits(rest, divisor):
        return normal(whole + floordiv(high, count))
    for atom in atoms_of(rest):
        if isinstance(atom, FloorDiv) and type(offset := normal(rest - atom)) is int:
            return normal(whole + floordiv(atom.left + offset * atom.right, atom.right * divisor))
    if isinstance(rest, Mod) and (count := exact_quotient(rest.right, divisor)) is not None:
        return normal(whole + mod(floordiv(rest.left, divisor), count))
    quotient = FloorDiv(rest, divisor)
    low, high = interval(quotient)
    return normal(whole + (int(low) if low == high else quotient))


def ceildiv(numerator: Index, divisor: Index) -> Index:
    return floordiv(numerator + divisor - 1, divisor)


@memoised
def mod(numerator: Index, divisor: Index) -> Index:
    """`numerator % divisor`, for a divisor that is positive wherever the result is used."""
    numerator, divisor = normal(numerator), normal(divisor)
    if divisor == 0:
        return 0
    if type(numerator) is type(divisor) is int:
        return numerator % divisor
    _, rest = _take_multiples(numerator, divisor)
    if rest == 0 or within(rest, divisor):
        return rest
    if _falls(rest):
        return normal(divisor - 1 - mod(-1 - rest, divisor))
    for unit, count, high, low in _digit_splits(rest, divisor):
        return from_terms(terms(unit * mod(high, count) + low))
    for monomial, weight in linear(rest).items():
        match monomial:
            case (Mod(left, right) as inner,) if exact_quotient(weight * right, divisor) is not None:
                return mod(rest + weight * (left - inner), divisor)
    least, most = interval(FloorDiv(rest, divisor))
    return normal(rest - int(least) * divisor) if least == most else Mod(rest, divisor)


def _extremum(kind: type[Min | Max], indices: Iterable[Index]) -> Index:
    def beats(a: Index, b: Index) -> bool:
        return at_most(a, b) if kind is Min else at_most(b, a)

    pending, kept = [normal(index) for index in indices], list[Index]()
    while pending:
        index = pending.pop()
        if isinstance(index, kind):
            pending += index.operands
        elif not any(beats(other, index) for other in kept):
            kept = [index, *(other for other in kept if not beats(index, other))]
    result, *others = sorted(kept, key=_order)
    for other in others:
        result = kind(result, other)
    return result


def _order(index: Index) -> list[tuple[list[int], int]]:
    return [([atom.key for atom in monomial], coefficient) for monomial, coefficient in ordered_terms(index)]


def minimum(*indices: Index) -> Index:
    return _extremum(Min, indices)


def maximum(*indices: Index) -> Index:
    return _extremum(Max, indices)


FUNCTIONS: dict[type, Callable[[Index, Index], Index]] = {FloorDiv: floordiv, Mod: mod, Min: minimum, Max: maximum}


def replace(index: Index, leaf: Callable[[Atom], Index]) -> Index:
    """Rebuild an index with `leaf(atom)` in place of each size, axis and indirect symbol."""
    return _replace(index, leaf, {})


def _replace(index: Index, leaf: Callable[[Atom], Index], done: dict[Atom, Index]) -> Index:
    """`done` keeps this linear where atoms are shared, as the digits of a digit are."""
    atoms = atoms_of(index)
    for atom in atoms:
        if atom in done:
            continue
        if isinstance(atom, Binary):
            operands = tuple(_replace(operand, leaf, done) for operand in atom.operands)
            done[atom] = atom if operands == atom.operands else FUNCTIONS[type(atom)](*operands)
        else:
            done[atom] = leaf(atom)
    changes = tuple((atom, done[atom]) for atom in atoms if done[atom] is not atom)
    return _with_atoms(index, changes) if changes else index


@memoised
def _with_atoms(index: Index, changes: tuple[tuple[Atom, Index], ...]) -> Index:
    new = dict(changes)
    products = (multiplied({(): c}, *(terms(new.get(atom, atom)) for atom in m)) for m, c in terms(index).items())
    return normal(from_terms(total(products)))


@memoised
def extreme(index: Index, largest: bool) -> Index | None:
    """A bound on the index that the host can compute, or None if there is none to be had."""
    if not varies(index):
        return index
    match index:
        case Axis(_, extent) | Indirect(_, extent) | Mod(_, extent):
            return extreme(normal(extent - 1), True) if largest else 0
        case FloorDiv(left, right) if not varies(right):
            end = extreme(left, largest)
            return None if end is None else floordiv(end, right)
        case Min() | Max():
            ends = [extreme(operand, largest) for operand in index.operands]
            return None if None in ends else FUNCTIONS[type(index)](*ends)
        case Atom():
            return None
    result = 0
    for monomial, weight in linear(index).items():
        rising = nonnegative(weight)
        if monomial and not (rising or nonnegative(-weight)):
            return None
        factors: list[Index] = [extreme(atom, largest == rising) for atom in monomial]
        if None in factors or (len(monomial) > 1 and not all(map(nonnegative, monomial))):
            return None
        result += weight * math.prod(factors)
    return normal(result)


def guard(*conditions: Index) -> Guard:
    """The guard "each of these is non-negative", less what is proved or implied."""
    return _guard(conditions) if conditions else ()


@memoised
def _guard(conditions: tuple[Index, ...]) -> Guard:
    kept: dict[Index, frozenset[Atom]] = {}
    for condition in map(_reduced, conditions):
        leaves = frozenset(leaves_of(condition))
        related = [other for other in kept if not leaves.isdisjoint(kept[other])]  # no other says anything about it
        if nonnegative(condition) or any(at_most(other, condition) for other in related):
            continue
        if any(at_most(condition + other, -1) for other in (0, *related)):
            return NEVER
        for weaker in (other for other in related if at_most(condition, other)):
            del kept[weaker]
        kept[condition] = leaves
    return tuple(sorted(kept, key=_order))


def _reduced(condition: Index) -> Index:
    """In its least terms. Low digits that cannot change its sign are dropped: `8 * i + j < 16` is `i < 2`."""
    polynomial = terms(normal(condition))
    weights = [abs(c) for monomial, c in polynomial.items() if monomial]
    divisor, unit = math.gcd(*weights) or 1, max(weights, default=1)
    if unit > divisor:
        high = {monomial: c // unit for monomial, c in polynomial.items() if monomial and c % unit == 0}
        least, most = interval(from_terms({m: c for m, c in polynomial.items() if m not in high}))
        if most - least < unit and least // unit == most // unit:
            return from_terms(total([high, {(): int(least // unit)}]))
    return from_terms(total([{monomial: c // divisor for monomial, c in polynomial.items()}]))


def between(low: Index, index: Index, below: Index) -> Guard:
    """The guard `low <= index < below`."""
    return guard(index - low, below - 1 - index)


def equal(left: Index, right: Index) -> Guard:
    return guard(left - right, right - left)


COMPARISONS: dict[str, Callable[[Index, Index], Guard]] = {  # by the names of the operations on values
    "lt": lambda a, b: guard(b - a - 1),
    "le": lambda a, b: guard(b - a),
    "gt": lambda a, b: guard(a - b - 1),
    "ge": lambda a, b: guard(a - b),
    "eq": equal,
}


def size(name: str, low: int | None = 0, high: int | None = None, hint: int = 1024) -> Size:
    hint = hint if low is None else max(hint, low)
    return Size(name, low, high, hint if high is None else min(hint, high))


def loops(shape: Sequence[Index], prefix: str = "i") -> tuple[Axis, ...]:
    """One axis for each dimension. Naming them by position lets equal nests share their indices."""
    return tuple(Axis(f"{prefix}{dim}", normal(extent)) for dim, extent in enumerate(shape))
