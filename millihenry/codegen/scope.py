"""Where the statements of a kernel go while it is lowered, and what they have computed so far."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.grid import Grid
from millihenry.ir.index.atoms import Atom, Axis, Index, Size
from millihenry.ir.program import Check
from millihenry.ir.values import Buffer, Fold, Load, Node, Value, const
from millihenry.schedule.dots import Descriptor


@dataclass(eq=False)
class Context:
    """What all the scopes of one kernel share."""

    grid: Grid
    index_dtype: torch.dtype
    asserts: bool  # a failed check is a device assert; otherwise it is written to `faults`
    in_place: bool  # some store overwrites what the kernel reads
    lowerings: Mapping[type, Callable[[Any, Scope], Any]]  # of the nodes that are more than arithmetic
    sizes: dict[Size, K.Var] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)  # in the order of their slots in `faults`
    descriptors: dict[K.Var, tuple[Buffer, Descriptor]] = field(default_factory=dict)
    carried: dict[Fold, K.Var] = field(default_factory=dict)  # dots that add to the total of a sum around them
    scratch: Index = 0  # how many zeroed 64-bit words the kernel needs


@dataclass(eq=False, repr=False)
class Register(Value):
    """A variable as an IR value, so that others can be built on it. `varies_with` says where it is computed."""

    name: str
    dtype: torch.dtype
    varies_with: frozenset[Axis]

    def __post_init__(self) -> None:
        self._link()
        self.axes = self.varies_with


@dataclass(eq=False)
class Scope:
    """A function's body, or that of a loop over `axis`. A loop joins its parent's statements when it is complete, so
    whatever is hoisted out of it meanwhile lands before it.
    """

    context: Context
    frame: tuple[Axis, ...]  # the axes of its blocks, in order
    parent: Scope | None = None
    axis: Axis | None = None
    counter: K.Var | None = None
    statements: list[K.Statement] = field(default_factory=list)
    known: dict[Node | Atom | K.Expr, Any] = field(default_factory=dict)  # the block for each, or a fold's blocks
    folds: dict[Fold, Sequence[K.Expr]] = field(default_factory=dict)  # their results, in whatever frame
    frames: dict[tuple[Axis, ...], Scope] = field(default_factory=dict)
    firsts: dict[Axis, K.Expr] = field(default_factory=dict)  # where the block starts along an axis
    evictions: dict[Load, str] = field(default_factory=dict)
    # Each gives the operand that a node equals, except in the iterations in which the scalar, if there is one, is true.
    shortcuts: list[tuple[K.Expr | None, Callable[[Node], Value | None]]] = field(default_factory=list)
    numbers: dict[str, Iterator[int]] = field(default_factory=lambda: collections.defaultdict(itertools.count))

    def loop(self, axis: Axis) -> Scope:
        counter = self.fresh("step", self.context.index_dtype)
        return Scope(self.context, self.frame, self, axis, counter, numbers=self.numbers)

    def framed(self, frame: tuple[Axis, ...]) -> Scope:
        """The same place in the kernel, for blocks with other dimensions. Only folds are not computed anew there."""
        self.frames.setdefault(self.frame, self)
        if frame not in self.frames:
            self.frames[frame] = replace(self, frame=frame, parent=self.parent and self.parent.framed(frame), known={})
        return self.frames[frame]

    def branch(self) -> Scope:
        """For the body of an `if`, which sees what has been computed so far."""
        return replace(self, statements=[], known=dict(self.known), frames={}, shortcuts=[])

    def shortcut(self, node: Node) -> tuple[K.Expr | None, Value] | None:
        found = ((unless, equal(node)) for unless, equal in self.hoisted(node.axes).shortcuts)
        return next(((unless, x) for unless, x in found if x is not None), None)

    def hoisted(self, axes: Collection[Axis]) -> Scope:
        """The outermost scope in which these axes are bound."""
        scope = self
        while scope.parent is not None and scope.axis not in axes:
            scope = scope.parent
        return scope

    def first(self, axis: Axis) -> K.Expr:
        return self.hoisted([axis]).firsts[axis]

    def shape(self, axes: Iterable[Axis]) -> K.Shape:
        used, blocks = {*self.frame}.intersection(axes), self.context.grid.blocks
        return tuple(K.Side(axis, blocks[axis] if axis in used else 1) for axis in self.frame) if used else ()

    def arange(self, axis: Axis, length: int) -> K.Expr:
        return K.Arange(self.frame.index(axis), tuple(K.Side(a, length if a is axis else 1) for a in self.frame))

    def bind(self, axis: Axis) -> K.Var:
        """A variable for the positions of the block along an axis."""
        grid, dtype, first = self.context.grid, self.context.index_dtype, self.first(axis)
        is_zero = first == K.literal(0)
        if axis in self.frame:
            steps = self.arange(axis, grid.blocks[axis])
            steps = steps.to(dtype) if dtype == torch.int64 else steps
            steps = grid.blocks[axis] - 1 - steps if axis in grid.mirrored else steps
            positions = steps if is_zero else first + steps
        else:
            positions = K.Full(const(0, dtype), dtype, ()) if is_zero else first
        positions = K.broadcast(positions, self.shape(axis.axes))  # a ragged axis varies with its extent too
        number = next(self.numbers[axis.name])
        variable = K.Var(axis.name + f"_{number}" * bool(number), dtype, positions.shape)
        self.add(K.Assign((variable,), (positions,)))
        self.known[axis] = variable
        return variable

    def fresh(self, prefix: str, dtype: torch.dtype, shape: K.Shape = ()) -> K.Var:
        return K.Var(f"{prefix}{next(self.numbers[prefix])}", dtype, shape)

    def add(self, *statements: K.Statement) -> None:
        self.statements += statements

    def assign(self, block: K.Expr, prefix: str = "v") -> K.Var:
        variable = self.fresh(prefix, block.dtype, block.shape)
        self.add(K.Assign((variable,), (block,)))
        return variable

    def unpack(self, fold: K.Reduce | K.Scan) -> list[K.Expr]:
        variables = tuple(self.fresh("v", operand.dtype, fold.shape) for operand in fold.operands)
        self.add(K.Assign(variables, (fold,)))
        return list(variables)

    def register(self, block: K.Expr, axes: frozenset[Axis]) -> Register:
        variable = block if isinstance(block, K.Var) else self.assign(block)
        self.hoisted(()).known[value := Register(variable.name, variable.dtype, axes)] = variable
        return value

    def let(self, block: K.Expr, axes: Collection[Axis], prefix: str = "v") -> K.Expr:
        """A variable for a pure expression, which is computed once."""
        scope = self.hoisted(axes)
        if not isinstance(block, K.Var) and block not in scope.known:
            scope.known[block] = scope.assign(block, prefix)
        return scope.known.get(block, block)
