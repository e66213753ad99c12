"""Turns integer values that are really indices into indices, through any depth of indirection.

    y[i] = x[indirect(index(i) * 2 + 1, below=16)]
becomes
    y[i] = x[2 * i + 1]

Arithmetic becomes symbolic only where its range shows that it cannot wrap, so no value changes.
"""

from collections.abc import Callable

from millihenry.ir.bounds import as_index, as_shifted, fits, never_negative
from millihenry.ir.index.arithmetic import COMPARISONS, equal, floordiv, maximum, minimum, mod, normal
from millihenry.ir.index.atoms import Index, atoms_of, varies
from millihenry.ir.index.ranges import at_most, nonnegative, within
from millihenry.ir.loops import per_nest
from millihenry.ir.ops import kind
from millihenry.ir.program import Program
from millihenry.ir.rewrite import Transform
from millihenry.ir.values import Apply, Predicate, Value, cast, holds, index_value, indirect

_ARITHMETIC: dict[str, Callable[..., Index | None]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "neg": lambda a: -a,
    "mul": lambda a, b: None if varies(a) and varies(b) else a * b,
    "floordiv": lambda a, b: floordiv(a, b) if _divides(b) else None,
    "mod": lambda a, b: mod(a, b) if _divides(b) else None,
    "truncdiv": lambda a, b: floordiv(a, b) if _divides(b) and nonnegative(a) else None,
    "fmod": lambda a, b: mod(a, b) if _divides(b) and nonnegative(a) else None,
    "minimum": minimum,
    "maximum": maximum,
}
MOST_DEPTH = 8  # of nested divisions and extrema; past it, values are cheaper to compile than indices


def _divides(divisor: Index) -> bool:
    return not varies(divisor) and at_most(1, divisor)


def _symbolic(value: Value) -> Value | None:
    if not isinstance(value, Apply) or kind(value.operands[0].dtype) == "f":
        return None
    match value:
        case Apply("bit_and", (Predicate(first), Predicate(second))):
            return holds(first + second)
    operands = [as_index(operand) for operand in value.operands]
    if None in operands or any(atom.depth > MOST_DEPTH for atom in atoms_of(*operands)):
        return None
    if value.op in COMPARISONS:
        return holds(COMPARISONS[value.op](*operands))
    if value.op == "ne":
        return ~holds(equal(*operands))
    index = _ARITHMETIC[value.op](*operands) if value.op in _ARITHMETIC else None
    return cast(index_value(index), value.dtype) if index is not None and fits(index, value.dtype) else None


class _Propagation(Transform):
    def indirect(self, source: Value, below: Index, wrap: Index) -> Index:
        if (index := as_index(source)) is not None:
            index = normal(index + wrap) if at_most(index, -1) else index
            if within(index, below):
                return index
            if shifted := as_shifted(index, below):  # two bounds on one symbol: keep the tighter
                symbol, shift = shifted
                return normal(indirect(symbol.source, minimum(symbol.below, below - shift), symbol.wrap) + shift)
        return indirect(source, below, 0 if never_negative(source) else wrap)


def propagate_indices(program: Program) -> Program:
    propagation = _Propagation(_symbolic)
    return per_nest(program, lambda nest: nest.rebuilt(propagation))
