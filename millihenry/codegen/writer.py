"""Writes indices and values as lines of Triton, each once, in the outermost loop that binds its axes.

A value's block shape is that of the dimensions with lanes among its axes. With none it is a scalar.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from millihenry.codegen import scalars
from millihenry.ir.atoms import (
    Atom,
    Axis,
    Binary,
    FloorDiv,
    Index,
    Indirect,
    Max,
    Min,
    Size,
    axes_of,
    from_terms,
    ordered_terms,
    terms,
)
from millihenry.ir.bounds import in_range, never_negative
from millihenry.ir.ranges import nonnegative
from millihenry.ir.values import Apply, Const, Holds, IndexValue, Node, Value, cast, const, index_value, walk, where

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"


@dataclass(eq=False)
class Scope:
    """A function's body, or that of a loop over `axis`. A loop joins its parent's lines when it is complete, so
    whatever is hoisted out of it meanwhile lands before it.
    """

    parent: Scope | None = None
    axis: Axis | None = None
    lines: list[str] = field(default_factory=list)
    names: dict[Any, Any] = field(default_factory=dict)  # of nodes, atoms and texts

    def home(self, axes: frozenset[Axis]) -> Scope:
        scope = self
        while scope.parent is not None and scope.axis not in axes:
            scope = scope.parent
        return scope

    def block(self, header: str, lines: Iterable[str]) -> None:
        self.lines += [header, *(f"    {line}" for line in lines)]


def define(name: str, parameters: Iterable[str], lines: Iterable[str]) -> str:
    return "\n    ".join([f"def {name}({', '.join(parameters)}):", *lines])


def module(functions: Sequence[str]) -> str:
    """The source of these functions and of the helpers that they call."""
    used = [text for name, text in scalars.HELPERS.items() if any(re.search(rf"\b{name}\(", f) for f in functions)]
    return "\n\n\n@triton.jit\n".join([HEADER, *used, *dict.fromkeys(functions)]) + "\n"


@dataclass(eq=False, repr=False)
class Register(Value):
    """A Triton variable, so that IR values can be built on it."""

    name: str
    dtype: torch.dtype
    varies_with: frozenset[Axis]

    def __post_init__(self) -> None:
        self._link()
        self.axes = self.varies_with


def wrapped(source: Value, wrap: Index) -> Value:
    wide = cast(source, torch.int64)
    return wide if wrap == 0 or never_negative(source) else where(wide < 0, wide + index_value(wrap), wide)


def is_valid(source: Value, below: Index, wrap: Index) -> Value:
    if in_range(source, below, wrap):
        return const(True, torch.bool)
    index = wrapped(source, wrap)
    return index < index_value(below) if never_negative(source) else (index >= 0) & (index < index_value(below))


class Writer:
    def __init__(self, lanes: Mapping[Axis, int], wide: bool) -> None:
        self.lanes = lanes  # the dimensions that have any, in the order of a block's shape
        self.index_dtype = torch.int64 if wide else torch.int32
        self.index_type = scalars.type_name(self.index_dtype)
        self.counters: dict[str, Iterator[int]] = {}
        self.sizes: dict[Size, str] = {}

    def shape(self, axes: Iterable[Axis]) -> list[int]:
        used = self.lanes.keys() & axes
        return [block if axis in used else 1 for axis, block in self.lanes.items()] if used else []

    def spread(self, text: str, has: Iterable[Axis], needs: Iterable[Axis]) -> str:
        shape = self.shape(needs)
        return text if self.shape(has) == shape else f"tl.broadcast_to({text}, {shape})"

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self.counters.setdefault(prefix, itertools.count()))}"

    def assign(self, scope: Scope, text: str, prefix: str = "v") -> str:
        name = self.fresh(prefix)
        scope.lines.append(f"{name} = {text}")
        return name

    def let(self, scope: Scope, axes: frozenset[Axis], text: str, prefix: str = "v") -> str:
        """A name for a pure expression."""
        home = scope.home(axes)
        if text not in home.names:
            home.names[text] = text if text.isidentifier() else self.assign(home, text, prefix)
        return home.names[text]

    def index(self, index: Index, scope: Scope) -> str:
        text = ""
        for monomial, coefficient in ordered_terms(index):
            factors = [self.atom(atom, scope) for atom in monomial]
            factors += [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial)
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ").replace(" - ", "-", text.startswith(" - ")) or "0"

    def operand(self, index: Index, scope: Scope) -> str:
        """An index as one token."""
        return str(index) if type(index) is int else self.let(scope, axes_of(index), self.index(index, scope), "j")

    def atom(self, atom: Atom, scope: Scope) -> str:
        if isinstance(atom, Size):
            return self.sizes.setdefault(atom, f"n{len(self.sizes)}")
        scope = scope.home(atom.axes if not isinstance(atom, Axis) else frozenset([atom]))
        if atom not in scope.names:
            scope.names[atom] = self.let(scope, atom.axes, self.define(atom, scope), "j")
        return scope.names[atom]

    def define(self, atom: Atom, scope: Scope) -> str:
        if isinstance(atom, Indirect):
            safe = where(is_valid(atom.source, atom.below, atom.wrap), wrapped(atom.source, atom.wrap), 0)
            return self.value(cast(safe, self.index_dtype), scope)
        assert isinstance(atom, Binary), f"{atom} is not bound here"
        left, right = self.operand(atom.left, scope), self.operand(atom.right, scope)
        if isinstance(atom, Min | Max):
            return f"tl.{'minimum' if isinstance(atom, Min) else 'maximum'}({left}, {right})"
        if nonnegative(atom.left):
            return f"{left} {'//' if isinstance(atom, FloorDiv) else '%'} {right}"
        return f"floor_{'divide' if isinstance(atom, FloorDiv) else 'modulo'}({left}, {right})"

    def comparison(self, condition: Index, scope: Scope) -> str:
        """`condition >= 0`, with the last lanes alone on the left: that is how Triton sees that a mask is uniform."""
        polynomial = terms(condition)
        lane = next((axis for axis in reversed(list(self.lanes)) if (axis,) in polynomial), None)
        left = {m: c for m, c in polynomial.items() if (m == (lane,) if lane else m)}
        rest = from_terms({m: c for m, c in polynomial.items() if m not in left})
        if not left:
            return self.value(const(rest >= 0, torch.bool), scope)
        if all(coefficient < 0 for coefficient in left.values()):
            text = f"{self.index(-from_terms(left), scope)} < {self.index(rest + 1, scope)}"
        else:
            text = f"{self.index(from_terms(left), scope)} >= {self.index(-rest, scope)}"
        return self.let(scope, axes_of(condition), text, "m")

    def all_of(self, conditions: Iterable[Index], scope: Scope) -> str | None:
        conditions = list(dict.fromkeys(conditions))
        text = " & ".join(self.comparison(condition, scope) for condition in conditions)
        return self.let(scope, axes_of(*conditions), text, "m") if text else None

    def value(self, root: Node, scope: Scope) -> Any:
        def written(node: Node) -> bool:
            return node in scope.home(node.axes).names or (node is not root and isinstance(node, Const | IndexValue))

        for node in walk([root], written, into_folds=False):
            home = scope.home(node.axes)
            if node not in home.names:  # a loop may compute several folds at once
                home.names[node] = self.node(node, home)
        return scope.home(root.axes).names[root]

    def node(self, node: Node, scope: Scope) -> Any:
        match node:
            case Register(name):
                return name
            case Holds(conditions):
                return self.all_of(conditions, scope)
            case Const():
                return self.let(scope, node.axes, scalars.filled([], node), "c")
            case IndexValue(index) | Apply("cast", (IndexValue(index),), torch.int32 | torch.float32 | torch.float64):
                conversion = f".to({scalars.type_name(node.dtype)})" * (node.dtype != self.index_dtype)
                return self.let(scope, node.axes, self.operand(index, scope) + conversion)
            case Apply(op, operands):
                others = any(not isinstance(operand, Const) for operand in operands[op == "where" :])
                bare = others and (op in scalars.INFIX or op in ("where", "maximum", "minimum", "fma"))
                texts = [
                    scalars.number(operand)
                    if bare and isinstance(operand, Const) and scalars.is_plain_literal(operand)
                    else self.value(operand, scope)
                    for operand in operands
                ]
                return self.let(scope, node.axes, scalars.spell(node, texts, bool(self.shape(node.axes))))
        raise AssertionError(f"cannot write {node}")
