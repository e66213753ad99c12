"""Values: an interned DAG of scalar expressions, each rounded to its own dtype.

Build values with the functions here, which type them and apply exact identities. Reductions and scans
bind an axis, which takes substitution: `ir.folds` builds those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import sympy
import torch
from sympy.logic import boolalg

from millihenry.ir.index.arithmetic import NEVER, Guard, guard, normal, prod
from millihenry.ir.index.atoms import Axis, Index, Indirect, axes_of, indirects_of
from millihenry.ir.index.ranges import within
from millihenry.ir.interning import Interning, memoised
from millihenry.ir.ops import FLOAT8S, HALVES, OPS, kind

Number = bool | int | float
Comparison = sympy.Rel | boolalg.BooleanFunction | boolalg.BooleanAtom
T = TypeVar("T")


class IRError(ValueError):
    """A program that is ill-formed."""


@dataclass(eq=False)
class Buffer(metaclass=Interning):
    """A tensor that is written once and indexed by dimension. Its strides are the program's business.

    `place` is "" for the program's device, "python" for a number that the host holds, or the name of
    another device. A kernel takes a 0-d buffer from another place by value.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[Index, ...]
    place: str

    @property
    def numel(self) -> Index:
        return prod(self.shape)


class Node(metaclass=Interning):
    key: int
    axes: frozenset[Axis]  # the free ones
    inputs: tuple[Node, ...]  # its operands, and the sources of the indirect symbols in its indices
    height: int  # how deeply reductions and scans nest in it

    def _link(self, operands: Sequence[Node] = (), indices: Sequence[Index] = ()) -> None:
        self.inputs = tuple(dict.fromkeys((*operands, *sources_of(indices))))
        self.axes = axes_of(*indices).union(*(operand.axes for operand in operands))
        self.height = max((node.height for node in self.inputs), default=0)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key % 16**6:06x}>"


class Wrapper:
    """Stands for a value or an index in a user's code, and has operators of its own."""

    inner: Any


def _operator(op: str, swap: bool = False) -> Callable[[Value, Value | Number], Value]:
    return lambda a, b: NotImplemented if isinstance(b, Wrapper) else apply(op, *((b, a) if swap else (a, b)))


class Value(Node):
    """A scalar. Python's operators build values, except `==`, which compares them: use `apply("eq", a, b)`."""

    dtype: torch.dtype

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", swap=True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __and__, __or__, __xor__ = _operator("bit_and"), _operator("bit_or"), _operator("bit_xor")
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __abs__(self) -> Value:
        return apply("abs", self)

    def __invert__(self) -> Value:
        return apply("bit_not", self)

    def __bool__(self) -> bool:
        raise TypeError("an IR value has no truth value: use where(), or compare with `is None`")


@dataclass(eq=False, repr=False)
class Const(Value):
    text: str  # interned by its spelling, since NaN != NaN and -0.0 == 0.0
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._link()
        number = float if self.dtype.is_floating_point else int
        self.value: Any = self.text == "True" if self.dtype == torch.bool else number(self.text)


@dataclass(eq=False, repr=False)
class IndexValue(Value):
    index: Index

    def __post_init__(self) -> None:
        self._link((), [self.index])
        self.dtype = torch.int64


@dataclass(eq=False, repr=False)
class Predicate(Value):
    guard: Guard

    def __post_init__(self) -> None:
        self._link((), self.guard)
        self.dtype = torch.bool


@dataclass(eq=False, repr=False)
class Load(Value):
    """An element of a buffer; zero where the guard fails. Wherever the guard holds, the index is in range."""

    buffer: Buffer
    index: tuple[Index, ...]
    guard: Guard

    def __post_init__(self) -> None:
        self._link((), self.index + self.guard)
        self.dtype = self.buffer.dtype


@dataclass(eq=False, repr=False)
class Apply(Value):
    op: str  # a key of `OPS`, or "where", "cast" or "bitcast"
    operands: tuple[Value, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._link(self.operands)


@dataclass(eq=False, repr=False)
class Param(Value):
    """An argument of a combine function over k-tuples: slots below k are the earlier tuple, the rest the later."""

    slot: int
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self._link()


@dataclass(eq=False, repr=False)
class Combiner(metaclass=Interning):
    """An associative function of two tuples. A reduction's is also commutative, and has an identity."""

    key: int = field(init=False)
    results: tuple[Value, ...]  # of parameters and constants alone
    identity: tuple[Const, ...] | None


@dataclass(eq=False, repr=False)
class Ordered(Combiner):
    """A reduction by it takes its terms in a fixed order, so every schedule gives the same bits.

    "pairwise" combines neighbours, then neighbouring pairs, and so on. "mma" and "fma" add products from first to last
    into one total: an instruction's worth at a time on tensor cores, or one at a time. No order depends on the extent.
    """

    order: str


@dataclass(eq=False, repr=False)
class Fold(Node):
    """A tuple combined along a bound axis: all of it (a reduction), or up to and including `at` (a scan).

    A reverse scan starts from the last element, and passes what it has gathered as the earlier tuple.
    """

    combine: Combiner
    axis: Axis
    operands: tuple[Value, ...]
    at: Index | None
    reverse: bool

    def __post_init__(self) -> None:
        self._link(self.operands, [self.axis])
        self.axes -= {self.axis}
        self.height += 1
        if self.at is not None:
            self.axes |= axes_of(self.at)
            self.inputs = tuple(dict.fromkeys((*self.inputs, *sources_of([self.at]))))

    @property
    def order(self) -> str | None:
        return self.combine.order if isinstance(self.combine, Ordered) else None

    @property
    def op(self) -> str | None:
        """The one scalar operation that it combines by, such as "add", if it has only one; or "sort"."""
        if isinstance(self, Sort):
            return "sort"
        match self.combine.results:
            case (Apply(op, (Param(0), Param(1))),):
                return op
        return None


class Sort(Fold):
    """The tuple of integers that is at position `at` once they are all in order. `combine` gives the lesser of two.

    Like a scan it is read at a position, but that may range over fewer values than its axis does.
    """

    at: Index


@dataclass(eq=False, repr=False)
class Projection(Value):
    """One member of a fold's tuple."""

    fold: Fold
    slot: int

    def __post_init__(self) -> None:
        self._link([self.fold])
        self.dtype = self.fold.operands[self.slot].dtype


def sources_of(indices: Iterable[Index]) -> list[Value]:
    return [symbol.source for symbol in indirects_of(*indices)]


def indices_of(node: Node) -> tuple[Index, ...]:
    """The indices that a node itself holds."""
    match node:
        case IndexValue(index):
            return (index,)
        case Predicate(conditions):
            return conditions
        case Load(_, index, conditions):
            return index + conditions
        case Fold(_, axis, _, at):
            return (axis,) if at is None else (axis, at)
    return ()


def walk(
    roots: Iterable[Node], skip: Callable[[Node], bool] = lambda node: False, into_folds: bool = True
) -> Iterator[Node]:
    """Each node once, after its inputs. A node that `skip` accepts when it is reached is left out with its inputs."""
    return postorder(roots, skip, lambda node: node.inputs if into_folds or not isinstance(node, Fold) else ())


def postorder(roots: Iterable[T], skip: Callable[[T], bool], parts: Callable[[T], Iterable[T]]) -> Iterator[T]:
    seen: set[T] = set()
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen and not skip(node):
                seen.add(node)
                stack.append((node, iter(parts(node))))
                break
        else:
            done = stack.pop()[0]
            if done is not None:
                yield done


def const(value: Number, dtype: torch.dtype) -> Const:
    """The number, converted as a C cast would: integers wrap, and floats round to nearest."""
    return _const(value, repr(value), dtype)


@memoised
def _const(value: Number, spelling: str, dtype: torch.dtype) -> Const:
    if dtype == torch.bool:
        value = bool(value)
    elif dtype.is_floating_point:
        value = torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).item()
    else:
        info = torch.iinfo(dtype)
        value = (int(value) - info.min) % 2**info.bits + info.min if math.isfinite(value) else info.min
    return Const(repr(value), dtype)


def index_value(index: Index) -> Value:
    index = normal(index)
    return const(index, torch.int64) if type(index) is int else IndexValue(index)


def holds(conditions: Guard) -> Value:
    conditions = guard(*conditions)
    return const(not conditions, torch.bool) if conditions in ((), NEVER) else Predicate(conditions)


def decided(comparison: Any) -> Value:
    """The value of what sympy makes of `<`, `&`, `|` and `~` on indices, which a user's pass may write."""
    if isinstance(comparison, sympy.Rel):
        return holds((normal(comparison.gts - comparison.lts) - int(comparison.rel_op in ("<", ">")),))
    if not comparison.args:
        return const(bool(comparison), torch.bool)
    first, *others = map(decided, comparison.args)
    op = f"bit_{type(comparison).__name__.lower()}"
    return functools.reduce(functools.partial(apply, op), others, first) if others else apply(op, first)


def indirect(source: Value, below: Index, wrap: Index = 0) -> Index:
    """An integer value as an index in `range(below)`. Pair it with a `Check`, unless it cannot be out of range."""
    if kind(source.dtype) != "i":
        raise IRError(f"an index must be an integer, not {source.dtype}")
    below = normal(below)
    return 0 if below in (0, 1) else Indirect(source, below, normal(wrap))


def load(buffer: Buffer, index: Sequence[Index], conditions: Guard = ()) -> Value:
    if len(index) != len(buffer.shape):
        raise IRError(f"{buffer.name} has {len(buffer.shape)} dimensions, not {len(index)}")
    at = tuple(0 if size == 1 else normal(i) for i, size in zip(index, buffer.shape, strict=True))
    conditions = guard(*conditions)
    if conditions == NEVER or 0 in buffer.shape:
        return const(0, buffer.dtype)
    return Load(buffer, at, conditions)


def needed(conditions: Guard, buffer: Buffer, index: Sequence[Index]) -> Guard:
    """The part of a guard that a load under it should keep, given that its result is ignored where the guard fails."""
    used = axes_of(*index)
    saving = tuple(condition for condition in conditions if axes_of(condition) <= used and used)
    return saving if saving == conditions or all(map(within, index, buffer.shape)) else conditions


def _holds_all_of(wide: torch.dtype, narrow: torch.dtype) -> bool:
    if narrow == torch.bool:
        return True
    return kind(wide) == kind(narrow) and wide.itemsize > narrow.itemsize


def cast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype == dtype:
        return value
    if isinstance(value, Const):
        return const(value.value, dtype)
    if value.dtype in FLOAT8S or dtype in FLOAT8S:
        raise IRError(f"cannot cast {value.dtype} to {dtype}: work on the bits, with bitcast")
    if isinstance(value, Apply) and value.op == "cast" and _holds_all_of(value.dtype, value.operands[0].dtype):
        return cast(value.operands[0], dtype)
    if torch.float32 not in (value.dtype, dtype) and (value.dtype in HALVES or dtype in HALVES):
        value = Apply("cast", (value,), torch.float32)  # as eager does
    return Apply("cast", (value,), dtype)


def bitcast(value: Value, dtype: torch.dtype) -> Value:
    if value.dtype.itemsize != dtype.itemsize or torch.bool in (value.dtype, dtype):
        raise IRError(f"cannot read the bits of {value.dtype} as {dtype}")
    if isinstance(value, Apply) and value.op == "bitcast":
        return bitcast(value.operands[0], dtype)
    return value if value.dtype == dtype else Apply("bitcast", (value,), dtype)


def _alike(op: str, operands: Sequence[Value | Number]) -> tuple[Value, ...]:
    """Python numbers and indices take the dtype of the values beside them."""
    operands = [decided(x) if isinstance(x, Comparison) else x for x in operands]
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Value)}
    if len(dtypes) != 1:
        raise IRError(f"{op} takes operands of one dtype, not {sorted(map(str, dtypes))}")
    (dtype,) = dtypes
    return tuple(
        x if isinstance(x, Value) else cast(index_value(x), dtype) if isinstance(x, sympy.Expr) else const(x, dtype)
        for x in operands
    )


def where(condition: Value, then: Value | Number, otherwise: Value | Number) -> Value:
    a, b = _alike("where", (then, otherwise))
    if condition.dtype != torch.bool:
        raise IRError(f"where takes a bool condition, not {condition.dtype}")
    if isinstance(condition, Const) or a is b:
        return b if condition is const(False, torch.bool) else a
    if isinstance(a, Apply) and a.op == "where" and a.operands[0] is condition:
        return where(condition, a.operands[1], b)
    return Apply("where", (condition, a, b), a.dtype)


@memoised
def neutral(op: str, dtype: torch.dtype) -> Const | None:
    """The right operand that leaves every left operand as it is."""
    table: dict[str, Number]
    if dtype.is_floating_point:
        table = {"add": -0.0, "sub": 0, "mul": 1, "div": 1, "fast_div": 1, "maximum": -math.inf, "minimum": math.inf}
    else:
        table = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1, "truncdiv": 1, "bit_and": -1, "bit_or": 0, "bit_xor": 0}
        if dtype != torch.bool:
            table |= {"maximum": torch.iinfo(dtype).min, "minimum": torch.iinfo(dtype).max}
    return const(table[op], dtype) if op in table else None


COMMUTATIVE = ("add", "mul", "maximum", "minimum", "bit_and", "bit_or", "bit_xor")


def apply(op: str, *arguments: Value | Number) -> Value:
    """A scalar operation of `ir.ops`. On half-precision operands it computes in float32 and rounds once."""
    if op not in OPS:
        raise IRError(f"unknown operation {op!r}: it must be one of {', '.join(OPS)}")
    if len(arguments) != OPS[op].arity:
        raise IRError(f"{op} takes {OPS[op].arity} operands")
    operands, rule = _alike(op, arguments), OPS[op]
    dtype = operands[0].dtype
    if kind(dtype) not in rule.kinds or dtype in FLOAT8S or (op in ("tf32", "e4m3") and dtype != torch.float32):
        raise IRError(f"{op} does not take {dtype}")
    if dtype in HALVES:
        return cast(apply(op, *(cast(operand, torch.float32) for operand in operands)), rule.result or dtype)
    constants = [operand for operand in operands if isinstance(operand, Const)]
    if len(constants) == len(operands):
        numbers = (torch.tensor(operand.value, dtype=dtype, device="cpu") for operand in constants)
        return const(rule.meaning(*numbers).item(), rule.result or dtype)
    if constants and len(operands) == 2:
        if op in COMMUTATIVE and isinstance(operands[0], Const):
            operands = operands[::-1]
        if operands[1] is neutral(op, dtype):
            return operands[0]
    return Apply(op, operands, rule.result or dtype)


def reapply(node: Apply, operands: Sequence[Value]) -> Value:
    """The same operation on other operands."""
    if node.op == "where":
        return where(*operands)
    if node.op in ("cast", "bitcast"):
        return (cast if node.op == "cast" else bitcast)(operands[0], node.dtype)
    return apply(node.op, *operands)
