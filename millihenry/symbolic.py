"""Indices, values and tensors as a user's lowering sees them.

Inside the compiler, `==` compares two expressions as structures, so `at[0] == at[1]` would be a plain False. These
wrappers make every comparison a value, and refuse whatever would have Python decide it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import sympy
import torch

from millihenry.compiler.frontend.lower import tensor
from millihenry.ir import folds, values
from millihenry.ir.index import arithmetic, atoms
from millihenry.ir.interning import Interning
from millihenry.ir.ops import kind
from millihenry.ir.rewrite import substitute
from millihenry.ir.values import Const, IRError, Value, Wrapper

_NUMBERS = itertools.count()  # keep every axis apart from every other, whatever it is called
_COMPARISONS: dict[str, Callable[[Any], arithmetic.Guard]] = {  # of the left side less the right
    "eq": lambda gap: (gap, -gap),
    "ge": lambda gap: (gap,),
    "gt": lambda gap: (gap - 1,),
    "le": lambda gap: (-gap,),
    "lt": lambda gap: (-gap - 1,),
}


class SizeBranchError(TypeError):
    """Python was asked to branch on a dynamic size."""


def _method(op: str, swap: bool = False) -> Any:
    return lambda a, b: _combine(op, b, a) if swap else _combine(op, a, b)


class _Operators(Wrapper):
    __add__, __radd__ = _method("add"), _method("add", swap=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", swap=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", swap=True)
    __truediv__, __rtruediv__ = _method("div"), _method("div", swap=True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", swap=True)
    __mod__, __rmod__ = _method("mod"), _method("mod", swap=True)
    __pow__, __rpow__ = _method("pow"), _method("pow", swap=True)
    __and__ = __rand__ = _method("bit_and")
    __or__ = __ror__ = _method("bit_or")
    __xor__ = __rxor__ = _method("bit_xor")
    __lt__, __le__, __gt__, __ge__ = map(_method, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _method("eq"), _method("ne")

    def __hash__(self) -> NoReturn:
        raise TypeError("an index or a value is known only when the kernel runs, so no set or dict can look it up")

    def __index__(self) -> NoReturn:
        raise TypeError(f"{self} is known only when the kernel runs, so it is no Python number: loop over an Axis")


class _NotInterned(Interning):
    __call__ = type.__call__


class Scalar(_Operators, Value, metaclass=_NotInterned):
    """A value."""

    def __init__(self, inner: Value) -> None:
        self.inner, self.dtype = inner, inner.dtype

    def __repr__(self) -> str:
        return f"a value of {self.dtype}"

    def __neg__(self) -> Value:
        return Scalar(-self.inner)

    def __abs__(self) -> Value:
        return Scalar(abs(self.inner))

    def __invert__(self) -> Value:
        return Scalar(~self.inner)

    def __bool__(self) -> bool:
        if isinstance(self.inner, Const):
            return bool(self.inner.value)
        varies = self.inner.axes or any(isinstance(node, values.Load) for node in values.walk([self.inner]))
        raise (TypeError if varies else SizeBranchError)(
            "this condition is known only when the kernel runs, so Python's if, and, or, not, in, min and max cannot "
            "decide it: choose with where(condition, a, b), and combine conditions with &, | and ~"
        )


class Index(_Operators):
    """A position, or a dynamic size. A static size is a Python int."""

    def __init__(self, inner: atoms.Index) -> None:
        self.inner = inner

    def __repr__(self) -> str:
        return f"the index {self.inner}"

    def __neg__(self) -> Index:
        return Index(-self.inner)

    def __abs__(self) -> Index:
        return Index(arithmetic.maximum(self.inner, -self.inner))

    def __bool__(self) -> bool:
        return bool(self != 0)


class Axis(Index):
    """A loop variable in `range(extent)`, for `reduce_by`. Its name is only for messages."""

    def __init__(self, name: str, extent: Any) -> None:
        self.name, self.extent, length = name, extent, _index(extent)
        self.reductions: set[Value] = set()
        super().__init__(atoms.Axis(f"{name}#{next(_NUMBERS)}", max(length, 0) if type(length) is int else length))


class Tensor:
    """`element` maps a tuple of indices to the value there."""

    def __init__(self, shape: Sequence[Any], dtype: torch.dtype, element: Callable[[tuple[Any, ...]], Any]) -> None:
        self.shape, self.dtype, self.element, self.ndim = tuple(shape), dtype, element, len(shape)
        self.inner = tensor.Tensor(tuple(map(_index, shape)), dtype, self._evaluate)

    def _evaluate(self, at: tensor.At) -> Value:
        """On axes of its own, which no reduction in `element` can capture."""
        own = [i if type(i) is int else Axis("at", size) for i, size in zip(at, self.shape, strict=True)]
        found = unwrap(self.element(tuple(own)))
        value = found if isinstance(found, Value) else unwrap(cast(found, self.dtype))
        return substitute(value, {axis.inner: i for axis, i in zip(own, at, strict=True) if isinstance(axis, Axis)})

    def __getitem__(self, at: Any) -> Value:
        """Zero outside the tensor: `where` computes both of its sides, so a read beside an edge must be safe."""
        at = at if isinstance(at, Sequence) else [at]
        given = list(map(_index, at))
        if len(given) != self.ndim:
            raise IndexError(f"a tensor of {self.ndim} dimensions takes as many indices, not {len(given)}")
        inside: arithmetic.Guard = ()
        for dim, size in enumerate(self.inner.shape):
            if isinstance(written := at[dim], int):
                if type(size) is int and size and not -size <= written < size:
                    raise IndexError(f"index {written} is out of bounds for dimension {dim} with size {size}")
                given[dim] += size * (written < 0)
            inside = arithmetic.guard(*inside, *arithmetic.between(0, given[dim], size))
        if not inside:
            return Scalar(self.inner[tuple(map(arithmetic.normal, given))])
        return Scalar(values.where(values.holds(inside), self.inner.guarded(given, inside), 0))

    def __iter__(self) -> NoReturn:
        raise TypeError("a lowering reads a tensor an element at a time, as x[at]")

    def __eq__(self, other: object) -> bool:
        return self is other if other is None or isinstance(other, Tensor) else self.__iter__()

    __hash__ = object.__hash__


def wrap(x: Any) -> Any:
    """An argument of a lowering, or the description of its result."""
    if isinstance(x, tensor.Tensor):
        wrapped = Tensor(wrap(x.shape), x.dtype, lambda at: wrapped[at])
        wrapped.inner = x
        return wrapped
    if isinstance(x, tensor.Meta):
        return tensor.Meta(wrap(x.shape), x.dtype, wrap(x.strides), x.place)
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(wrap, x))
    return Index(x) if isinstance(x, sympy.Expr) else x


def unwrap(x: Any) -> Any:
    return x.inner if isinstance(x, Wrapper) else x


def finish(result: Any) -> Any:
    """What a lowering returned, in the compiler's terms. None of the user's code runs after this."""
    if isinstance(result, list | tuple):
        return tuple(map(finish, result))
    if not isinstance(result, Tensor):
        return unwrap(result)
    if result.inner.buffer is not None:
        return result.inner
    x, axes = result.inner.evaluated(), arithmetic.loops(result.inner.shape)
    if loose := sorted(axis.name.rpartition("#")[0] for axis in x[axes].axes - {*axes}):
        raise IRError(f"the axis {loose[0]!r} is used outside a reduction over it: pass that very Axis to reduce_by")
    return x


def _index(x: Any) -> atoms.Index:
    if isinstance(x, Value | float):
        raise TypeError(f"an index or a size is made of indices, sizes and integers, and cannot be {x!r}")
    return arithmetic.normal(operator.index(x) if not isinstance(x, Index | sympy.Expr) else unwrap(x))


def _like(result: Any, *operands: Any) -> Any:
    """A pass works on the compiler's own values, and gets them back."""
    if any(isinstance(x, Wrapper) for x in operands):
        return Scalar(result) if isinstance(result, Value) else Index(result)
    return result


def _combine(op: str, a: Any, b: Any) -> Any:
    if not all(isinstance(x, Wrapper | Value | int | float | sympy.Expr) for x in (a, b)):
        return NotImplemented
    if all(isinstance(x, Index | int | sympy.Expr) for x in (a, b)):
        left, right = _index(a), _index(b)
        if op in ("add", "sub", "mul") or (op == "pow" and type(right) is int and right >= 0):
            return Index(arithmetic.normal(getattr(operator, op)(left, right)))
        if op in ("floordiv", "mod"):
            return floordiv(a, b) if op == "floordiv" else mod(a, b)
        if op == "ne":
            return ~(a == b)
        if op in _COMPARISONS:
            return Scalar(values.holds(_COMPARISONS[op](left - right)))
    return apply(op, a, b)


def _operands(op: str, given: Sequence[Any]) -> list[Any]:
    """Numbers and indices take the dtype of the value beside them. Indices alone are int64."""
    dtype = next((x.dtype for x in given if isinstance(x, Value)), None)
    if dtype is None and any(isinstance(x, Index) for x in given):
        if op in ("div", "pow") or any(isinstance(x, float) for x in given):
            raise TypeError(f"{op} of an index or a dynamic size needs a dtype: use cast(index, torch.float32)")
        dtype = torch.int64
    for x in given:
        if isinstance(x, float) and dtype is not None and kind(dtype) != "f" and not x.is_integer():
            raise TypeError(f"{x} is beside a value of {dtype}, which cannot hold it: cast the value first")
    return [unwrap(cast(x, dtype) if isinstance(x, Index) and dtype else x) for x in given]


def apply(op: str, *operands: Any) -> Value:
    """A scalar operation."""
    return _like(values.apply(op, *_operands(op, operands)), *operands)


def where(condition: Any, then: Any, otherwise: Any) -> Value:
    if not isinstance(condition, Value | bool):
        raise TypeError(f"where takes a comparison or another bool value as its condition, not {condition!r}")
    test = const(condition, torch.bool) if isinstance(condition, bool) else unwrap(condition)
    return _like(values.where(test, *_operands("where", (then, otherwise))), condition, then, otherwise)


def cast(value: Any, dtype: torch.dtype) -> Value:
    """Of a value, an index or a number."""
    if not isinstance(value, Wrapper | Value | int | float | sympy.Expr):
        raise TypeError(f"a value, an index or a number was expected, not {value!r:.80}")
    return _like(tensor.scalar(unwrap(value), dtype), value)


def const(value: Any, dtype: torch.dtype) -> Value:
    return cast(value, dtype) if isinstance(value, Wrapper) else values.const(value, dtype)


def floordiv(numerator: Any, divisor: Any) -> Any:
    a, b = _index(numerator), _index(divisor)
    return _like(
        arithmetic.floordiv(-a, -b) if type(b) is int and b < 0 else arithmetic.floordiv(a, b), numerator, divisor
    )


def mod(numerator: Any, divisor: Any) -> Any:
    a, b = _index(numerator), _index(divisor)
    return _like(-arithmetic.mod(-a, -b) if type(b) is int and b < 0 else arithmetic.mod(a, b), numerator, divisor)


def reduce_by(op: str, axis: Any, operand: Value) -> Value:
    """The "add", "mul", "maximum" or "minimum" of a value over an `Axis`."""
    if not isinstance(axis, Axis | atoms.Axis) or not isinstance(operand, Value):
        raise TypeError(f"reduce_by takes an Axis and a value, not {axis!r:.80} and {operand!r:.80}")
    value, earlier = unwrap(operand), getattr(axis, "reductions", set[Value]())
    if unwrap(axis) not in value.axes and not earlier.isdisjoint(values.walk([value])):
        raise IRError(f"a reduction inside this one has used up the axis {axis.name!r}: give each an Axis of its own")
    result = folds.reduce_by(op, unwrap(axis), value)
    if result.height > value.height:  # no loop is left over an axis of 0 or 1
        earlier.add(result)
    return _like(result, operand)
