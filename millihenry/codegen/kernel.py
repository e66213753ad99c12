"""The kernel IR: what one Triton program does, as statements over blocks. `triton.py` spells it.

A block knows the axis that each of its dimensions runs along. Python's operators build expressions, except `==`, which
compares them, so that equal expressions can share a variable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, TypeAlias

import torch

from millihenry.ir.index.atoms import Axis
from millihenry.ir.ops import COMPARISONS
from millihenry.ir.values import Const


@dataclass(frozen=True)
class Side:
    """One dimension of a block. Its size is 1 where the block does not vary along the axis."""

    axis: Axis = field(compare=False)
    size: int


Shape: TypeAlias = tuple[Side, ...]  # empty for a scalar


def _operator(name: str, swap: bool = False) -> Callable[[Expr, Expr | int], Expr]:
    return lambda a, b: op(name, *((b, a) if swap else (a, b)))


class Expr:
    dtype: torch.dtype  # of what it points to, for a pointer
    shape: Shape

    __add__, __sub__, __rsub__, __mul__ = _operator("add"), _operator("sub"), _operator("sub", True), _operator("mul")
    __floordiv__, __mod__, __rshift__ = _operator("truncdiv"), _operator("fmod"), _operator("shift_right")
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __and__, __or__ = _operator("bit_and"), _operator("bit_or")

    def __invert__(self) -> Expr:
        return op("bit_not", self)

    def to(self, dtype: torch.dtype) -> Expr:
        return Op("cast", (self,), dtype, self.shape)


@dataclass(frozen=True)
class Var(Expr):
    name: str
    dtype: torch.dtype = field(compare=False)
    shape: Shape = field(default=(), compare=False)


@dataclass(frozen=True)
class Literal(Expr):
    """A bare number, which takes the dtype of the operand beside it."""

    text: str
    dtype: torch.dtype = field(default=torch.int32, compare=False)
    shape = ()


@dataclass(frozen=True)
class Full(Expr):
    value: Const
    dtype: torch.dtype
    shape: Shape


@dataclass(frozen=True)
class Arange(Expr):
    """The positions along one dimension of its shape."""

    position: int
    shape: Shape
    dtype = torch.int32


@dataclass(frozen=True)
class Op(Expr):
    """A scalar operation of `ir.ops`, on operands that broadcast, or one of `triton.py`'s own, such as "reshape"."""

    name: str
    operands: tuple[Expr, ...]
    dtype: torch.dtype
    shape: Shape


@dataclass(frozen=True)
class Load(Expr):
    pointers: Expr
    mask: Expr | None = None
    other: Expr | None = None
    policy: str | None = None  # "evict_first", "evict_last" or "volatile"

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.pointers.dtype, shape=merged((self.pointers, self.mask)))


@dataclass(frozen=True)
class Atomic(Expr):
    """Gives the old value. `combine` is a store's, or "exchange"."""

    combine: str
    buffer: Var
    pointers: Expr
    value: Expr
    mask: Expr | None

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.pointers.dtype, shape=self.pointers.shape)


@dataclass(frozen=True)
class Reduce(Expr):
    """Of a tuple along one dimension, or along all. Only a single block can have a combiner that is a name."""

    combiner: Function | str
    operands: tuple[Expr, ...]
    position: int | None = None
    keeps_rank: bool = False

    def __post_init__(self) -> None:
        sides = enumerate(self.operands[0].shape if self.position is not None else ())
        shape = (
            Side(s.axis, 1) if n == self.position else s for n, s in sides if self.keeps_rank or n != self.position
        )
        vars(self).update(dtype=self.operands[0].dtype, shape=tuple(shape))


@dataclass(frozen=True)
class Scan(Expr):
    combiner: Function
    operands: tuple[Expr, ...]
    position: int
    reverse: bool

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.operands[0].dtype, shape=self.operands[0].shape)


@dataclass(frozen=True)
class Dot(Expr):
    """`total` plus a matrix product."""

    left: Expr
    right: Expr
    total: Expr
    is_tf32: bool

    def __post_init__(self) -> None:
        vars(self).update(dtype=self.total.dtype, shape=self.total.shape)


@dataclass(frozen=True)
class TileLoad(Expr):
    """Through a tensor descriptor, which gives zeros beyond its ends."""

    descriptor: Var
    starts: tuple[Expr, ...]
    dtype: torch.dtype
    shape: Shape


@dataclass(frozen=True)
class TileStore:
    descriptor: Var
    starts: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True)
class Assign:
    """All at once. A single reduction or scan gives each of the targets a value."""

    targets: tuple[Var, ...]
    values: tuple[Expr, ...]


@dataclass(frozen=True)
class Store:
    pointers: Expr
    value: Expr
    mask: Expr | None = None
    policy: str | None = None


@dataclass(frozen=True)
class Assert:
    condition: Expr
    message: str


@dataclass(frozen=True)
class Barrier:
    """Every thread's loads so far are done before any thread goes on."""


@dataclass(frozen=True)
class Call:
    function: Function
    arguments: tuple[Expr, ...]


@dataclass(frozen=True)
class For:
    counter: Var
    start: Expr
    stop: Expr
    step: Expr
    stages: int | None  # how many iterations have their loads in flight; None leaves it to Triton
    body: Body
    flatten: bool = False  # one pipeline runs through the loop inside it, from one iteration of this to the next


@dataclass(frozen=True)
class While:
    condition: Expr
    body: Body


@dataclass(frozen=True)
class If:
    condition: Expr  # a scalar
    body: Body
    otherwise: Body = ()


Statement: TypeAlias = Assign | Store | TileStore | Atomic | Assert | Barrier | Call | For | While | If
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True)
class Function:
    name: str
    parameters: tuple[Var, ...]
    body: Body
    results: tuple[Expr, ...] = ()


PROGRAM_ID, PROGRAMS = (Op(name, (), torch.int32, ()) for name in ("program_id", "num_programs"))


def literal(x: Expr | int) -> Expr:
    return x if isinstance(x, Expr) else Literal(str(x))


def merged(blocks: Iterable[Expr | None]) -> Shape:
    """The shape that they broadcast to. Each is a scalar, or has the same axes as the others."""
    shapes = {block.shape: None for block in blocks if block is not None and block.shape}
    return tuple(max(sides, key=lambda side: side.size) for sides in zip(*shapes, strict=True))


def op(name: str, *arguments: Expr | int) -> Expr:
    operands = tuple(map(literal, arguments))
    typed = next((x for x in operands[name == "where" :] if not isinstance(x, Literal)), operands[-1])
    return Op(name, operands, torch.bool if name in COMPARISONS else typed.dtype, merged(operands))


def broadcast(block: Expr, shape: Shape) -> Expr:
    return block if block.shape == shape else Op("broadcast", (block,), block.dtype, shape)


def reshape(block: Expr, shape: Shape) -> Expr:
    return block if block.shape == shape else Op("reshape", (block,), block.dtype, shape)


def aligned(block: Expr, shape: Shape) -> Expr:
    """With the dimensions of `shape`, in which the axes that it varies along may have other places."""
    own, wanted = ([side for side in sides if side.size > 1] for sides in (block.shape, shape))
    if [side.axis for side in own] != [side.axis for side in wanted]:
        order = ([side.axis for side in own].index(side.axis) for side in wanted)
        block = Op("permute", (reshape(block, tuple(own)), *map(literal, order)), block.dtype, tuple(wanted))
    if not block.shape or not shape:
        return Reduce("maximum", (block,)) if block.shape else block
    if block.shape == shape:
        return Op("same", (block,), block.dtype, shape)
    if len(wanted) == 1 < len(shape):
        # Triton would spread a reshaped vector's layout to the blocks that it meets, and give each thread all of them.
        return Op("expand", (reshape(block, tuple(wanted)),), block.dtype, shape)
    return reshape(block, shape)


def walk(part: Any) -> Iterator[Any]:
    """Every statement, expression and function in it, each before its own parts."""
    pending = [part]
    while pending:
        if isinstance(part := pending.pop(), tuple):
            pending += reversed(part)
        elif (names := _fields(part.__class__)) is not None:
            yield part
            pending += [getattr(part, name) for name in reversed(names)]


@functools.cache
def _fields(kind: type) -> list[str] | None:
    return [each.name for each in fields(kind)] if is_dataclass(kind) and not issubclass(kind, Side | Const) else None


def to_text(function: Function) -> str:
    """For reading, with the dtype and the axes of each variable. Nothing parses it."""
    functions = dict.fromkeys(each for each in walk(function) if isinstance(each, Function))
    return "\n\n".join("\n".join(_lines(each)) for each in functions) + "\n"


def _lines(part: Any) -> list[str]:
    if isinstance(part, Assign):
        targets = (f"{x.name}: {_text(x.dtype)}[{_text(x.shape)}]" for x in part.targets)
        return [f"{', '.join(targets)} = {_text(part.values)}"]
    bodies = {name: getattr(part, name) for name in ("body", "otherwise") if getattr(part, name, None)}
    lines = [_described(part, but=bodies) + ":" * bool(bodies)]
    for name, body in bodies.items():
        lines += ["else:"] * (name == "otherwise") + [f"    {line}" for each in body for line in _lines(each)]
    return lines


def _described(part: Any, but: Iterable[str] = ()) -> str:
    given = {each.name: getattr(part, each.name) for each in fields(part) if each.name not in (*but, "dtype", "shape")}
    shown = (f"{name}={_text(x)}" for name, x in given.items() if x is not None and x is not False and x != ())
    return f"{type(part).__name__.lower()}({', '.join(shown)})"


def _text(part: Any) -> str:
    match part:
        case Var(name) | Function(name) | Literal(name) | Const(name):
            return name
        case Op(name, operands):
            return f"{name}({_text(operands)})"
        case Side(axis, size):
            return f"{axis.name}:{size}"
        case tuple():
            return ", ".join(map(_text, part))
    return _described(part) if is_dataclass(part) else str(part).removeprefix("torch.")
