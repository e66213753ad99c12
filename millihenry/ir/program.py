"""Programs: a list of loop nests and external calls over buffers, each of which is written by one statement.

A program stays functional throughout. Which buffers share storage is a separate fact, `homes`, that only
code generation acts on.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import sympy

from millihenry.ir.index.arithmetic import Guard, dense_strides, guard
from millihenry.ir.index.atoms import Axis, Index, Size, leaves_of
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Buffer, Fold, Load, Node, Value, indices_of, sources_of, walk

STORE_COMBINES = ("add", "mul", "maximum", "minimum")


@dataclass(frozen=True)
class Origin:
    """The operator behind a statement, and the user's line: "model.py:41: x = self.wte(tokens)", or ""."""

    op: str
    line: str = ""


@dataclass(frozen=True)
class Store:
    """Writes `value` at `index`, for every point of `axes` at which `guard` holds.

    Without a `base`, each element of the buffer is written once at most, and the others are undefined. With one,
    the buffer starts as a copy of it, indices may repeat, and `combine` ("add", "mul", "maximum" or "minimum") merges
    the value with what is there; without `combine`, any one of the values at a repeated index wins.
    """

    buffer: Buffer
    axes: tuple[Axis, ...]  # a ragged axis comes after those that its extent uses
    index: tuple[Index, ...]
    value: Value
    guard: Guard = ()
    base: Buffer | None = None
    combine: str | None = None

    @property
    def indices(self) -> tuple[Index, ...]:
        return self.axes + self.index + self.guard

    def rebuilt(self, rewriter: Rewriter, axes: tuple[Axis, ...] | None = None) -> Store:
        return Store(
            self.buffer,
            rewriter.all(self.axes) if axes is None else axes,
            rewriter.all(self.index),
            rewriter.value(self.value),
            guard(*rewriter.all(self.guard)),
            self.base,
            self.combine,
        )


@dataclass(frozen=True)
class Check:
    """Fails unless `value`, plus `wrap` if it is negative, is in `range(below)` at every point of `axes`."""

    axes: tuple[Axis, ...]
    value: Value
    below: Index
    wrap: Index
    message: str  # "{index}" stands for the value, and "{size}" for `below`
    origin: Origin

    MESSAGE = "index {index} is out of bounds for size {size}"  # the default in IR text

    @property
    def indices(self) -> tuple[Index, ...]:
        return (*self.axes, self.below, self.wrap)

    def where(self) -> str:
        """The line that follows the message when the check fails, indented by two spaces."""
        return f"in {self.origin.op}" + (f", at {self.origin.line}" if self.origin.line else "")

    def rebuilt(self, rewriter: Rewriter, axes: tuple[Axis, ...] | None = None) -> Check:
        below, wrap = rewriter.all([self.below, self.wrap])
        axes = rewriter.all(self.axes) if axes is None else axes
        return Check(axes, rewriter.value(self.value), below, wrap, self.message, self.origin)


Effect: TypeAlias = Store | Check


def roots_of(effect: Effect) -> list[Value]:
    return [effect.value, *sources_of(effect.indices)]


@dataclass(frozen=True, eq=False)
class Nest:
    """Effects that become one kernel. Each ranges over its own axes, and none reads what another writes."""

    effects: tuple[Effect, ...]
    origins: tuple[Origin, ...] = ()

    @cached_property
    def stores(self) -> tuple[Store, ...]:
        return tuple(effect for effect in self.effects if isinstance(effect, Store))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        return tuple(dict.fromkeys(axis for effect in self.effects for axis in effect.axes))

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(walk(root for effect in self.effects for root in roots_of(effect)))

    @cached_property
    def loads(self) -> tuple[Load, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Load))

    @cached_property
    def folds(self) -> tuple[Fold, ...]:
        return tuple(node for node in self.nodes if isinstance(node, Fold))

    @cached_property
    def bases(self) -> tuple[tuple[Buffer, Buffer], ...]:
        return tuple({store.buffer: store.base for store in self.stores if store.base is not None}.items())

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys([*(load.buffer for load in self.loads), *(base for _, base in self.bases)]))

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def indices(self) -> tuple[Index, ...]:
        held = [*(effect.indices for effect in self.effects), *map(indices_of, self.nodes)]
        return tuple(dict.fromkeys(index for indices in held for index in indices))

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        return sizes_in((self.indices, self.reads, self.writes))

    def rebuilt(self, rewriter: Rewriter) -> Nest:
        effects = tuple(dict.fromkeys(effect.rebuilt(rewriter) for effect in self.effects))
        return self if effects == self.effects else Nest(effects, self.origins)


@dataclass(frozen=True)
class View:
    """A real alias of a buffer's storage, for a call or an output. The offset counts from the buffer's own."""

    buffer: Buffer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    offset: Index


@dataclass(frozen=True)
class Opaque:
    """A Python object that the compiler only passes along: an input, a call's result, or one of the constants."""

    name: str


# A Buffer, View, Opaque, nested Program or index; None, a bool, float, complex or str; a torch dtype, device,
# layout or memory format; or a tuple of operands.
Operand: TypeAlias = Any


@dataclass(frozen=True, eq=False)
class Call:
    """A call that the host makes: to an operator by name ("aten.mm.default"), or to an opaque constant.

    `results` mirrors what the callee returns: a Buffer, Size or Opaque, None to ignore it, or a tuple of those. It also
    binds each new size that is a dimension of one of its buffers. Each `(buffer, base)` in `bases` is a buffer that
    starts as a copy of `base`, appears among the arguments, and is mutated by the callee.
    """

    target: str | Opaque
    args: tuple[Operand, ...]
    kwargs: tuple[tuple[str, Operand], ...] = ()
    results: Operand = None
    # "library": by design. "fallback": for want of a lowering. "host": sizes, assertions, seeds, control flow.
    role: Literal["library", "fallback", "host"] = "library"
    origin: Origin = Origin("")
    bases: tuple[tuple[Buffer, Buffer], ...] = ()
    pure: bool = True  # may be dropped if its results are unused
    aliases: bool = False  # may return or keep its arguments' storage, so none of it can be written over

    @cached_property
    def writes(self) -> tuple[Buffer, ...]:
        return (*buffers_in(self.results), *(buffer for buffer, _ in self.bases))

    @cached_property
    def reads(self) -> tuple[Buffer, ...]:
        mutated = dict(self.bases)
        return tuple(dict.fromkeys(mutated.get(b, b) for b in (*buffers_in((self.args, self.kwargs)), *mutated)))

    @cached_property
    def sizes(self) -> tuple[Size, ...]:
        return sizes_in((self.args, self.kwargs, self.results))

    @property
    def origins(self) -> tuple[Origin, ...]:
        return (self.origin,)

    @property
    def callee(self) -> str:
        return self.target if isinstance(self.target, str) else self.origin.op

    @property
    def is_barrier(self) -> bool:
        """Whether no work may move across it. Its effect may be to wait for a stream, or to time what came before."""
        return not self.pure and self.role != "host"


Statement: TypeAlias = Nest | Call


@dataclass(frozen=True, eq=False)
class Program:
    """A function. A nested one (the body of a `cond` or a loop) sees its parent's sizes, but not its buffers."""

    inputs: tuple[Operand, ...]  # each a Buffer, an index or an Opaque; sizes are bound from these
    body: tuple[Statement, ...]
    outputs: tuple[Operand, ...]
    # Always there for inputs, constants, outputs and whatever a call or a view touches. Others default to row-major.
    strides: Mapping[Buffer, tuple[Index, ...]] = field(default_factory=dict)
    updates: Mapping[Buffer, Buffer] = field(default_factory=dict)  # an input, and what it must hold on return
    constants: Mapping[Buffer | Opaque, Any] = field(default_factory=dict)
    homes: Mapping[Buffer, Buffer] = field(default_factory=dict)  # a buffer, and the dead one whose storage it takes
    donated: frozenset[Buffer] = frozenset()  # inputs whose storage the caller has no further use for
    target: Any = None  # the `schedule.Target` that it is planned for; no part of its meaning or text

    def strides_of(self, buffer: Buffer) -> tuple[Index, ...]:
        return self.strides[buffer] if buffer in self.strides else dense_strides(buffer.shape)

    @property
    def nests(self) -> list[Nest]:
        return [statement for statement in self.body if isinstance(statement, Nest)]

    @cached_property
    def kept(self) -> frozenset[Buffer]:
        """The buffers that are needed after the last statement."""
        return frozenset((*buffers_in(self.outputs), *self.updates.values()))

    @cached_property
    def storages(self) -> Mapping[Buffer, Buffer]:
        """For each buffer that has a home, the first buffer to use that storage."""
        first: dict[Buffer, Buffer] = {}
        for buffer in (b for statement in self.body for b in statement.writes if b in self.homes):
            first[buffer] = first.get(self.homes[buffer], self.homes[buffer])
        return first

    def storage_of(self, buffer: Buffer) -> Buffer:
        return self.storages.get(buffer, buffer)

    def with_body(self, body: list[Statement]) -> Program:
        return replace(self, body=tuple(body))


def operands_in(operand: Operand) -> Iterator[Operand]:
    """The members of nested tuples."""
    if isinstance(operand, tuple):
        for member in operand:
            yield from operands_in(member)
    else:
        yield operand


def buffers_in(operand: Operand) -> list[Buffer]:
    found = (member.buffer if isinstance(member, View) else member for member in operands_in(operand))
    return [member for member in found if isinstance(member, Buffer)]


def statements(program: Program) -> Iterator[Statement]:
    """Those of nested programs too."""
    for statement in program.body:
        yield statement
        if isinstance(statement, Call):
            for operand in operands_in((statement.args, statement.kwargs)):
                if isinstance(operand, Program):
                    yield from statements(operand)


def calls_in(program: Program) -> list[Call]:
    """Those of nested programs too."""
    return [statement for statement in statements(program) if isinstance(statement, Call)]


def constants_in(program: Program) -> list[tuple[Buffer | Opaque, Any]]:
    """Each with its value. Those of nested programs come last."""
    operands = operands_in(tuple((call.args, call.kwargs) for call in calls_in(program)))
    return [item for each in (program, *operands) if isinstance(each, Program) for item in each.constants.items()]


def pinned(program: Program) -> set[Buffer]:
    """The buffers whose strides are seen from outside: inputs, constants, outputs, and those of calls."""
    calls = [(call.args, call.kwargs, call.results) for call in program.body if isinstance(call, Call)]
    return set(buffers_in((program.inputs, tuple(program.constants), program.outputs, *calls)))


def sizes_in(operand: Operand) -> tuple[Size, ...]:
    found: list[Size] = []
    for member in operands_in(operand):
        match member:
            case Buffer(_, _, shape):
                found += sizes_in(shape)
            case View(buffer, shape, strides, offset):
                found += sizes_in((buffer, shape, strides, offset))
            case Program(inputs, body, outputs):
                found += sizes_in((inputs, outputs, *(statement.sizes for statement in body)))
            case sympy.Expr():
                found += (atom for atom in leaves_of(member) if isinstance(atom, Size))
    return tuple(dict.fromkeys(found))


def count_checks(program: Program) -> int:
    return sum(isinstance(effect, Check) for s in statements(program) if isinstance(s, Nest) for effect in s.effects)
