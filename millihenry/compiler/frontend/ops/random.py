"""Random draws. An element's value depends only on its operator's seed and on its row-major position."""

import math
from collections.abc import Callable
from typing import Any

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Meta, Scalar, Tensor, scalar
from millihenry.compiler.frontend.ops.assertions import check_never
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.compiler.frontend.ops.pointwise import pointwise
from millihenry.ir.index.arithmetic import dense_strides, linearise
from millihenry.ir.index.atoms import Index
from millihenry.ir.values import Value, apply, cast, index_value, load, where

aten = torch.ops.aten


def random_integers(build: Builder, shape: At, count: int) -> Tensor:
    """Integers of `count` random bits, 63 at most."""
    seed = _seed(build)

    def element(at: At) -> Value:
        position = linearise(at, dense_strides(shape))
        if count < 32:
            return apply("random_bits", seed, index_value(position)) & 2**count - 1
        low, high = (cast(apply("random_bits", seed, index_value(2 * position + k)), torch.int64) for k in (0, 1))
        return (apply("shift_left", high, 32) ^ low) & 2**count - 1

    return Tensor(shape, torch.int32 if count < 32 else torch.int64, element)


def _uniform(build: Builder, shape: At, dtype: torch.dtype) -> Tensor:
    """In [0, 1), on a grid that `dtype` holds exactly."""
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return random_integers(build, shape, digits).map(lambda bits: cast(bits, working(dtype)) * 2.0**-digits, dtype)


def _normal(build: Builder, shape: At, dtype: torch.dtype) -> Tensor:
    """By the Box-Muller transform."""
    pairs = _uniform(build, (*shape, 2), dtype)

    def element(at: At) -> Value:
        return apply("sqrt", -2 * apply("log", 1 - pairs[(*at, 0)])) * apply("cos", pairs[(*at, 1)] * math.tau)

    return Tensor(shape, dtype, element)


def _draw(
    source: Callable[[Builder, At, torch.dtype], Tensor],
    transform: Callable[..., Value],
    build: Builder,
    *parameters: Scalar,
    generator: Any = None,
    **kwargs: Any,
) -> Tensor:
    if generator is not None:
        return NotImplemented
    dtype = torch.float64 if build.result.dtype == torch.float64 else torch.float32
    return pointwise(build, transform, source(build, build.result.shape, dtype), *parameters, common=dtype)


def _distribution(operator: Any, source: Any, transform: Callable[..., Value], parameters: slice) -> None:
    lowers(operator)(lambda build, *args, **kwargs: _draw(source, transform, build, *args[parameters], **kwargs))


def _positive(u: Value) -> Value:
    """Moves a uniform draw of zero into (0, 1)."""
    return apply("maximum", u, torch.finfo(u.dtype).eps / 4)


_NONE, _AFTER_SELF = slice(0), slice(1, None)
_distribution(aten.randn, _normal, lambda z: z, _NONE)
_distribution(aten.randn_like, _normal, lambda z: z, _NONE)
_distribution(aten.normal_functional, _normal, lambda z, mean, std: apply("fma", z, std, mean), _AFTER_SELF)
_distribution(aten.log_normal, _normal, lambda z, mean, std: apply("exp", apply("fma", z, std, mean)), _AFTER_SELF)
_distribution(aten.exponential, _uniform, lambda u, rate: -apply("log", _positive(u)) / rate, _AFTER_SELF)
_distribution(aten.cauchy, _uniform, lambda u, x, width: x + width * apply("tan", (u - 0.5) * math.pi), _AFTER_SELF)
_distribution(
    aten.geometric, _uniform, lambda u, p: apply("ceil", apply("log", _positive(u)) / apply("log1p", -p)), _AFTER_SELF
)


@lowers(aten.normal)
def normal(build: Builder, mean: Scalar, std: Scalar, *size: At, **kwargs: Any) -> Tensor:
    if isinstance(std, Tensor):
        check_never(build, std.map(lambda std: ~(std >= 0), torch.bool), "all elements of std should be at least 0")
    return _draw(_normal, lambda z, mean, std: apply("fma", z, std, mean), build, mean, std, **kwargs)


@lowers(aten.bernoulli)
def bernoulli(build: Builder, *args: Scalar, **kwargs: Any) -> Tensor:
    chance = args[-1] if isinstance(args[-1], Tensor) else Tensor.full((), args[-1], torch.float64)
    check_never(build, chance.map(lambda p: ~((p >= 0) & (p <= 1)), torch.bool), "p should be between 0 and 1")
    return _draw(_uniform, lambda u, p: u < p, build, chance, **kwargs)


@lowers(aten.rand, aten.rand_like)
def rand(build: Builder, *args: Any, generator: Any = None, **kwargs: Any) -> Tensor:
    return _uniform(build, build.result.shape, build.result.dtype) if generator is None else NotImplemented


@lowers(aten.uniform)
def uniform(build: Builder, x: Tensor, low: Scalar, high: Scalar, **kwargs: Any) -> Tensor:
    def stretch(u: Value, low: Value, high: Value) -> Value:
        drawn = cast(apply("fma", u, high - low, low), x.dtype)
        return where(apply("eq", drawn, cast(high, x.dtype)), cast(low, x.dtype), drawn)  # rounding may reach `high`

    if isinstance(low, float) and isinstance(high, float) and low > high:  # eager refuses it
        return NotImplemented
    return _draw(_uniform, stretch, build, low, high, **kwargs)


def _integers(build: Builder, low: Index, high: Index) -> Tensor:
    start = scalar(low, torch.int64)
    span = scalar(high, torch.int64) - start
    if isinstance(low, int) and isinstance(high, int) and high - low > 2**56:  # the remainder would be biased
        return NotImplemented
    return random_integers(build, build.result.shape, 63).map(lambda bits: start + apply("fmod", bits, span))


lowers(aten.randint.default)(lambda build, high, size, **kwargs: _integers(build, 0, high))
lowers(aten.randint.low)(lambda build, low, high, size, **kwargs: _integers(build, low, high))
lowers(aten.randint_like.default)(lambda build, x, high, **kwargs: _integers(build, 0, high))
lowers(aten.randint_like.low_dtype)(lambda build, x, low, high, **kwargs: _integers(build, low, high))


def _kept(build: Builder, x: Tensor, mask: Tensor, scale: Scalar) -> Tensor:
    dtype = working(x.dtype)
    factor = scalar(scale, dtype)
    return Tensor(x.shape, dtype, lambda at: cast(x[at], dtype) * cast(mask.broadcast(x.shape)[at], dtype) * factor)


lowers(aten.native_dropout_backward)(_kept)


@lowers(aten.native_dropout)
def dropout(build: Builder, x: Tensor, p: Scalar, train: bool | None) -> tuple[Tensor, Tensor]:
    rate = scalar(0 if train is False else p, torch.float64)
    mask = build.store(_uniform(build, x.shape, torch.float32).map(lambda u: u >= cast(rate, u.dtype), torch.bool))
    return _kept(build, x, mask, where(rate < 1, 1 / (1 - rate), 0)), mask


def _seed(build: Builder) -> Value:
    """A fresh int64 seed for `random_bits`."""
    if not build.seeds:
        limits, meta = torch.iinfo(torch.int64), Meta.dense([build.seeds_per_call], torch.int64)
        drawn = build.call(
            aten.randint.low, limits.min, limits.max, meta.shape, device=build.device, result=meta, role="host"
        )
        build.seeds = [load(drawn.buffer, [k]) for k in range(build.seeds_per_call)]
    seed, *build.seeds = build.seeds
    return seed
