"""Indices, values and tensors as a user's lowering sees them.

Inside the compiler, `==` compares two expressions as structures, so `at[0] == at[1]` would be a plain False. These
wrappers make every comparison a value, and refuse whatever would have Python decide it.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import sympy
import torch

from millihenry.compiler.frontend.lower import tensor
from millihenry.ir import folds, rewrite, values
from millihenry.ir.index import arithmetic, atoms
from millihenry.ir.interning import Interning
from millihenry.ir.ops import HALVES, kind
from millihenry.ir.values import Const, IRError, Value, Wrapper

_NUMBERS = itertools.count()  # keep every axis apart from every other, whatever it is called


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
        varies = self.inner.axes or any(
            isinstance(node, values.Load | values.Param) for node in values.walk([self.inner])
        )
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
        self.name, self.extent, length = name, extent, as_index(extent)
        self.folds: set[Value] = set()
        super().__init__(atoms.Axis(f"{name}#{next(_NUMBERS)}", max(length, 0) if type(length) is int else length))


class Tensor:
    """`element` maps a tuple of indices to the value there."""

    def __init__(self, shape: Sequence[Any], dtype: torch.dtype, element: Callable[[tuple[Any, ...]], Any]) -> None:
        self.shape, self.dtype, self.element, self.ndim = tuple(shape), dtype, element, len(shape)
        self.inner = tensor.Tensor(tuple(map(as_index, shape)), dtype, self._evaluate)

    def _evaluate(self, at: tensor.At) -> Value:
        """On axes of its own, which no reduction in `element` can capture."""
        own = [i if type(i) is int else Axis("at", size) for i, size in zip(at, self.shape, strict=True)]
        found = unwrap(self.element(tuple(own)))
        value = found if isinstance(found, Value) else unwrap(cast(found, self.dtype))
        return rewrite.substitute(
            value, {axis.inner: i for axis, i in zip(own, at, strict=True) if isinstance(axis, Axis)}
        )

    def __getitem__(self, at: Any) -> Value:
        """Zero outside the tensor: `where` computes both of its sides, so a read beside an edge must be safe."""
        index, inside = self.locate(at)
        if not inside:
            return Scalar(self.inner[index])
        return Scalar(values.where(values.holds(inside), self.inner.guarded(index, inside), 0))

    def locate(self, at: Any) -> tuple[tensor.At, arithmetic.Guard]:
        """A subscript in the compiler's terms, and the guard under which it is inside the tensor."""
        at = at if isinstance(at, Sequence) else [at]
        if len(at) != self.ndim:
            raise IndexError(f"a tensor of {self.ndim} dimensions takes as many indices, not {len(at)}")
        index, inside = [], arithmetic.guard()
        for dim, (written, size) in enumerate(zip(at, self.inner.shape, strict=True)):
            position = _loaded(unwrap(written), size) if isinstance(written, Value) else as_index(written)
            if isinstance(written, int):
                if type(size) is int and size and not -size <= written < size:
                    raise IndexError(f"index {written} is out of bounds for dimension {dim} with size {size}")
                position += size * (written < 0)
            index.append(arithmetic.normal(position))
            inside = arithmetic.guard(*inside, *arithmetic.between(0, position, size))
        return tuple(index), inside

    def __repr__(self) -> str:
        return f"a Tensor of {self.dtype}{[*map(unwrap, self.shape)]}"

    def __iter__(self: Any) -> NoReturn:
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
    refuse_loose(x[axes].axes - {*axes})
    return x


def refuse_loose(axes: frozenset[atoms.Axis]) -> None:
    if loose := sorted(axis.name.rpartition("#")[0] for axis in axes):
        raise IRError(f"the axis {loose[0]!r} is used outside a reduction over it: pass that very Axis to reduce_by")


def as_index(x: Any) -> atoms.Index:
    if not isinstance(x, Index | sympy.Expr) and (isinstance(x, Value) or not hasattr(x, "__index__")):
        advice = ": build.checked makes indices of a tensor of integers" * isinstance(x, Value | Tensor)
        raise TypeError(f"an index or a size is made of indices, sizes and integers, and cannot be {x!r}{advice}")
    return arithmetic.normal(operator.index(x) if not isinstance(x, Index | sympy.Expr) else unwrap(x))


def _loaded(value: Value, size: atoms.Index) -> atoms.Index:
    """An integer value as a position, which is -1 if it is not in `range(size)`."""
    if kind(value.dtype) != "i":
        raise TypeError(f"a value that is used as an index must be an integer, not of {value.dtype}")
    return values.indirect(values.cast(value, torch.int64) + 1, size + 1) - 1


def _like(result: Any, *operands: Any) -> Any:
    """A pass works on the compiler's own values, and gets them back."""
    if any(isinstance(x, Wrapper) for x in operands):
        return Scalar(result) if isinstance(result, Value) else Index(result)
    return result


def _combine(op: str, a: Any, b: Any) -> Any:
    if not all(isinstance(x, Wrapper | Value | int | float | sympy.Expr) for x in (a, b)):
        return NotImplemented
    if all(isinstance(x, Index | int | sympy.Expr) for x in (a, b)):
        left, right = as_index(a), as_index(b)
        if op in ("add", "sub", "mul") or (op == "pow" and type(right) is int and right >= 0):
            return Index(arithmetic.normal(getattr(operator, op)(left, right)))
        if op in ("floordiv", "mod"):
            return floordiv(a, b) if op == "floordiv" else mod(a, b)
        if op == "ne":
            return ~(a == b)
        if op in arithmetic.COMPARISONS:
            return Scalar(values.holds(arithmetic.COMPARISONS[op](left, right)))
    return apply(op, a, b)


def _operands(op: str, given: Sequence[Any]) -> list[Any]:
    """Numbers and indices take the dtype of the value beside them. Indices alone are int64."""
    for x in (given := list(map(_decided, given))):
        if not isinstance(x, Wrapper | Value | int | float | sympy.Expr):
            raise TypeError(f"{op} takes values, indices and numbers, not {x!r:.80}")
    dtype = next((x.dtype for x in given if isinstance(x, Value)), None)
    if dtype is None and any(isinstance(x, Index | sympy.Expr) for x in given):
        if op in ("div", "pow") or any(isinstance(x, float) for x in given):
            raise TypeError(f"{op} of an index or a dynamic size needs a dtype: use cast(index, torch.float32)")
        dtype = torch.int64
    if dtype is None:
        raise TypeError(f"{op} cannot tell the dtype of {given}: make a value of one with const(number, dtype)")
    for x in given:
        if isinstance(x, float) and kind(dtype) != "f" and not x.is_integer():
            raise TypeError(f"{x} is beside a value of {dtype}, which cannot hold it: cast the value first")
    return [unwrap(cast(x, dtype) if isinstance(x, Index | sympy.Expr) else x) for x in given]


def _decided(x: Any) -> Any:
    return values.decided(x) if isinstance(x, values.Comparison) else x


def apply(op: str, *operands: Any) -> Value:
    """A scalar operation."""
    return _like(values.apply(op, *_operands(op, operands)), *operands)


def where(condition: Any, then: Any, otherwise: Any) -> Value:
    if not isinstance(condition := _decided(condition), Value | bool):
        raise TypeError(f"where takes a comparison or another bool value as its condition, not {condition!r}")
    test = const(condition, torch.bool) if isinstance(condition, bool) else unwrap(condition)
    return _like(values.where(test, *_operands("where", (then, otherwise))), condition, then, otherwise)


def cast(value: Any, dtype: torch.dtype) -> Value:
    """Of a value, an index or a number."""
    if not isinstance(value := _decided(value), Wrapper | Value | int | float | sympy.Expr):
        raise TypeError(f"a value, an index or a number was expected, not {value!r:.80}")
    return _like(tensor.scalar(unwrap(value), dtype), value)


def const(value: Any, dtype: torch.dtype) -> Value:
    return cast(value, dtype) if isinstance(value, Wrapper) else values.const(value, dtype)


def floordiv(numerator: Any, divisor: Any) -> Any:
    a, b = as_index(numerator), as_index(divisor)
    return _like(
        arithmetic.floordiv(-a, -b) if type(b) is int and b < 0 else arithmetic.floordiv(a, b), numerator, divisor
    )


def mod(numerator: Any, divisor: Any) -> Any:
    a, b = as_index(numerator), as_index(divisor)
    return _like(-arithmetic.mod(-a, -b) if type(b) is int and b < 0 else arithmetic.mod(a, b), numerator, divisor)


def load(buffer: values.Buffer, index: Sequence[Any]) -> Value:
    """For a pass: an element of one of the program's buffers, or zero outside it."""
    if not isinstance(buffer, values.Buffer):
        raise TypeError(f"load takes the buffer of a Load, a nest or a call, not {buffer!r:.80}")
    return unwrap(wrap(tensor.Tensor.of(buffer))[index])


def substitute(value: Value, indices: Mapping[Any, Any]) -> Value:
    """For a pass: the value with an index in place of each of these axes."""
    if not isinstance(value, Value) or not all(isinstance(axis, atoms.Axis) for axis in indices):
        raise TypeError("substitute takes a value, and a dictionary from the program's own axes to indices")
    return rewrite.substitute(unwrap(value), {axis: as_index(index) for axis, index in indices.items()})


class Transform(rewrite.Transform):
    """For `nest.rebuilt`: applies `rule` to each value from the leaves up. It returns a replacement, or None."""

    def __init__(self, rule: Callable[[Value], Value | None]) -> None:
        def checked(value: Value) -> Value | None:
            if not isinstance(result := _decided(rule(value)), Value | None):
                raise TypeError(f"a rule returns a value or None, not {result!r:.80}: cast makes a value of a number")
            return result

        super().__init__(checked)


def as_combiner(op: Any, dtypes: Sequence[torch.dtype], is_tuple: bool, identity: Any = None) -> values.Combiner:
    """Of an operation's name, or of a function of two values or of two tuples."""
    if isinstance(op, values.Combiner):
        return op
    if not callable(op):
        if op not in values.COMMUTATIVE or is_tuple:
            raise ValueError(
                f"a fold combines by a function, or one value by {', '.join(values.COMMUTATIVE)}: not {op!r}"
            )
        return folds.simple(op, dtypes[0])
    if narrow := [dtype for dtype in dtypes if dtype in HALVES]:
        raise IRError(f"cannot accumulate {narrow[0]}: cast it to float32 first")

    def members(x: Any, what: str) -> Sequence[Any]:
        if isinstance(x, list | tuple) != is_tuple or (is_tuple and len(x) != len(dtypes)):
            raise TypeError(f"{what} must be {f'a tuple of {len(dtypes)}' if is_tuple else 'no tuple'}, not {x!r:.80}")
        return x if is_tuple else [x]

    def traced(*sides: folds.Values) -> folds.Values:
        found = op(*(tuple(map(Scalar, side)) if is_tuple else Scalar(side[0]) for side in sides))
        pairs = zip(members(found, "a combine function's result"), dtypes, strict=True)
        return [unwrap(x if isinstance(x, Value) else cast(x, dtype)) for x, dtype in pairs]

    return folds.combiner(traced, dtypes, None if identity is None else members(identity, "the identity"))


def reduce_by(op: Any, axis: Any, operand: Any, identity: Any = None) -> Any:
    """Combines a value, or a tuple of them, over an `Axis`.

    `op` is a name such as "add" or "argmax", or an associative and commutative function that has this `identity`.
    """
    is_tuple = isinstance(operand, list | tuple)
    given = [*operand] if is_tuple else [operand]
    if not isinstance(axis, Axis | atoms.Axis) or not given or not all(isinstance(x, Value | Index) for x in given):
        raise TypeError(f"reduce_by takes an Axis and a value, not {axis!r:.80} and {operand!r:.80}")
    terms = [unwrap(cast(x, getattr(x, "dtype", torch.int64))) for x in given]
    earlier = getattr(axis, "folds", set[Value]())
    if not any(unwrap(axis) in x.axes for x in terms) and not earlier.isdisjoint(values.walk(terms)):
        raise IRError(f"a reduction inside this one has used up the axis {axis.name!r}: give each an Axis of its own")
    if callable(op) == (identity is None):
        raise TypeError("reduce_by takes an identity, the result for no terms, with a function and only with one")
    if op in ("argmax", "argmin") and not is_tuple:
        term = values.cast(terms[0], torch.float32) if terms[0].dtype in (*HALVES, torch.bool) else terms[0]
        combine, position = folds.arg_extreme(term.dtype, op == "argmax"), values.index_value(unwrap(axis))
        results = folds.reduce(combine, unwrap(axis), [term, position])[1:]
    else:
        results = folds.reduce(as_combiner(op, [x.dtype for x in terms], is_tuple, identity), unwrap(axis), terms)
    earlier.update(x for x in results if x.height > max(term.height for term in terms))  # no loop is left over 0 or 1
    found = tuple(_like(x, *given) for x in results)
    return found if is_tuple else found[0]
