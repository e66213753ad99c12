"""Lowers indices, guards and values to blocks, each once, in the outermost loop that binds its axes."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.scope import Register, Scope
from millihenry.ir.bounds import in_range, never_negative
from millihenry.ir.index import atoms
from millihenry.ir.index.arithmetic import normal
from millihenry.ir.index.atoms import Atom, Axis, Index, Indirect, Size, axes_of, from_terms, ordered_terms, terms
from millihenry.ir.index.ranges import nonnegative
from millihenry.ir.ops import COMPARISONS, kind
from millihenry.ir.values import (
    Apply,
    Const,
    Fold,
    IndexValue,
    Node,
    Predicate,
    Projection,
    Value,
    bitcast,
    cast,
    const,
    index_value,
    postorder,
    where,
)

ZERO = K.literal(0)
# The operations that give a bare number the dtype of the operand beside it.
_TAKE_LITERALS = {
    *("add", "sub", "mul", "fast_div", "truncdiv", "fma", "maximum", "minimum", "where"),
    *(*COMPARISONS, "bit_and", "bit_or", "bit_xor", "shift_left", "shift_right"),
}


def wrapped(source: Value, wrap: Index) -> Value:
    wide = cast(source, torch.int64)
    return wide if wrap == 0 or never_negative(source) else where(wide < 0, wide + index_value(wrap), wide)


def is_valid(source: Value, below: Index, wrap: Index) -> Value:
    if in_range(source, below, wrap):
        return const(True, torch.bool)
    position = wrapped(source, wrap)
    inside = position < index_value(below)
    return inside if never_negative(source) else (position >= 0) & inside


def full(constant: Const, shape: K.Shape = ()) -> K.Expr:
    return K.Full(constant, constant.dtype, shape)


def index(number: Index, scope: Scope) -> K.Expr:
    total = None
    for monomial, coefficient in ordered_terms(number):
        factors = [_atom(atom, scope) for atom in monomial]
        factors += [K.literal(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
        if total is None and coefficient < 0:
            factors[0] = K.op("neg", factors[0])
        term = functools.reduce(K.Expr.__mul__, factors)
        total = term if total is None else total - term if coefficient < 0 else total + term
    return total or ZERO


def operand(number: Index, scope: Scope) -> K.Expr:
    """An index as a literal or a variable."""
    return K.literal(number) if type(number) is int else scope.let(index(number, scope), axes_of(number), "j")


def _atom(atom: Atom, scope: Scope) -> K.Expr:
    if isinstance(atom, Size):
        sizes = scope.context.sizes
        return sizes.setdefault(atom, K.Var(f"n{len(sizes)}", scope.context.index_dtype))
    scope = scope.hoisted([atom] if isinstance(atom, Axis) else atom.axes)
    if atom is scope.context.grid.program:
        return K.Var("program", scope.context.index_dtype)
    if atom not in scope.known:
        scope.known[atom] = scope.let(_definition(atom, scope), atom.axes, "j")
    return scope.known[atom]


def _definition(atom: Atom, scope: Scope) -> K.Expr:
    if isinstance(atom, Indirect):
        safe = where(is_valid(atom.source, atom.below, atom.wrap), wrapped(atom.source, atom.wrap), 0)
        return value(cast(safe, scope.context.index_dtype), scope)
    if isinstance(atom, Axis):
        return scope.bind(atom)
    assert isinstance(atom, atoms.Binary)
    grid = scope.context.grid
    is_uniform = grid.dots and type(atom.right) is int and atom.right % grid.blocks.get(atom.left, math.nan) == 0
    if is_uniform and isinstance(atom, atoms.FloorDiv):  # as for a scale that a whole block of weights shares
        return scope.first(atom.left) // atom.right
    left, right = operand(atom.left, scope), operand(atom.right, scope)
    if isinstance(atom, atoms.Min | atoms.Max):
        return K.op("minimum" if isinstance(atom, atoms.Min) else "maximum", left, right)
    if nonnegative(atom.left):
        return left // right if isinstance(atom, atoms.FloorDiv) else left % right
    return K.op("floordiv" if isinstance(atom, atoms.FloorDiv) else "mod", left, right)


def _comparison(condition: Index, scope: Scope, is_equality: bool = False) -> K.Expr:
    """`condition >= 0`, with the block's last axis alone on the left: so Triton sees that a mask is uniform."""
    polynomial = terms(condition)
    last = next((axis for axis in reversed(scope.frame) if (axis,) in polynomial), None)
    left = {m: c for m, c in polynomial.items() if (m == (last,) if last else m)}
    rest = from_terms({m: c for m, c in polynomial.items() if m not in left})
    if not left:
        return value(const(rest == 0 if is_equality else rest >= 0, torch.bool), scope)
    if is_equality:
        test = K.op("eq", index(from_terms(left), scope), index(-rest, scope))
    elif all(coefficient < 0 for coefficient in left.values()):
        test = index(-from_terms(left), scope) < index(rest + 1, scope)
    else:
        test = index(from_terms(left), scope) >= index(-rest, scope)
    return scope.let(test, axes_of(condition), "m")


def mask(conditions: Iterable[Index], scope: Scope) -> K.Expr | None:
    conditions = list(dict.fromkeys(conditions))
    if len(conditions) == 2 and normal(sum(conditions)) == 0 and scope.context.grid.dots:
        return _comparison(conditions[0], scope, is_equality=True)  # beside a tile, two would run out of predicates
    test = all_of(_comparison(condition, scope) for condition in conditions)
    return test and scope.let(test, axes_of(*conditions), "m")


def all_of(masks: Iterable[K.Expr | None]) -> K.Expr | None:
    present = [each for each in masks if each is not None]
    return functools.reduce(K.Expr.__and__, present) if present else None


def value(root: Node, scope: Scope) -> Any:
    """Its block, or for a fold the blocks of its results."""

    def is_done(node: Node) -> bool:
        return node in scope.hoisted(node.axes).known or (node is not root and isinstance(node, Const | IndexValue))

    def needs(node: Node) -> Sequence[Node]:
        shortcut = scope.shortcut(node)
        return shortcut[1:] if shortcut else () if isinstance(node, Fold) else node.inputs

    for node in postorder([root], is_done, needs):
        outer = scope.hoisted(node.axes)
        if node not in outer.known:  # a loop may compute several folds at once
            outer.known[node] = _lowered(node, outer)
    return scope.hoisted(root.axes).known[root]


def blocks(values: Sequence[Value], axes: frozenset[Axis], scope: Scope) -> list[K.Expr]:
    return [K.broadcast(value(each, scope), scope.shape(axes)) for each in values]


def _by_shortcut(node: Node, unless: K.Expr | None, usually: Value, scope: Scope) -> K.Expr:
    if unless is None:
        return value(usually, scope)
    result, branch = scope.assign(blocks([usually], node.axes, scope)[0]), scope.branch()
    branch.add(K.Assign((result,), (K.broadcast(value(node, branch), result.shape),)))
    scope.add(K.If(unless, tuple(branch.statements)))
    return result


def _lowered(node: Node, scope: Scope) -> Any:
    if shortcut := scope.shortcut(node):
        return _by_shortcut(node, *shortcut, scope)
    match node:
        case Register():
            return scope.hoisted(()).known[node]
        case Projection(fold, slot):
            return value(fold, scope)[slot]
        case Predicate(conditions):
            return mask(conditions, scope)
        case Const():
            return scope.let(full(node), node.axes, "c")
        case IndexValue(number) | Apply("cast", (IndexValue(number),), torch.int32 | torch.float32 | torch.float64):
            block = operand(number, scope)
            return scope.let(block if node.dtype == scope.context.index_dtype else block.to(node.dtype), node.axes)
        case Apply("cast") if scope.context.grid.is_short_of_instructions and (quick := _quick_cast(node, scope)):
            return scope.let(quick, node.axes)
        case Apply(name, operands):
            bare = name in _TAKE_LITERALS and not all(isinstance(each, Const) for each in operands[name == "where" :])
            given: list[Any] = [bare and _literal(each) or value(each, scope) for each in operands]
            return scope.let(_applied(node, given), node.axes)
    return scope.context.lowerings[type(node)](node, scope)


def _quick_cast(node: Apply, scope: Scope) -> K.Expr | None:
    """The same bits in fewer instructions. Weights are dequantised at the rate of memory only without conversions."""

    def block(x: Value) -> K.Expr:
        return value(x, scope)

    def narrow(x: Value) -> Value | None:
        exact = cast(x, node.dtype)
        is_exact = isinstance(x, Const) and cast(exact, x.dtype) is x
        return exact if is_exact or (isinstance(x, Apply) and x.operands == (exact,)) else None

    match node:
        case Apply(_, (Apply("add" | "sub" | "mul" as name, operands),), torch.float16 | torch.bfloat16):
            # float32 is wide enough that rounding twice is the same as rounding once.
            pair = [x for x in map(narrow, operands) if x is not None]
            return K.op(name, *map(block, pair)) if len(pair) == 2 else None
        case Apply(_, (Apply("cast", (Apply("cast", (whole,)) as wide,)),), torch.float32) if _is_byte(whole):
            return block(wide)
        case Apply(_, (Apply("cast", (whole,)),), torch.float16 | torch.bfloat16) if _is_byte(whole):
            magic = const(1 / torch.finfo(node.dtype).eps, node.dtype)  # its last place is 1
            if (nibble := _nibble(whole)) and (word := block(nibble[1])).shape and not scope.context.grid.dots:
                unpack = f"{nibble[0]}_nibble_{str(node.dtype).removeprefix('torch.')}"  # four at a time
                return K.Op(unpack, (word,), node.dtype, word.shape) - block(magic)
            if in_range(whole, int(magic.value)):
                bits = cast(whole, torch.int16) | (0x6400 if node.dtype == torch.float16 else 0x4300)
                return block(bitcast(bits, node.dtype)) - block(magic)
        case Apply(_, (whole,), torch.float32) if _is_byte(whole):
            return block(bitcast(cast(whole, torch.int32) + 0x4B400000, torch.float32) - 3 * 2**22)
    return None


def _nibble(x: Value) -> tuple[str, Value] | None:
    """Which half it is, of which byte."""
    match x:
        case Apply("bit_and", (Apply("shift_right", (byte, Const(value=4))), Const(value=15))):
            return "high", byte
        case Apply("bit_and", (byte, Const(value=15))):
            return "low", byte
        case Apply("shift_right", (byte, Const(value=4)), torch.uint8):
            return "high", byte
    return None


def _is_byte(x: Value) -> bool:
    return x.dtype in (torch.int8, torch.uint8)


def _literal(x: Value) -> K.Expr | None:
    """The bare number, if Triton takes that for exactly this constant."""
    if not isinstance(x, Const):
        return None
    if x.dtype == torch.float32:
        is_exact = x.text != "-0.0" and not 0 < abs(x.value) < torch.finfo(torch.float32).tiny
    else:
        is_exact = x.dtype in (torch.int32, torch.int64) and abs(x.value) < 2**31
    return K.Literal(x.text, x.dtype) if is_exact else None


def _applied(node: Apply, operands: Sequence[K.Expr]) -> K.Expr:
    source, dtype, first = node.operands[-1].dtype, node.dtype, operands[0]
    if node.op == "cast" and dtype == torch.bool:
        return K.op("ne", first, 0)
    if node.op == "cast" and (kind(source), kind(dtype)) == ("f", "i") and dtype.itemsize < 4:
        return first.to(torch.int64).to(dtype)  # eager wraps, where a direct conversion would saturate
    divisor = getattr(node.operands[-1], "value", 0) if node.op in ("floordiv", "mod") and source.itemsize >= 4 else 0
    if 0 < divisor < 2**31 and divisor.bit_count() == 1:
        return first & divisor - 1 if node.op == "mod" else first >> divisor.bit_length() - 1
    return K.Op(node.op, tuple(operands), dtype, K.merged(operands))
