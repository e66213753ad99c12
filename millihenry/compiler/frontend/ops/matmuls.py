"""Matrix products, as sums of products. A pass hands one back to cuBLAS unless ours is estimated to be faster."""

from collections.abc import Callable
from dataclasses import replace

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Meta, Scalar, Tensor, scalar
from millihenry.compiler.frontend.products.wide_bmm import wide_bmm
from millihenry.ir.contraction import as_dot, contracted
from millihenry.ir.index.arithmetic import loops
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.ops import HALVES
from millihenry.ir.values import Buffer, Projection, Value, apply, cast

aten = torch.ops.aten

Factor = Callable[[At, Axis], Value]  # of the result's index and the summed axis


def product(build: Builder, meta: Meta, length: Index, left: Factor, right: Factor) -> Tensor | None:
    """In the dtype that it is added up in. None if the library is to compute it."""
    settings, k = build.settings, Axis("k", length)

    def element(at: At, rounded: Callable[[Value], Value] = lambda x: x) -> Value:
        return contracted(k, rounded(left(at, k)), rounded(right(at, k)))

    dtype = left(axes := loops(meta.shape), k).dtype
    if not settings.generates_products:
        return None
    if dtype not in (*HALVES, torch.float32) and (dtype, meta.dtype) != (torch.int8, torch.int32):
        return None
    sample = element(axes)
    if dtype == torch.float32 and isinstance(sample, Projection) and (settings.batch_invariant or as_dot(sample.fold)):
        if build.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return Tensor(meta.shape, dtype, lambda at: element(at, lambda x: apply("tf32", x)))
        if settings.contractions == "auto" and not settings.batch_invariant:  # without tensor cores, ours is the slower
            return None
    return Tensor(meta.shape, sample.dtype, element)


def laid_out(build: Builder, x: Tensor, strides: At | None = None) -> Tensor:
    """In memory as the library would be given it, in case it is."""
    if build.settings.contractions == "library":
        return x
    if build.settings.batch_invariant and 0 in (x.strides or ())[-2:]:  # a dot's factors must vary along its sum
        return build.store(x)
    held = build.require(x, strides)
    if isinstance(held, Buffer):
        return Tensor.of(held)
    return x if held.buffer is x.buffer else Tensor.of(held.buffer).broadcast(x.shape)


def stored(build: Builder, x: Tensor, meta: Meta) -> Tensor:
    result = build.store(x.to(meta.dtype))
    build.pin(build.buffer(result), meta.strides)
    return replace(result, strides=meta.strides)


def _multiplied(build: Builder, a: Tensor, b: Tensor) -> Tensor | None:
    """Matrices, vectors, or batches of matrices."""
    a, b, batch = laid_out(build, a), laid_out(build, b), max(a.ndim - 2, 0)
    rows = max(a.ndim - 1, 0)
    factors: tuple[Factor, Factor] = lambda at, k: a[*at[:rows], k], lambda at, k: b[*at[:batch], k, *at[rows:]]
    return product(build, build.result, a.shape[-1], *factors)


@lowers(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten._int_mm.default, wide_bmm)
def matmul(build: Builder, a: Tensor, b: Tensor) -> Tensor:
    result = _multiplied(build, a, b)
    return NotImplemented if result is None else stored(build, result, build.result)


@lowers(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def add_matmul(build: Builder, bias: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    """Rounded once. A `beta` of zero ignores the bias, NaN included."""
    are_numbers = all(isinstance(x, int | float) for x in (alpha, beta))
    if not are_numbers or alpha == 0 or (result := _multiplied(build, a, b)) is None:
        return NotImplemented
    added, wide = laid_out(build, bias).broadcast(result.shape), result.dtype

    def element(at: At) -> Value:
        scaled = result[at] * scalar(alpha, wide)
        return scaled if beta == 0 else scaled + cast(added[at], wide) * scalar(beta, wide)

    return stored(build, Tensor(result.shape, wide, element), build.result)
