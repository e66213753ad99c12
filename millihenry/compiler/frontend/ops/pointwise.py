"""Operators that work element by element: arithmetic, comparisons, selections and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Scalar, Tensor, scalar
from millihenry.compiler.frontend.ops.assertions import check_never
from millihenry.compiler.frontend.ops.dtypes import promoted, working
from millihenry.compiler.frontend.ops.float8 import converted
from millihenry.ir.ops import COMPARISONS, HALVES
from millihenry.ir.values import Const, Value, apply, bitcast, cast, const, where

aten, prims = torch.ops.aten, torch.ops.prims
Formula = Callable[..., Value]


def pointwise(build: Builder, formula: Formula, *operands: Scalar, common: torch.dtype | None = None) -> Tensor:
    """`formula` of the broadcast operands, which are rounded to `common` (by default the result's dtype) and widened.

    None and values are passed through.
    """
    shape, result = build.result.shape, build.result.dtype
    dtype = common or result

    def read(operand: Scalar, at: At) -> Value | None:
        if operand is None or isinstance(operand, Value):
            return operand
        value = operand.broadcast(shape)[at] if isinstance(operand, Tensor) else operand
        return cast(scalar(value, dtype), working(dtype))

    return Tensor(shape, result, lambda at: cast(formula(*(read(x, at) for x in operands)), result))


def _on_host(build: Builder, x: Scalar) -> bool:
    """Whether it is a number, or a 0-d tensor that eager reads as one."""
    if not isinstance(x, Tensor):
        return True
    return not x.ndim and (build.device.type == "cpu" or (x.buffer is not None and x.buffer.place != ""))


def unrounded(build: Builder, x: Scalar, only_on: str | None = None) -> Scalar:
    """For an operand of `pointwise` that eager, given a number, does not round to half precision."""
    is_kept = build.result.dtype in HALVES and _on_host(build, x) and only_on in (None, build.device.type)
    return scalar(x, torch.float32) if is_kept else x


def formula(*operators: Any) -> Callable[[Formula], Formula]:
    """Lowers operators whose arguments are all tensors or numbers by a function of their values."""

    def register(function: Formula) -> Formula:
        lowers(*operators)(lambda build, *args, **kwargs: pointwise(build, function, *args, *kwargs.values()))
        return function

    return register


def rounded(x: Value, dtype: torch.dtype) -> Value:
    """As if it had been stored as `dtype`."""
    return cast(cast(x, dtype), x.dtype)


def is_nan(x: Value) -> Value:
    return apply("ne", x, x) if x.dtype.is_floating_point else const(False, torch.bool)


def _multiply_add(a: Value, b: Value, c: Value) -> Value:
    return apply("fma", a, b, c) if a.dtype.is_floating_point and b is not const(1, b.dtype) else c + a * b


_AS_THEY_ARE = """neg abs maximum minimum exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh
    asinh acosh atanh erf erfc erfinv lgamma atan2 hypot sqrt rsqrt copysign"""
for _name in _AS_THEY_ARE.split():
    formula(getattr(aten, _name))(functools.partial(apply, _name))
formula(prims.exp)(functools.partial(apply, "fast_exp"))
formula(aten.square)(lambda x: x * x)
formula(aten.fmax)(lambda a, b: where(is_nan(a) | (b > a), b, a))
formula(aten.fmin)(lambda a, b: where(is_nan(a) | (b < a), b, a))
formula(aten.sign, aten.sgn)(lambda x: cast(x > 0, x.dtype) - cast(x < 0, x.dtype))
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


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(build: Builder, a: Scalar, b: Scalar, alpha: Scalar) -> Tensor:
    return pointwise(build, _multiply_add, *(unrounded(build, x, "cuda") for x in (b, alpha, a)))


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def subtract(build: Builder, a: Scalar, b: Scalar, alpha: Scalar) -> Tensor:
    def difference(a: Value, b: Value, alpha: Value) -> Value:
        return a - b if alpha is const(1, a.dtype) else _multiply_add(b, -alpha, a)

    return pointwise(build, difference, *(unrounded(build, x, "cuda") for x in (a, b, alpha)))


lowers(aten.rsub)(lambda build, a, b, alpha: subtract(build, b, a, alpha))


@lowers(aten.mul.Tensor, aten.mul.Scalar)
def multiply(build: Builder, a: Scalar, b: Scalar) -> Tensor:
    return pointwise(build, functools.partial(apply, "mul"), unrounded(build, a, "cuda"), unrounded(build, b))


@lowers(aten.addcmul)
def add_product(build: Builder, x: Tensor, a: Tensor, b: Tensor, *, value: Scalar) -> Tensor:
    operands = x, a, unrounded(build, b, "cuda"), unrounded(build, value)
    return pointwise(build, lambda x, a, b, value: _multiply_add(a * value, b, x), *operands)


@lowers(aten.addcdiv)
def add_quotient(build: Builder, x: Tensor, a: Tensor, b: Tensor, *, value: Scalar) -> Tensor:
    return pointwise(build, lambda x, a, b, value: _multiply_add(a / b, value, x), x, a, b, unrounded(build, value))


@lowers(aten.clamp, aten.clamp_min)
def clamp(build: Builder, x: Tensor, low: Scalar | None, high: Scalar | None = None) -> Tensor:
    def bounded(x: Value, bound: Value | None, op: str, beyond: str) -> Value:
        if bound is None:
            return x
        if build.device.type == "cpu" and bound is const(0.0, x.dtype) and x.dtype.is_floating_point:
            return where(apply(beyond, x, bound), bound, x)  # there -0.0 keeps its sign
        return apply(op, x, bound)

    return pointwise(build, lambda x, a, b: bounded(bounded(x, a, "maximum", "lt"), b, "minimum", "gt"), x, low, high)


lowers(aten.clamp_max)(lambda build, x, high: clamp(build, x, None, high))


@lowers(aten.lerp)
def lerp(build: Builder, start: Tensor, end: Tensor, weight: Scalar) -> Tensor:
    def between(start: Value, end: Value, weight: Value) -> Value:
        near = apply("abs", weight) < 0.5
        return apply("fma", where(near, weight, weight - 1), end - start, where(near, start, end))

    is_number = build.node.target is aten.lerp.Scalar
    return pointwise(build, between, start, end, unrounded(build, weight, None if is_number else "cuda"))


@lowers(aten.ldexp.Tensor)
def ldexp(build: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    """For a whole exponent. The power may not be finite where the product is, so it comes as three factors.

    The farthest from 1 comes last, so that only that product can round.
    """
    shape, dtype = build.result.shape, working(x.dtype)
    bits, digits, bias = (torch.int32, 23, 127) if dtype == torch.float32 else (torch.int64, 52, 1023)

    def scaled(value: Value, exponent: Value, factors: int) -> Value:
        step = apply("minimum", apply("maximum", exponent, 1 - bias), bias)
        value = scaled(value, exponent - step, factors - 1) if factors > 1 else value
        return value * bitcast(apply("shift_left", step + bias, digits), dtype)

    values, exponents = x.broadcast(shape).to(dtype), exponent.broadcast(shape).to(torch.int32).to(bits)
    return Tensor(shape, dtype, lambda at: scaled(values[at], exponents[at], 3))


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
    dtype, by_number = build.result.dtype, _on_host(build, b)
    if not dtype.is_floating_point:
        return _divide_integers("floordiv" if rounding_mode == "floor" else "truncdiv", build, a, b)
    power_of_two = isinstance(b, int | float) and math.frexp(b)[0] == 0.5 and 2**-100 < b < 2**100

    def quotient(a: Value, b: Value) -> Value:
        if power_of_two or (by_number and build.device.type == "cuda"):  # there eager multiplies too
            return a * (1 / b)
        return apply("fast_div" if dtype in HALVES and rounding_mode is None else "div", a, b)

    def truncated(a: Value, b: Value) -> Value:
        return apply("trunc", quotient(a, b) if by_number else rounded(quotient(a, b), dtype))

    formulas = {None: quotient, "trunc": truncated, "floor": _floor_divide}
    return pointwise(build, formulas[rounding_mode], a, unrounded(build, b))


lowers(aten.floor_divide)(functools.partial(divide, rounding_mode="floor"))


@lowers(aten.reciprocal)
def reciprocal(build: Builder, x: Tensor) -> Tensor:
    return divide(build, 1, x)


def _divide_integers(op: str, build: Builder, a: Scalar, b: Scalar) -> Tensor:
    if build.device.type == "cpu":  # on CUDA, eager gives an unspecified value
        is_zero = pointwise(build, lambda b: apply("eq", b, 0), b)
        check_never(build, is_zero, "ZeroDivisionError")
    return pointwise(build, functools.partial(apply, op), a, b)


def _overshoots(rest: Value, divisor: Value) -> Value:
    """Whether truncated division, which left `rest`, rounded up."""
    return apply("ne", rest, 0) & ((rest < 0) ^ (divisor < 0))


def _floor_divide(a: Value, b: Value) -> Value:
    rest = apply("fmod", a, b)
    quotient = apply("round", (a - rest) / b) - cast(_overshoots(rest, b), a.dtype)
    return where(apply("eq", b, 0), a / b, where(apply("eq", quotient, 0), apply("copysign", 0, a / b), quotient))


@lowers(aten.fmod)
def fmod(build: Builder, a: Scalar, b: Scalar) -> Tensor:
    if not build.result.dtype.is_floating_point:
        return _divide_integers("fmod", build, a, b)
    return pointwise(build, functools.partial(apply, "fmod"), a, b)


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(build: Builder, a: Scalar, b: Scalar) -> Tensor:
    def floored(a: Value, b: Value) -> Value:
        rest = apply("fmod", a, b)
        return where(_overshoots(rest, b), rest + b, rest)

    is_float = build.result.dtype.is_floating_point
    return pointwise(build, floored, a, b) if is_float else _divide_integers("mod", build, a, b)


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
    return pointwise(build, functools.partial(apply, op), a, b, common=promoted(a, b))


for _name in COMPARISONS:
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
def convert(build: Builder, x: Tensor | Scalar, *args: Any, **kwargs: Any) -> Tensor:
    dtype = build.result.dtype
    if not isinstance(x, Tensor):  # `vmap` promotes a Python number as it would a tensor
        return Tensor.full((), x, dtype)
    return x if x.dtype == dtype else x.map(lambda value: converted(value, dtype), dtype)
