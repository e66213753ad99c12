"""Operators that work element by element: arithmetic, comparisons, selections and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from millihenry.compiler.frontend.builder import Builder
from millihenry.compiler.frontend.lowerings import lowers
from millihenry.compiler.frontend.lowerings.dtypes import promoted, working
from millihenry.compiler.frontend.tensor import At, Scalar, Tensor, scalar
from millihenry.ir.ops import HALVES
from millihenry.ir.values import Const, Value, apply, bitcast, cast, const, where

aten, prims = torch.ops.aten, torch.ops.prims
Formula = Callable[..., Value]


def pointwise(
    build: Builder, formula: Formula, *operands: Scalar, common: torch.dtype | None = None, exact: bool = False
) -> Tensor:
    """`formula` of the broadcast operands, which are promoted to `common` (by default the result's dtype) and widened.

    As in eager, a number is not rounded to half precision on the way, unless `exact`. None is passed through.
    """
    shape, result = build.result.shape, build.result.dtype
    dtype = common or result

    def read(operand: Scalar, at: At) -> Value | None:
        if operand is None:
            return None
        if isinstance(operand, Tensor) and operand.ndim:
            return cast(cast(operand.broadcast(shape)[at], dtype), working(dtype))
        return cast(scalar(operand, working(dtype) if dtype in HALVES and not exact else dtype), working(dtype))

    return Tensor(shape, result, lambda at: cast(formula(*(read(x, at) for x in operands)), result))


def formula(*operators: Any) -> Callable[[Formula], Formula]:
    """Lowers operators whose arguments are all tensors or numbers by a function of their values."""

    def register(function: Formula) -> Formula:
        lowers(*operators)(lambda build, *args, **kwargs: pointwise(build, function, *args, *kwargs.values()))
        return function

    return register


def is_nan(x: Value) -> Value:
    return apply("ne", x, x) if x.dtype.is_floating_point else const(False, torch.bool)


def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    return apply("fma", a, b, c) if a.dtype.is_floating_point and b is not const(1, b.dtype) else c + a * b


_AS_THEY_ARE = """neg abs maximum minimum fmod exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
    asinh acosh atanh erf erfc erfinv lgamma atan2 hypot sqrt rsqrt copysign mul"""
for _name in _AS_THEY_ARE.split():
    formula(getattr(aten, _name))(functools.partial(apply, _name))
formula(prims.exp)(functools.partial(apply, "fast_exp"))
formula(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha: _multiply_add(b, alpha, a))
formula(aten.addcmul)(lambda x, a, b, value: _multiply_add(a * value, b, x))
formula(aten.addcdiv)(lambda x, a, b, value: _multiply_add(a / b, value, x))
formula(aten.square)(lambda x: x * x)
formula(aten.rsub)(lambda a, b, alpha: subtract(b, a, alpha))
formula(aten.clamp_min)(functools.partial(apply, "maximum"))
formula(aten.clamp_max)(functools.partial(apply, "minimum"))
formula(aten.fmax)(lambda a, b: where(is_nan(a) | (b > a), b, a))
formula(aten.fmin)(lambda a, b: where(is_nan(a) | (b < a), b, a))
formula(aten.sign, aten.sgn)(lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
formula(aten.ldexp.Tensor)(lambda x, exponent: x * power(const(2, x.dtype), exponent))
formula(aten.angle)(lambda x: where(is_nan(x), x, cast(x < 0, x.dtype) * math.pi))


def _whole(op: str, x: Value) -> Value:
    return apply(op, x) if x.dtype.is_floating_point else x


for _name in ("floor", "ceil", "trunc", "round"):
    formula(getattr(aten, _name).default)(functools.partial(_whole, _name))


@lowers(aten.round.decimals)
def round_to_decimals(build: Builder, x: Tensor, *, decimals: int) -> Tensor:
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    scale = 10.0 ** abs(decimals)
    return pointwise(build, lambda x: apply(back, apply("round", apply(there, x, scale)), scale), x)


@formula(aten.sub.Tensor, aten.sub.Scalar)
def subtract(a: Value, b: Value, alpha: Value) -> Value:
    return a - b if alpha is const(1, a.dtype) else _multiply_add(b, -alpha, a)


@formula(aten.clamp)
def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else apply("maximum", x, low)
    return x if high is None else apply("minimum", x, high)


@formula(aten.lerp)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    near = apply("abs", weight) < 0.5
    return apply("fma", where(near, weight, weight - 1), end - start, where(near, start, end))


@lowers(aten.exp.default)
def exp(build: Builder, x: Tensor) -> Tensor:
    return pointwise(build, functools.partial(apply, "fast_exp" if build.result.dtype in HALVES else "exp"), x)


@lowers(aten.nextafter)
def nextafter(build: Builder, a: Tensor, b: Tensor) -> Tensor:
    if build.result.dtype in HALVES:
        return NotImplemented
    return pointwise(build, functools.partial(apply, "nextafter"), a, b)


# Division and powers


@lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode, aten.true_divide.Tensor)
def divide(build: Builder, a: Scalar, b: Scalar, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is not None:
        return pointwise(build, floor_divide if rounding_mode == "floor" else _truncating_divide, a, b)
    rough = build.result.dtype in HALVES
    on_host = not isinstance(b, Tensor) or (b.buffer is not None and b.buffer.place != "")
    power_of_two = isinstance(b, int | float) and math.frexp(b)[0] == 0.5 and 2**-100 < b < 2**100
    if power_of_two or (on_host and build.device.type == "cuda"):  # there eager multiplies too
        return pointwise(build, lambda a, b: a * (1 / b), a, b)
    return pointwise(build, functools.partial(apply, "fast_div" if rough else "div"), a, b)


@lowers(aten.reciprocal)
def reciprocal(build: Builder, x: Tensor) -> Tensor:
    return divide(build, 1, x)


def _truncating_divide(a: Value, b: Value) -> Value:
    return apply("trunc", a / b) if a.dtype.is_floating_point else apply("truncdiv", a, b)


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Whether truncated division, which left `rest`, rounded up."""
    return apply("ne", rest, 0) & ((rest < 0) ^ (divisor < 0))


@formula(aten.floor_divide)
def floor_divide(a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        return apply("floordiv", a, b)
    rest = apply("fmod", a, b)
    quotient = apply("round", (a - rest) / b) - cast(_overshoots(rest, b), a.dtype)
    return where(apply("eq", b, 0), a / b, where(apply("eq", quotient, 0), apply("copysign", 0, a / b), quotient))


@formula(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(a: Value, b: Value) -> Value:
    if not a.dtype.is_floating_point:
        return apply("mod", a, b)
    rest = apply("fmod", a, b)
    return where(_overshoots(rest, b), rest + b, rest)


def power_by_squaring(base: Value, exponent: int) -> Value:
    if exponent < 2:
        return base if exponent else const(1, base.dtype)
    even = power_by_squaring(base * base, exponent // 2)
    return even * base if exponent % 2 else even


@formula(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def power(base: Value, exponent: Value) -> Value:
    known = exponent.value if isinstance(exponent, Const) else None
    if base.dtype.is_floating_point:
        if known in (0.5, -0.5):
            return apply("sqrt" if known == 0.5 else "rsqrt", base)
        if known in (-2, -1, 0, 1, 2, 3, 4):
            product = power_by_squaring(base, int(abs(known)))
            return 1 / product if known < 0 else product
        return apply("exp2", exponent) if base is const(2, base.dtype) else apply("pow", base, exponent)
    if known is not None and known >= 0:
        return power_by_squaring(base, known)
    result: Value = const(1, base.dtype)
    square = base
    for bit in range(torch.iinfo(base.dtype).bits):
        result, square = where(cast(exponent & 1 << bit, torch.bool), result * square, result), square * square
    return where((exponent < 0) & apply("ne", apply("abs", base), 1), 0, result)


# Bits and truth values


def _bitwise(op: str, build: Builder, *operands: Scalar) -> Tensor:
    dtype = build.result.dtype
    return pointwise(build, lambda *values: apply(op, *(cast(value, dtype) for value in values)), *operands)


for _name in ("and", "or", "xor", "not"):
    lowers(getattr(aten, f"bitwise_{_name}"), getattr(aten, f"logical_{_name}"))(
        functools.partial(_bitwise, f"bit_{_name}")
    )


def _shift(op: str, x: Value, count: Value) -> Value:
    """A count that is negative or too large shifts every bit out."""
    bits = torch.iinfo(x.dtype).bits
    fits = (count >= 0) & (count < bits)
    shifted = apply(op, x, where(fits, count, bits - 1))
    return shifted if op == "shift_right" and x.dtype.is_signed else where(fits, shifted, 0)


formula(aten.bitwise_left_shift, aten.__lshift__)(functools.partial(_shift, "shift_left"))
formula(aten.bitwise_right_shift, aten.__rshift__)(functools.partial(_shift, "shift_right"))


def _compare(op: str, build: Builder, a: Scalar, b: Scalar) -> Tensor:
    return pointwise(build, functools.partial(apply, op), a, b, common=promoted(a, b), exact=True)


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    lowers(getattr(aten, _name).Tensor, getattr(aten, _name).Scalar)(functools.partial(_compare, _name))


def _classify(test: Formula, build: Builder, x: Tensor) -> Tensor:
    return pointwise(build, test, x, common=x.dtype if x.dtype.is_floating_point else torch.float32)


for _operator, _test in {
    aten.isnan: is_nan,
    aten.isinf: lambda x: apply("eq", apply("abs", x), math.inf),
    aten.isposinf: lambda x: apply("eq", x, math.inf),
    aten.isneginf: lambda x: apply("eq", x, -math.inf),
    aten.signbit: lambda x: bitcast(x, torch.int32 if x.dtype == torch.float32 else torch.int64) < 0,
}.items():
    lowers(_operator.default)(functools.partial(_classify, _test))


# Selections and casts, which need no arithmetic and so are not widened


@lowers(aten.where.self)
def select(build: Builder, condition: Tensor, then: Scalar, otherwise: Scalar) -> Tensor:
    shape, dtype = build.result.shape, build.result.dtype
    a, b = (
        x.broadcast(shape).to(dtype) if isinstance(x, Tensor) else Tensor.full(shape, x, dtype)
        for x in (then, otherwise)
    )
    mask = condition.broadcast(shape).to(torch.bool)
    return Tensor(shape, dtype, lambda at: where(mask[at], a[at], b[at]))


@lowers(aten.masked_fill)
def masked_fill(build: Builder, x: Tensor, mask: Tensor, value: Scalar) -> Tensor:
    return select(build, mask, value, x)


@lowers(aten._to_copy, prims.convert_element_type, aten._conj_physical)
def convert(build: Builder, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return x.to(build.result.dtype)
