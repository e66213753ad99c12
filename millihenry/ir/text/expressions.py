"""Parses the expressions of IR text: numbers, indices, guards and values.

An expression's kind follows from its operands. Arithmetic on indices gives an index and comparing them gives a guard;
beside a value, either becomes a value, and a number takes that value's dtype.
"""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from millihenry.ir import folds, sorting, values
from millihenry.ir.index.arithmetic import COMPARISONS, Guard, floordiv, guard, maximum, minimum, mod, normal
from millihenry.ir.index.atoms import Axis, Index, atoms_of, axes_of, from_terms, multiplied, terms, total
from millihenry.ir.ops import DTYPES, OPS, kind
from millihenry.ir.text.notation import COMBINES, INFIX, TYPES
from millihenry.ir.text.syntax import MAX_INTEGER, Source, arguments, callee, literal, members, word
from millihenry.ir.values import COMMUTATIVE, Buffer, Combiner, Fold, IRError, Projection, Sort, Value

MAX_TERMS, MAX_DEGREE, MAX_INDEX_DEPTH, MAX_AXES, MAX_CONDITIONS = 128, 32, 64, 60, 64


def _operator_type(sign: str) -> type:
    tree: Any = ast.parse(f"a {sign} b", mode="eval").body
    return type(tree.op if isinstance(tree, ast.BinOp) else tree.ops[0])


_OPERATORS = {_operator_type(sign): op for op, (sign, _) in INFIX.items()}


@dataclass(frozen=True)
class Condition:
    guard: Guard


@dataclass(frozen=True)
class Temporary:
    """A named expression, and the axes that must be written after its name."""

    meaning: Any
    subscript: tuple[Axis, ...]


def is_index(meaning: Any) -> bool:
    return type(meaning) is int or isinstance(meaning, sympy.Expr)


def _is_number(meaning: Any) -> bool:
    return isinstance(meaning, int | float)


def constant(number: Any, dtype: torch.dtype) -> values.Const:
    if not _is_number(number) or dtype not in DTYPES.values():
        raise IRError(f"expected a number of one of the types {', '.join(DTYPES)}")
    made = values.const(number, dtype)
    if kind(dtype) != "f" and made.value != number:
        raise IRError(f"{number} does not fit {dtype}")
    return made


def as_value(meaning: Any, dtype: torch.dtype | None = None) -> Value:
    """`dtype` is the one that a bare number takes."""
    if isinstance(meaning, Value):
        return meaning
    if isinstance(meaning, Condition):
        return values.holds(meaning.guard)
    if _is_number(meaning) and (dtype is not None or type(meaning) is bool):
        return constant(meaning, dtype or torch.bool)
    if is_index(meaning):
        return values.index_value(meaning)
    raise IRError(f"give {meaning} a type, as in f32({meaning})" if _is_number(meaning) else "expected a scalar value")


def _alike(meanings: Sequence[Any]) -> list[Value]:
    dtype = next((as_value(meaning).dtype for meaning in meanings if not _is_number(meaning)), None)
    return [as_value(meaning, dtype) for meaning in meanings]


def _limited(index: Index) -> Index:
    polynomial = terms(index)
    if len(polynomial) > MAX_TERMS or any(len(m) > MAX_DEGREE or abs(c) >= MAX_INTEGER for m, c in polynomial.items()):
        raise IRError(f"an index is limited to {MAX_TERMS} terms of {MAX_DEGREE} factors, and numbers below 2**128")
    if any(atom.depth > MAX_INDEX_DEPTH for atom in atoms_of(index)):
        raise IRError(f"an index nests deeper than the limit of {MAX_INDEX_DEPTH}")
    return index


def _on_indices(op: str, a: Index, b: Index) -> Any:
    """None for an operation that only values have."""
    if op in COMPARISONS:
        return Condition(COMPARISONS[op](a, b))
    if op in ("floordiv", "mod") and type(b) is int and b <= 0:
        raise IRError("an index must be divided by a positive number")
    if op == "mul" and len(terms(a)) * len(terms(b)) > 4 * MAX_TERMS:
        raise IRError(f"an index is limited to {MAX_TERMS} terms")
    rules: dict[str, Callable[[], Index]] = {
        "add": lambda: from_terms(total([terms(a), terms(b)])),
        "sub": lambda: from_terms(total([terms(a), terms(-b)])),
        "mul": lambda: from_terms(multiplied(terms(a), terms(b))),
        "floordiv": lambda: floordiv(a, b),
        "mod": lambda: mod(a, b),
    }
    return _limited(rules[op]()) if op in rules else None


def conjunction(parts: Sequence[Any]) -> Condition:
    if not all(isinstance(part, Condition) for part in parts):
        raise IRError("`and` joins comparisons of indices; for values, use &")
    conditions = [condition for part in parts for condition in part.guard]
    if len(conditions) > MAX_CONDITIONS:
        raise IRError(f"a guard is limited to {MAX_CONDITIONS} comparisons")
    return Condition(guard(*conditions))


class Expressions:
    """Reads the expressions of one nest or combine function, or those outside both."""

    def __init__(self, source: Source, names: Mapping[str, Any], combines: Mapping[str, Combiner]) -> None:
        self.source, self.names, self.combines = source, names, combines
        self.temporaries: dict[str, Temporary] = {}
        self.loops: list[tuple[str, Axis]] = []  # outermost first
        self.folded: list[Axis] = []  # those of the loops that are comprehensions
        self.spellings: dict[Axis, str] = {}

    def enter(self, target: ast.expr, extent: Index) -> Axis:
        """Bind a loop variable. `i_1` is how a second axis called `i` is written."""
        spelling = word(target)
        if spelling is None:
            raise IRError("a loop variable must be a name")
        if len(self.loops) >= MAX_AXES:
            raise IRError(f"loops nest deeper than the limit of {MAX_AXES}")
        axis = Axis(re.sub(r"(?<=.)_\d+$", "", spelling), extent)
        while self.spellings.setdefault(axis, spelling) != spelling:
            axis = Axis(spelling if axis.name != spelling else f"{spelling}_{len(self.spellings)}", extent)
        self.loops.append((spelling, _limited(axis)))
        return axis

    def assign(self, target: ast.expr, node: ast.expr) -> None:
        targets, meaning = members(target), self.meaning(node)
        meanings = meaning if isinstance(meaning, list) else [meaning]
        if len(targets) != len(meanings):
            raise IRError(f"there are {len(targets)} names for {len(meanings)} values")
        for one, meaning in zip(targets, meanings, strict=True):
            name = word(one.value if isinstance(one, ast.Subscript) else one)
            subscript = self.subscript(one) if isinstance(one, ast.Subscript) else ()
            if name is None or name in dict(self.loops) or not all(isinstance(axis, Axis) for axis in subscript):
                raise IRError("expected an element of a declared buffer, or a new name, as in `a` or `a[t]`")
            self.temporaries[name] = Temporary(meaning, subscript)

    def subscript(self, node: ast.Subscript) -> tuple[Index, ...]:
        return tuple(map(self.index, members(node.slice)))

    def named(self, name: str, subscript: tuple[Index, ...] = ()) -> Any:
        if name in (loops := dict(self.loops)):
            return loops[name]
        if name not in self.temporaries:
            if name not in self.names and name not in ("inf", "nan"):
                raise IRError(f"{name} is not defined")
            return self.names[name] if name in self.names else float(name)
        found = self.temporaries[name]
        if subscript != found.subscript:
            raise IRError(f"{name} must have the subscript that it was defined with, over the same ranges")
        meaning = found.meaning
        indices = meaning.guard if isinstance(meaning, Condition) else [meaning] * is_index(meaning)
        for axis in meaning.axes if isinstance(meaning, Value) else axes_of(*indices):
            if axis in self.folded and axis not in subscript:
                raise IRError(f"{name} uses another {axis.name}: rename this one, or define {name}[{axis.name}]")
        return meaning

    def element(self, node: ast.expr) -> tuple[Buffer, tuple[Index, ...]] | None:
        if isinstance(node, ast.Subscript) and (name := word(node.value)) and name not in self.temporaries:
            buffer = self.names.get(name)
            return (buffer, self.subscript(node)) if isinstance(buffer, Buffer) else None
        return None

    def index(self, node: ast.expr) -> Index:
        meaning = self.meaning(node)
        if not is_index(meaning):
            hint = ": make one of a value with indirect(value, below=n)" * isinstance(meaning, Value)
            raise self.source.error(node, f"expected an index{hint}")
        return normal(meaning)

    def guard(self, node: ast.expr) -> Guard:
        meaning = self.meaning(node)
        if not isinstance(meaning, Condition):
            raise self.source.error(node, "expected comparisons of indices, joined by `and`")
        return meaning.guard

    def value(self, node: ast.expr, dtype: torch.dtype | None = None) -> Value:
        with self.source.at(node):
            return as_value(self.meaning(node), dtype)

    def limits(self, below: ast.expr, wrap: ast.expr | None) -> tuple[Index, Index]:
        limit = self.index(below)
        if wrap is None or (isinstance(wrap, ast.Constant) and type(wrap.value) is bool):
            return limit, limit if literal(wrap, bool) else 0
        return limit, self.index(wrap)

    def meaning(self, node: ast.expr) -> Any:
        with self.source.at(node):
            match node:
                case ast.Constant(number) if _is_number(number):
                    return number
                case ast.Name(name):
                    return self.named(name)
                case ast.Subscript(ast.Name(name)) if name in self.temporaries:
                    return self.named(name, self.subscript(node))
                case ast.Subscript():
                    return self.load(node, ())
                case ast.UnaryOp(ast.USub(), operand):
                    meaning = self.meaning(operand)
                    return -meaning if is_index(meaning) or _is_number(meaning) else -as_value(meaning)
                case ast.UnaryOp(ast.Invert(), operand):
                    return ~self.value(operand)
                case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
                    return self.infix(sign, self.meaning(left), self.meaning(right))
                case ast.Compare(first, signs, rest):
                    chain = [self.index(member) for member in (first, *rest)]
                    return conjunction(list(map(self.infix, signs, chain, chain[1:])))
                case ast.BoolOp(ast.And(), operands):
                    return conjunction(list(map(self.meaning, operands)))
                case ast.Call(ast.Name(function)):
                    return self.call(function, node)
            raise IRError("this is not an expression of the IR")

    def infix(self, sign: ast.AST, left: Any, right: Any) -> Any:
        if type(sign) not in _OPERATORS:
            raise IRError("the IR has no such operator" + ": write pow(a, b), or n * n" * isinstance(sign, ast.Pow))
        op = _OPERATORS[type(sign)]
        result = _on_indices(op, left, right) if is_index(left) and is_index(right) else None
        return values.apply(op, *_alike([left, right])) if result is None else result

    def load(self, node: ast.expr, conditions: Guard) -> Value:
        element = self.element(node)
        if element is None:
            self.meaning(node.value if isinstance(node, ast.Subscript) else node)  # reports an unknown name
            raise IRError("expected an element of a buffer, as in x[i]")
        if element[0].dtype not in DTYPES.values():
            raise IRError(f"a nest cannot load {element[0].dtype}")
        return values.load(*element, conditions)

    def call(self, function: str, node: ast.Call) -> Any:
        match function:
            case "index":
                return values.index_value(self.index(*arguments(node, "index")))
            case "holds":
                return values.holds(self.guard(*arguments(node, "guard")))
            case "min" | "max":
                return _limited((minimum if function == "min" else maximum)(*map(self.index, arguments(node, "a b"))))
            case "indirect":
                value, below, wrap = arguments(node, "value below", "wrap")
                return _limited(values.indirect(self.value(value), *self.limits(below, wrap)))
            case "load":
                element, when = arguments(node, "element when")
                return self.load(element, self.guard(when))
            case "where":
                condition, *branches = arguments(node, "condition then otherwise")
                return values.where(self.value(condition), *_alike(list(map(self.meaning, branches))))
            case "bitcast":
                value, dtype = arguments(node, "value dtype")
                return values.bitcast(self.value(value), scalar_type(dtype))
            case "reduce":
                combine, elements = arguments(node, "combine elements")
                return self.fold(combine, elements, None, False)
            case "scan":
                combine, elements, at, reverse = arguments(node, "combine elements at", "reverse")
                return self.fold(combine, elements, self.index(at), literal(reverse, bool, False))
            case "sort":
                elements, at = arguments(node, "elements at")
                return self.fold(None, elements, self.index(at), False)
        if function in TYPES:
            dtype = scalar_type(node.func)
            return values.cast(self.value(arguments(node, "value")[0], dtype), dtype)
        if function in OPS and not node.keywords:
            return values.apply(function, *_alike(list(map(self.meaning, node.args))))
        raise IRError(f"{function} takes no keywords" if function in OPS else f"unknown operation {function!r}")

    def fold(
        self, function: ast.expr | None, elements: ast.expr, at: Index | None, reverse: bool
    ) -> Value | list[Value]:
        """Without a combine function, a sort."""
        match elements:
            case ast.ListComp(body, [ast.comprehension(target, over, [], 0)]) if callee(over) == "range":
                axis = self.enter(target, self.index(*arguments(over, "extent")))
            case _:
                raise self.source.error(elements, "expected [... for t in range(n)]")
        self.folded.append(axis)
        operands = tuple(map(self.value, members(body)))
        self.folded.pop()
        self.loops.pop()
        if function is None:
            combine = sorting.lexicographic(tuple(operand.dtype for operand in operands))
        else:
            with self.source.at(function):
                combine = self.combine(word(function) or "", operands)
        picks: list[Value]
        if re.fullmatch(r"r\d+", axis.name):  # already named as `bind` names them
            fold = (Fold if function else Sort)(combine, axis, operands, at, reverse)
            picks = [Projection(fold, slot) for slot in range(len(operands))]
        elif function is None:
            picks = sorting.sort(axis, operands, at)
        elif at is None:
            picks = folds.reduce(combine, axis, operands)
        else:
            picks = folds.scan(combine, axis, operands, at, reverse)
        return picks if len(picks) > 1 else picks[0]

    def combine(self, name: str, operands: Sequence[Value]) -> Combiner:
        if not operands:
            raise IRError("a fold needs at least one operand")
        if name in self.combines:
            found = self.combines[name]
        elif name in COMBINES and kind(operands[0].dtype) != "b":
            found = COMBINES[name](operands[0].dtype)
        elif name in COMMUTATIVE:
            found = folds.simple(name, operands[0].dtype)
        else:
            raise IRError(f"expected a combine function: {', '.join((*COMMUTATIVE, *COMBINES, *self.combines))}")
        if [operand.dtype for operand in operands] != (wanted := [result.dtype for result in found.results]):
            raise IRError(f"{name} takes {wanted}, not {[operand.dtype for operand in operands]}")
        return found


def scalar_type(node: ast.expr) -> torch.dtype:
    dtype = TYPES.get(word(node) or "")
    if dtype is None or dtype not in DTYPES.values():
        raise IRError(f"expected one of the types {', '.join(DTYPES)}")
    return dtype
