"""Convolutions whose sums are too short for tensor cores, such as depthwise ones, with each term spelled out.

A convolution takes a `fine` image to a `coarse` one, and its transpose goes back. Each is the other's input gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.tensor import At, Tensor
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.compiler.frontend.ops.pooling import Sliding
from millihenry.compiler.frontend.products.convolutions import MOST_CHEAP_TERMS
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import (
    Guard,
    between,
    ceildiv,
    floordiv,
    guard,
    loops,
    maximum,
    mod,
    normal,
    prod,
    unflatten,
)
from millihenry.ir.index.atoms import Axis, Index, estimate, varies
from millihenry.ir.index.ranges import at_most
from millihenry.ir.program import Nest, Store
from millihenry.ir.values import Buffer, Load, Value, apply, cast, const, holds, where

LEAST_PIXELS = 256  # of an image, beside which its own sums are few
ROUNDED = 4  # a length that padding has made odd goes up to a multiple of this, so that its loop can be unrolled

Tap = tuple[Index, Index, Guard]  # along one dimension: in the image, in the window, and whether there is such a tap


@dataclass(frozen=True)
class Convolution:
    fine: At  # the shapes
    coarse: At
    weight: At
    groups: int
    windows: list[Sliding]
    by_image: bool = False  # the parameters' gradients are summed over each image first

    @staticmethod
    def of(fine: At, coarse: At, weight: At, groups: int, *settings: At) -> Convolution:
        """The settings are the stride, the padding and the dilation. A single number serves every dimension."""
        full = (tuple(each) * ((len(fine) - 2) // len(each)) for each in settings)
        windows = [Sliding(*each) for each in zip(fine[2:], coarse[2:], weight[2:], *full, strict=True)]
        return Convolution(fine, coarse, weight, groups, windows)

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        def terms(number: Index, filter: Index, *pixel: Index) -> Iterator[tuple[Value, Value]]:
            for member, (position, tap, inside) in itertools.product(range(self.weight[1]), self._under(pixel)):
                channel = self._first_channel(filter) + member
                yield _or_zero(x, (number, channel, *position), inside), weight[filter, member, *tap]

        return Tensor(self.coarse, working(x.dtype), lambda at: _sum_of_products(terms(*at)))

    def transposed(self, y: Tensor, weight: Tensor) -> Tensor:
        filters, channels = self.weight[0] // self.groups, self.weight[1]

        def terms(number: Index, channel: Index, *pixel: Index) -> Iterator[tuple[Value, Value]]:
            for member, (position, tap, inside) in itertools.product(range(filters), self._over(pixel)):
                filter = normal(floordiv(channel, channels) * filters + member)
                is_tap = guard(*(n - 1 - k for k, n in zip(tap, self.weight[2:], strict=True)))
                factor = _or_zero(weight, (filter, mod(channel, channels), *tap), is_tap)
                yield _or_zero(y, (number, filter, *position), guard(*inside, *is_tap)), factor

        return Tensor(self.fine, working(y.dtype), lambda at: _sum_of_products(terms(*at)))

    def for_gradient(self, build: Builder, y: Tensor, is_recomputed: bool) -> tuple[Convolution, Tensor]:
        """The convolution whose result has the gradient y, and that gradient, without any margins of zeros.

        `is_recomputed` says that the backward convolves x again, as y's producer then probably does.
        """
        y, starts = _without_margins(build, y)
        pairs = zip(self.windows, y.shape[2:], starts, strict=True)
        windows = [replace(w, pooled=n, padding=normal(w.padding - start * w.stride)) for w, n, start in pairs]
        is_short = prod(self.weight[1:]) <= MOST_CHEAP_TERMS  # or one kernel would have too many sums and loads
        by_image = is_recomputed and is_short and estimate(prod(y.shape[2:])) >= LEAST_PIXELS
        return replace(self, coarse=y.shape, windows=windows, by_image=by_image), y

    def weight_gradient(self, build: Builder, x: Tensor, y: Tensor) -> Tensor:
        """A sum for each tap, so that they share their loads.

        Without strides they run over x. Only y is then read at shifts, as for x's gradient, so x need not be in memory.
        But `by_image` they run over y, to share the kernel that makes it, which reads x at the same shifts.
        """
        (along, number, pixel), wide = self._pixels(), working(x.dtype)
        *images, filter, member = axes = (*self._images, *loops(self.weight[:2]))
        shape = (*(axis.extent for axis in images), *self.weight)
        result, stores = build.new_buffer(shape, wide if images else x.dtype), []
        channel = self._first_channel(filter) + member
        for position, tap, _ in self._over(pixel) if self._runs_over_x else self._under(pixel):
            in_x, in_y = (pixel, position) if self._runs_over_x else (position, pixel)
            factors = _padded(x, number, channel, in_x), _padded(y, number, filter, in_y)
            total = reduce_by("add", along, cast(factors[0], wide) * cast(factors[1], wide))
            stores.append(Store(result, axes, (*axes, *tap), cast(total, result.dtype)))
        build.nest(*stores)
        return _summed(Tensor.of(result)) if images else Tensor.of(result)

    def bias_gradient(self, build: Builder, y: Tensor) -> Tensor:
        """Along the same axis as the weights' gradient, whose kernel it can then share."""
        (along, number, pixel), wide = self._pixels(), working(y.dtype)

        def total(at: At) -> Value:
            return reduce_by("add", along, cast(_padded(y, at[0] if self.by_image else number, at[-1], pixel), wide))

        if self.by_image:
            return _summed(build.store(Tensor(y.shape[:2], wide, total)))
        return Tensor(y.shape[1:2], wide, total)

    @property
    def _runs_over_x(self) -> bool:
        return not self.by_image and all(window.stride == 1 for window in self.windows)

    @property
    def _images(self) -> tuple[Axis, ...]:
        return (Axis("image", self.fine[0]),) * self.by_image

    def _pixels(self) -> tuple[Axis, Index, At]:
        """An axis through the pixels that the sums run over, with its image and its pixel."""
        sizes = list(self.coarse[2:])
        for dim, size in enumerate(self.fine[2:] if self._runs_over_x else ()):
            sizes[dim] = size if at_most(sizes[dim], size) else ceildiv(maximum(sizes[dim], size), ROUNDED) * ROUNDED
        sizes = sizes if self.by_image else [self.fine[0], *sizes]
        along = Axis("r", prod(sizes))
        number, *pixel = [*self._images] + [*unflatten(along, sizes)]
        return along, number, tuple(pixel)

    def _first_channel(self, filter: Index) -> Index:
        return floordiv(filter, self.weight[0] // self.groups) * self.weight[1]

    def _under(self, pixel: Sequence[Index]) -> list[tuple[At, At, Guard]]:
        """The taps of one pixel's window."""
        pairs = zip(self.windows, pixel, strict=True)
        return _crossed([(w.tap(i, k)[0], k, w.tap(i, k)[1]) for k in range(w.taps)] for w, i in pairs)

    def _over(self, pixel: Sequence[Index]) -> list[tuple[At, At, Guard]]:
        """The taps that may lie on one pixel."""
        return _crossed(_covering(window, i) for window, i in zip(self.windows, pixel, strict=True))


def _without_margins(build: Builder, y: Tensor) -> tuple[Tensor, At]:
    """If the images were written into zeros, as a slice's gradient is: what was written, and at which pixel."""

    def writer(buffer: Buffer | None) -> Store | None:
        found = next((each for each in reversed(build.body) if buffer in each.writes), None)
        return found.stores[0] if isinstance(found, Nest) and len(found.effects) == 1 else None

    store, whole = writer(y.buffer) if y.whole else None, (y, (0,) * (y.ndim - 2))
    if not store or not store.base or len(store.axes) != y.ndim or store.guard or store.combine:
        return whole
    starts = tuple(normal(index - axis) for index, axis in zip(store.index, store.axes, strict=True))
    shape, fill = tuple(axis.extent for axis in store.axes), writer(store.base)
    is_block = (*shape[:2], *starts[:2]) == (*y.shape[:2], 0, 0) and not any(map(varies, (*starts, *shape)))
    in_zeros = fill is not None and fill.base is None and fill.value is const(0, y.dtype)
    if not (is_block and in_zeros and isinstance(store.value, Load)):
        return whole
    return Tensor.over(store.axes, store.value), starts[2:]


def _summed(x: Tensor) -> Tensor:
    """Along its first dimension."""
    each = Axis("r", x.shape[0])
    return Tensor(x.shape[1:], x.dtype, lambda at: reduce_by("add", each, x[each, *at]))


def _covering(window: Sliding, i: Index) -> Iterator[Tap]:
    """The windows that may have a tap at `i`. Without dilation, only every `stride`th tap can be there."""
    padded, stride = i + window.padding, window.stride
    if window.dilation == 1:
        for step in range(-(-window.taps // stride)):
            at = normal(floordiv(padded, stride) - step)
            yield at, normal(mod(padded, stride) + step * stride), between(0, at, window.pooled)
        return
    for k in range(window.taps):
        at = floordiv(start := padded - k * window.dilation, stride)
        yield at, k, guard(*between(0, at, window.pooled), -mod(start, stride))


def _crossed(dimensions: Iterable[Iterable[Tap]]) -> list[tuple[At, At, Guard]]:
    each = (zip(*taps, strict=True) for taps in itertools.product(*dimensions))
    return [(position, tap, guard(*itertools.chain(*guards))) for position, tap, guards in each]


def _padded(x: Tensor, number: Index, channel: Index, pixel: At) -> Value:
    inside = (condition for i, size in zip(pixel, x.shape[2:], strict=True) for condition in between(0, i, size))
    return _or_zero(x, (number, channel, *pixel), guard(*inside))


def _or_zero(x: Tensor, at: At, inside: Guard) -> Value:
    value = x.guarded(at, inside)
    return value if isinstance(value, Load) and {*inside} <= {*value.guard} else where(holds(inside), value, 0)


def _sum_of_products(terms: Iterable[tuple[Value, Value]]) -> Value:
    (a, b), *others = ([cast(x, working(x.dtype)) for x in pair] for pair in terms)
    total = a * b
    for a, b in others:
        total = apply("fma", a, b, total)
    return total
