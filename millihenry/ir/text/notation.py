"""The vocabulary that the printer and the parser share, and the small pieces of text: indices, calls and strings."""

import json
import keyword
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from millihenry.ir import folds
from millihenry.ir.index.atoms import Atom, Binary, FloorDiv, Index, Min, Mod, from_terms, ordered_terms, terms
from millihenry.ir.index.ranges import interval
from millihenry.ir.ops import DTYPES
from millihenry.ir.program import Origin
from millihenry.ir.values import Combiner

VERSION = 2
INDENT = "    "


def _members(*kinds: type) -> dict[str, Any]:
    return {str(value).removeprefix("torch."): value for value in vars(torch).values() if isinstance(value, kinds)}


TYPES: dict[str, torch.dtype] = _members(torch.dtype) | DTYPES
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()} | {dtype: name for name, dtype in DTYPES.items()}
FORMATS = _members(torch.layout, torch.memory_format)  # written as `torch.strided`

# Operations are recognised by their position, so a buffer may be called `add` or `exp`. These words it may not be.
RESERVED = frozenset(
    (*keyword.kwlist, *TYPES, "_", "call", "constant", "inf", "nan", "opaque", "program", "size", "update", "version")
)

COMPARISON, SUM, PRODUCT, UNARY, PRIMARY = 0, 5, 6, 7, 8  # how tightly Python's operators bind
INFIX = {
    **{op: (sign, COMPARISON) for op, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items()},
    "ne": ("!=", COMPARISON),
    "bit_or": ("|", 1),
    "bit_xor": ("^", 2),
    "bit_and": ("&", 3),
    "shift_left": ("<<", 4),
    "shift_right": (">>", 4),
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    "floordiv": ("//", PRODUCT),
    "mod": ("%", PRODUCT),
}

# Besides these, a commutative operation names its own combine function. Each takes the first operand's dtype.
COMBINES: dict[str, Callable[[torch.dtype], Combiner]] = {
    "argmax": lambda dtype: folds.arg_extreme(dtype, True),
    "argmin": lambda dtype: folds.arg_extreme(dtype, False),
    "moments": folds.moments,
    "online_softmax": folds.online_softmax,
    "add_pairwise": lambda dtype: folds.ordered("add", "pairwise", dtype),
    "mul_pairwise": lambda dtype: folds.ordered("mul", "pairwise", dtype),
    "add_mma": lambda dtype: folds.ordered("add", "mma", dtype),
    "add_fma": lambda dtype: folds.ordered("add", "fma", dtype),
}


class Text(NamedTuple):
    """An expression's source, and how tightly it binds."""

    source: str
    binds: int = PRIMARY

    def at(self, binds: int) -> str:
        return self.source if self.binds >= binds else f"({self.source})"


def index_text(index: Index, name: Callable[[Any], str] = lambda leaf: leaf.name, to_run: bool = False) -> str:
    """Python source for an index. `name` gives an identifier for each size, axis and indirect symbol.

    Source that is `to_run` never divides by zero, as an index may where its result is not used.
    """

    def atom_text(atom: Atom) -> Text:
        if to_run and isinstance(atom, FloorDiv | Mod) and interval(atom.right)[0] < 1:
            return binary_text(atom, atom_text, divisor="({} or 1)")
        return binary_text(atom, atom_text) if isinstance(atom, Binary) else Text(name(atom))

    return polynomial_text(index, atom_text).source


def polynomial_text(index: Index, atom_text: Callable[[Atom], Text]) -> Text:
    ordered, source = ordered_terms(index), ""
    for monomial, coefficient in ordered:
        factors = [atom_text(atom) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, Text(str(abs(coefficient))))
        if len(factors) == 1 and len(ordered) == 1 and coefficient > 0:
            return factors[0]
        alone = len(factors) == 1 and (source or coefficient > 0)
        sign = (" - " if source else "-") if coefficient < 0 else (" + " if source else "")
        source += sign + " * ".join(factor.at(PRODUCT if alone else PRIMARY) for factor in factors)
    return Text(source, SUM if len(ordered) > 1 else PRODUCT) if source else Text("0")


def binary_text(atom: Binary, atom_text: Callable[[Atom], Text], divisor: str = "{}") -> Text:
    left, right = (polynomial_text(operand, atom_text) for operand in atom.operands)
    if isinstance(atom, FloorDiv | Mod):
        sign = "%" if isinstance(atom, Mod) else "//"
        return Text(f"{left.at(PRODUCT)} {sign} {divisor.format(right.at(PRIMARY))}", PRODUCT)
    return Text(f"{'min' if isinstance(atom, Min) else 'max'}({left.source}, {right.source})")


def condition_text(condition: Index, atom_text: Callable[[Atom], Text]) -> str:
    """`condition >= 0` as a comparison without negative terms, such as `i >= 1` or `i < n`."""
    varying = [c for monomial, c in ordered_terms(condition) if any(atom.varies for atom in monomial)]
    upper_bound = bool(varying) and varying[0] < 0
    polynomial = terms(condition + 1 if upper_bound else condition).items()
    more, less = (
        polynomial_text(from_terms({m: sign * c for m, c in polynomial if sign * c > 0}), atom_text).source
        for sign in (1, -1)
    )
    return f"{less} < {more}" if upper_bound else f"{more} >= {less}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else ascii(text)


def applied(function: str, *arguments: str, **options: str | None) -> str:
    given = (f"{name}={value}" for name, value in options.items() if value is not None)
    return f"{function}({', '.join((*arguments, *given))})"


def tuple_text(members: Sequence[str]) -> str:
    return f"({members[0]},)" if len(members) == 1 else f"({', '.join(members)})"


def listed(members: Sequence[str]) -> str:
    return ", ".join(members) or "()"


def origin_text(origin: Origin) -> str | None:
    if origin.line:
        return tuple_text([quoted(origin.op), quoted(origin.line)])
    return quoted(origin.op) if origin.op else None
