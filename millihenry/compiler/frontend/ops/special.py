"""Special functions that the GPU's maths library lacks. Their series are summed in float64."""

import functools
import math

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Tensor
from millihenry.compiler.frontend.ops.pointwise import formula, pointwise, power_by_squaring
from millihenry.ir.values import Value, apply, cast, const, where

aten = torch.ops.aten

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6, 16: -3617 / 510}
_SHIFT = 12  # terms that are added one by one, so that the asymptotic series converges
_HIGHEST_ORDER = 8  # of a derivative for which that is enough


def _power_sum(s: int, x: Value) -> Value:
    """The sum of `(x + k) ** -s` over k >= 0, by Euler and Maclaurin. For s = 1, its finite part: -digamma(x)."""
    inverse = 1 / (x + _SHIFT)
    series: Value = const(0, x.dtype)
    for k, bernoulli in reversed(_BERNOULLI.items()):
        series = apply("fma", series, inverse * inverse, bernoulli * math.comb(s + k - 2, s - 1) / k)
    total = apply("log", inverse) if s == 1 else power_by_squaring(inverse, s - 1) / (s - 1)
    total += power_by_squaring(inverse, s) * apply("fma", series, inverse, 0.5)
    return sum((power_by_squaring(1 / (x + k), s) for k in reversed(range(_SHIFT))), total)


def _polygamma(n: int, x: Value) -> Value:
    x, s = cast(x, torch.float64), n + 1
    fraction, sign = x - apply("floor", x), (-1) ** s
    # Left of zero the terms are those on either side of the fraction, less those beyond x.
    periodic = _power_sum(s, fraction) + sign * _power_sum(s, apply("floor", x) + 1 - x)
    total = _power_sum(s, where(x < 0, 1 - x, x))
    result = where(x < 0, periodic - sign * total, total) * (sign * math.factorial(n))
    if n:
        return result
    return where(apply("eq", x, 0), -1 / x, where((x < 0) & ~(fraction > 0), math.nan, result))


formula(aten.digamma)(functools.partial(_polygamma, 0))


@lowers(aten.polygamma)
def polygamma(build: Builder, n: int, x: Tensor) -> Tensor:
    return pointwise(build, functools.partial(_polygamma, n), x) if n in range(_HIGHEST_ORDER + 1) else NotImplemented


def _scaled_bessel(order: int, x: Value) -> Value:
    """`exp(-|x|) * I(x)`, by Hankel's expansion where the factors would leave float64's range."""
    x = cast(x, torch.float64)
    size = apply("abs", x)
    series: Value = const(1, x.dtype)
    for k in range(6, 0, -1):
        series = 1 + series * (((2 * k - 1) ** 2 - 4 * order) / (8 * k)) / size
    result = where(size > 500, series / apply("sqrt", math.tau * size), apply(f"i{order}", size) * apply("exp", -size))
    return apply("copysign", result, x) if order else result


formula(aten.special_i0e)(functools.partial(_scaled_bessel, 0))
formula(aten.special_i1e)(functools.partial(_scaled_bessel, 1))
formula(aten.i0, aten.special_modified_bessel_i0)(functools.partial(apply, "i0"))
formula(aten.special_i1, aten.special_modified_bessel_i1)(functools.partial(apply, "i1"))
formula(aten.special_erfcx)(functools.partial(apply, "erfcx"))
