"""What is known of an index: its interval, its residue, and whether an inequality holds for all values.

Every answer is conservative. "No" from `nonnegative` means "not proved".
"""

import math
from collections.abc import Iterator, Sequence

from millihenry.ir.index.atoms import (
    Atom,
    Axis,
    FloorDiv,
    Index,
    Indirect,
    Max,
    Min,
    Mod,
    Polynomial,
    Size,
    atoms_of,
    estimate,
    from_terms,
    leaves_of,
    multiplied,
    terms,
    total,
    varies,
)
from millihenry.ir.interning import memoised

Interval = tuple[float, float]  # both ends included; exact ints, or infinite
PROOF_STEPS = 14  # atoms eliminated before a proof is given up


def interval(index: Index) -> Interval:
    return (index, index) if type(index) is int else _interval(index)


@memoised
def _interval(index: Index) -> Interval:
    match index:
        case Size(_, low, high):
            return -math.inf if low is None else low, math.inf if high is None else high
        case Axis(_, extent) | Indirect(_, extent):
            return 0, max(interval(extent)[1] - 1, 0)
        case Min(left, right) | Max(left, right):
            pick = min if isinstance(index, Min) else max
            (a, b), (c, d) = interval(left), interval(right)
            return pick(a, c), pick(b, d)
        case Mod(left, right):
            (a, b), (_, d) = interval(left), interval(right)
            return 0, max(min(d - 1, b if a >= 0 else math.inf), 0)
        case FloorDiv(left, right):
            corners = [_divide(n, max(d, 1)) for n in interval(left) for d in interval(right)]
            return min(corners), max(corners)
    return _polynomial_interval(terms(index))


def _divide(numerator: float, divisor: float) -> float:
    if math.inf in (abs(numerator), divisor):
        return numerator if abs(numerator) == math.inf else -(numerator < 0)
    return numerator // divisor


def _polynomial_interval(polynomial: Polynomial) -> Interval:
    low: float = 0
    high: float = 0
    for monomial, coefficient in polynomial.items():
        ends: Interval = (coefficient, coefficient)
        for atom in monomial:
            corners = [a * b if a and b else 0 for a in ends for b in _interval(atom)]
            ends = min(corners), max(corners)
        low, high = low + ends[0], high + ends[1]
    return low, high


@memoised
def residue(index: Index) -> tuple[int, int]:
    """`(m, r)` such that the index is always `m * k + r` for some integer k. A constant has m == 0."""
    match index:
        case Min(left, right) | Max(left, right):
            (m, r), (n, s) = residue(left), residue(right)
            modulus, rest = math.gcd(m, n, r - s), r
        case Mod(left, right):
            (m, rest), (n, s) = residue(left), residue(right)
            modulus = math.gcd(m, n, s)
        case FloorDiv(left, int(divisor)) if residue(left)[0] % divisor == 0:
            modulus, rest = residue(left)[0] // divisor, residue(left)[1] // divisor
        case Atom():
            modulus, rest = 1, 0
        case _:
            modulus, rest = 0, 0
            for monomial, r in terms(index).items():
                m = 0
                for n, s in map(residue, monomial):
                    m, r = math.gcd(m * n, m * s, n * r), r * s
                modulus, rest = math.gcd(modulus, m), rest + r
    return modulus, rest % modulus if modulus else rest


def factor(index: Index) -> int:
    """The largest number known to divide the index; 0 for the index 0."""
    return math.gcd(*residue(index))


def nonnegative(index: Index) -> bool:
    return index >= 0 if type(index) is int else _prove(from_terms(terms(index)), PROOF_STEPS)


def at_most(small: Index, large: Index) -> bool:
    return nonnegative(from_terms(total([terms(large), _scaled(terms(small), -1)])))


def within(index: Index, below: Index) -> bool:
    """Whether the index is always in `range(below)`."""
    if isinstance(index, Axis) and index.extent == below:
        return True
    return nonnegative(index) and at_most(index + 1, below)


def _scaled(polynomial: Polynomial, by: int) -> Polynomial:
    return {monomial: coefficient * by for monomial, coefficient in polynomial.items()}


@memoised
def _prove(index: Index, steps: int) -> bool:
    """Replace one atom by the end of its range that makes the index smallest, and prove what remains."""
    low, high = interval(index)
    if low >= 0:
        return True
    if high < 0 or not steps or _has_counterexample(index):
        return False
    polynomial = _without_common_factors(terms(index))
    atom = _next_to_eliminate(atoms_of(from_terms(polynomial)))
    if atom is None:
        return polynomial.get((), 0) >= 0
    slope, rest = {}, {}
    for monomial, coefficient in polynomial.items():
        if atom in monomial:
            at = monomial.index(atom)
            slope[monomial[:at] + monomial[at + 1 :]] = coefficient
        else:
            rest[monomial] = coefficient
    for rising in (True, False):
        if _prove(from_terms(slope if rising else _scaled(slope, -1)), steps - 1):
            return any(
                all(_prove(from_terms(goal), steps - 1) for goal in goals)
                for goals in _sufficient_goals(atom, rising, slope, rest)
            )
    return False


def _has_counterexample(index: Index) -> bool:
    """Try two corners of the domain, unless it may be empty there. This ends most hopeless proofs at once."""
    ends = [atom.operands[0] for atom in leaves_of(index) if atom.operands]
    return (
        all(not varies(end) and estimate(end) > 0 for end in ends) and min(estimate(index, 0), estimate(index, 1)) < 0
    )


def _without_common_factors(polynomial: Polynomial) -> Polynomial:
    """A polynomial whose being non-negative implies that of the given one."""
    for atom in next(iter(polynomial)):
        if interval(atom)[0] >= 0 and all(atom in monomial for monomial in polynomial):
            return _without_common_factors(
                {m[: m.index(atom)] + m[m.index(atom) + 1 :]: c for m, c in polynomial.items()}
            )
    divisor = math.gcd(*(c for m, c in polynomial.items() if m)) or 1
    return {monomial: coefficient // divisor for monomial, coefficient in polynomial.items()}


def _next_to_eliminate(atoms: Sequence[Atom]) -> Atom | None:
    """One that no other is defined from, so that correlations can cancel first. Divisions lose most: they wait."""
    inner = set()
    pending = list(atoms)
    while pending:
        found = [atom for atom in atoms_of(*pending.pop().operands) if atom not in inner]
        inner.update(found)
        pending += found
    outermost = [atom for atom in atoms if atom not in inner]
    return max(outermost, key=lambda a: (a.varies, not isinstance(a, FloorDiv), a.depth), default=None)


def _sufficient_goals(atom: Atom, rising: bool, slope: Polynomial, rest: Polynomial) -> Iterator[list[Polynomial]]:
    """Ways to prove `slope * atom + rest >= 0`: each is a list of polynomials that must all be non-negative."""

    def at(*ends: Index) -> list[Polynomial]:
        return [total([multiplied(slope, terms(end)), rest]) for end in ends]

    match atom:
        case Axis(_, extent) | Indirect(_, extent) if not rising:
            yield at(extent - 1)
        case Mod(left, right) if not rising:
            yield at(right - 1)
            if nonnegative(left):
                yield at(left)
        case Min(left, right) | Max(left, right):
            yield from [at(left, right)] if isinstance(atom, Min) == rising else [at(left), at(right)]
        case FloorDiv(left, right):
            # Multiply through by the divisor. An integer is non-negative as soon as it exceeds -1.
            numerator = left - right + 1 if rising else left
            yield [total([multiplied(slope, terms(numerator)), multiplied(rest, terms(right)), terms(right - 1)])]
    end = interval(atom)[0 if rising else 1]
    if abs(end) != math.inf:
        yield at(end)
