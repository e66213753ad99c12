"""Max and average pooling in one to three dimensions. Gradients gather from the windows that cover each element."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Tensor, scalar
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.compiler.frontend.ops.pointwise import is_nan
from millihenry.ir.folds import arg_extreme, combined, reduce, simple
from millihenry.ir.index.arithmetic import (
    Guard,
    between,
    ceildiv,
    dense_strides,
    exact_quotient,
    floordiv,
    guard,
    linearise,
    maximum,
    minimum,
    prod,
    unflatten,
)
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.values import Combiner, Value, apply, cast, holds, index_value, where

aten = torch.ops.aten

_MOST_UNROLLED = 16


class Window(Protocol):
    """Along one dimension: where each tap of the window at `i` lies, and the guard under which there is such a tap."""

    @property
    def taps(self) -> Index: ...

    def tap(self, i: Index, k: Index, /) -> tuple[Index, Guard]: ...


@dataclass(frozen=True)
class Sliding:
    """Evenly spaced windows along one dimension."""

    size: Index
    pooled: Index
    taps: Index
    stride: Index
    padding: Index
    dilation: Index = 1
    counts_padding: bool = True

    def tap(self, window: Index, k: Index) -> tuple[Index, Guard]:
        i = window * self.stride - self.padding + k * self.dilation
        return i, between(0, i, self.size)

    def length(self, window: Index) -> Index:
        start, margin = window * self.stride - self.padding, self.padding if self.counts_padding else 0
        return minimum(start + self.taps, self.size + margin) - maximum(start, -margin)

    def transposed(self) -> Covering:
        return Covering(self)


@dataclass(frozen=True)
class Covering:
    """For each element, the sliding windows that span it."""

    windows: Sliding

    @property
    def span(self) -> Index:
        return (self.windows.taps - 1) * self.windows.dilation + 1

    @property
    def taps(self) -> Index:
        return ceildiv(self.span, self.windows.stride)

    def tap(self, i: Index, k: Index) -> tuple[Index, Guard]:
        stride, padded = self.windows.stride, i + self.windows.padding
        window = floordiv(padded, stride) - k
        return window, guard(*between(0, window, self.windows.pooled), window * stride + self.span - 1 - padded)


@dataclass(frozen=True)
class Adaptive:
    """`pooled` windows that share out one dimension."""

    size: Index
    pooled: Index

    @property
    def taps(self) -> Index:
        even = exact_quotient(self.size, self.pooled)
        return minimum(ceildiv(self.size, self.pooled) + 1, self.size) if even is None else even

    def start(self, window: Index) -> Index:
        return floordiv(window * self.size, self.pooled)

    def length(self, window: Index) -> Index:
        return ceildiv((window + 1) * self.size, self.pooled) - self.start(window)

    def tap(self, window: Index, k: Index) -> tuple[Index, Guard]:
        return self.start(window) + k, guard(self.length(window) - 1 - k)

    def transposed(self) -> Adaptive:
        return Adaptive(self.pooled, self.size)


Windows: TypeAlias = Sequence[Sliding | Adaptive]  # one for each of the last dimensions


def over_window(
    windows: Sequence[Window], at: At, combine: Combiner, read: Callable[[At, Guard], list[Value]]
) -> list[Value]:
    """Combines `read(index, guard)` over the taps of the window at `at`."""
    batch, counts = at[: -len(windows)], [window.taps for window in windows]

    def operands(taps: Sequence[Index]) -> list[Value]:
        found = [window.tap(i, k) for window, i, k in zip(windows, at[len(batch) :], taps, strict=True)]
        return read((*batch, *(i for i, _ in found)), guard(*(c for _, conditions in found for c in conditions)))

    axis = Axis("r", prod(counts))
    if type(axis.extent) is int and 0 < axis.extent <= _MOST_UNROLLED:
        each = map(operands, itertools.product(*map(range, counts)))
        return functools.reduce(functools.partial(combined, combine), each)
    return reduce(combine, axis, operands(unflatten(axis, counts)))


def _in_plane(at: At, windows: Windows) -> Value:
    """The flat position that max pooling reports."""
    return index_value(linearise(at[-len(windows) :], dense_strides([window.size for window in windows])))


def _max_pool(x: Tensor, shape: At, windows: Windows) -> tuple[Tensor, Tensor]:
    dtype = working(x.dtype)
    largest = simple("maximum", dtype)
    assert largest.identity is not None
    wide, lowest = x.to(dtype), largest.identity[0]

    def value(at: At, inside: Guard) -> list[Value]:
        return [wide.guarded(at, inside, lowest)]

    def candidate(at: At, inside: Guard) -> list[Value]:
        (item,), position = value(at, inside), _in_plane(at, windows)
        rank = where(is_nan(item), -position, position)  # eager takes the first of equal numbers, but the last NaN
        return [item, where(holds(inside), rank, torch.iinfo(torch.int64).max)]

    def position(at: At) -> Value:
        return apply("abs", over_window(windows, at, arg_extreme(dtype, True), candidate)[1])

    values = Tensor(shape, dtype, lambda at: over_window(windows, at, largest, value)[0])
    return values, Tensor(shape, torch.int64, position)


def _window_sums(x: Tensor, shape: At, windows: Sequence[Window]) -> Tensor:
    add = simple("add", x.dtype)
    return Tensor(shape, x.dtype, lambda at: over_window(windows, at, add, lambda i, g: [x.guarded(i, g, 0)])[0])


def _averaged(x: Tensor, windows: Windows, divisor: Index | None) -> Tensor:
    """Each element divided by the size of its window."""

    def element(at: At) -> Value:
        count = divisor or prod(window.length(i) for window, i in zip(windows, at[-len(windows) :], strict=True))
        return apply("div" if x.dtype.is_floating_point else "truncdiv", x[at], scalar(count, x.dtype))

    return Tensor(x.shape, x.dtype, element)


def _average_pool(x: Tensor, shape: At, windows: Windows, divisor: Index | None = None) -> Tensor:
    return _averaged(_window_sums(x.to(working(x.dtype)), shape, windows), windows, divisor)


def _average_pool_backward(grad: Tensor, shape: At, windows: Windows, divisor: Index | None = None) -> Tensor:
    shares = _averaged(grad.to(working(grad.dtype)), windows, divisor)
    return _window_sums(shares, shape, [window.transposed() for window in windows])


def _max_pool_backward(grad: Tensor, positions: Tensor, shape: At, windows: Windows) -> Tensor:
    dtype, covering = working(grad.dtype), [window.transposed() for window in windows]

    def element(at: At) -> Value:
        def share(window: At, inside: Guard) -> list[Value]:
            chosen = holds(inside) & apply("eq", positions.guarded(window, inside), _in_plane(at, windows))
            return [where(chosen, cast(grad.guarded(window, inside), dtype), 0)]

        return over_window(covering, at, simple("add", dtype), share)[0]

    return Tensor(shape, dtype, element)


def _sliding(rank: int, x: Tensor, pooled: At, kernel: At, stride: At, *others: At, **kwargs: Any) -> Windows:
    """No stride means the kernel's size, and a single number serves every dimension."""
    settings = [tuple(setting) * (rank // len(setting)) for setting in (kernel, stride or kernel, *others)]
    return [Sliding(*fields, **kwargs) for fields in zip(x.shape[-rank:], pooled[-rank:], *settings, strict=True)]


def _adaptive(rank: int, x: Tensor, pooled: At) -> Windows:
    return [Adaptive(*sizes) for sizes in zip(x.shape[-rank:], pooled[-rank:], strict=True)]


def _register(rank: int) -> None:
    """One-dimensional pooling reaches the compiler as two-dimensional."""

    @lowers(getattr(aten, f"max_pool{rank}d_with_indices"))
    def max_pool(build: Builder, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        shape = build.result[0].shape
        return _max_pool(x, shape, _sliding(rank, x, shape, *settings[:4]))

    @lowers(getattr(aten, f"max_pool{rank}d_with_indices_backward"))
    def max_pool_backward(build: Builder, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return _max_pool_backward(grad, settings[-1], x.shape, _sliding(rank, x, grad.shape, *settings[:4]))

    @lowers(getattr(aten, f"avg_pool{rank}d"))
    def average_pool(build: Builder, x: Tensor, *settings: Any) -> Tensor:
        shape, (counts_padding, divisor) = build.result.shape, settings[-2:]
        if divisor == 0:  # eager refuses it
            return NotImplemented
        return _average_pool(x, shape, _sliding(rank, x, shape, *settings[:3], counts_padding=counts_padding), divisor)

    @lowers(getattr(aten, f"avg_pool{rank}d_backward"))
    def average_pool_backward(build: Builder, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        windows = _sliding(rank, x, grad.shape, *settings[:3], counts_padding=settings[-2])
        return _average_pool_backward(grad, x.shape, windows, settings[-1])

    @lowers(getattr(aten, f"adaptive_max_pool{rank}d"))
    def adaptive_max_pool(build: Builder, x: Tensor, pooled: At) -> tuple[Tensor, Tensor]:
        return _max_pool(x, build.result[0].shape, _adaptive(rank, x, build.result[0].shape))

    @lowers(getattr(aten, f"adaptive_max_pool{rank}d_backward"))
    def adaptive_max_pool_backward(build: Builder, grad: Tensor, x: Tensor, positions: Tensor) -> Tensor:
        return _max_pool_backward(grad, positions, x.shape, _adaptive(rank, x, grad.shape))

    @lowers(getattr(aten, f"_adaptive_avg_pool{rank}d"))
    def adaptive_average_pool(build: Builder, x: Tensor, pooled: At) -> Tensor:
        return _average_pool(x, build.result.shape, _adaptive(rank, x, build.result.shape))

    @lowers(getattr(aten, f"_adaptive_avg_pool{rank}d_backward"))
    def adaptive_average_pool_backward(build: Builder, grad: Tensor, x: Tensor) -> Tensor:
        return _average_pool_backward(grad, x.shape, _adaptive(rank, x, grad.shape))


_register(2)
_register(3)
