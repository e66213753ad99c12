"""Linear interpolation in one to three dimensions. It and its gradient both gather, with the same weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

import millihenry.compiler.frontend.interpolation  # noqa: F401  (defines the operator)
from millihenry.compiler.frontend.builder import Builder
from millihenry.compiler.frontend.lowerings import lowers
from millihenry.compiler.frontend.lowerings.dtypes import working
from millihenry.compiler.frontend.lowerings.pooling import over_window
from millihenry.compiler.frontend.tensor import At, Tensor, scalar
from millihenry.ir.atoms import Index
from millihenry.ir.folds import simple
from millihenry.ir.index import Guard, floordiv, guard, maximum, minimum
from millihenry.ir.values import Value, apply


@dataclass(frozen=True)
class Samples:
    """Along one dimension of `size` pixels, sample `j` of `count` lies at `(step * j + start) / unit`."""

    size: int
    count: int
    step: int
    start: int
    unit: int
    taps = 2

    @staticmethod
    def of(size: int, count: int, aligned: bool) -> Samples:
        line = (size - 1, 0, count - 1) if aligned and size > 1 else (2 * size, size - count, 2 * count)
        return Samples(size, count, *(number // math.gcd(*line) for number in line))

    def position(self, j: Index) -> Index:
        return minimum(maximum(self.step * j + self.start, 0), (self.size - 1) * self.unit)

    def weight(self, j: Index, pixel: Index, dtype: torch.dtype) -> Value:
        distance = apply("abs", scalar(self.position(j) - pixel * self.unit, dtype))
        return apply("maximum", 1 - distance * (1 / self.unit), 0)

    def tap(self, j: Index, k: Index) -> tuple[Index, Guard]:
        pixel = floordiv(self.position(j), self.unit) + k
        return pixel, guard(self.size - 1 - pixel)


@dataclass(frozen=True)
class Nearby:
    """For each pixel, the samples that lie less than a pixel away."""

    samples: Samples

    @property
    def taps(self) -> int:
        return min(-(-2 * self.samples.unit // self.samples.step), self.samples.count)

    def weight(self, pixel: Index, j: Index, dtype: torch.dtype) -> Value:
        return self.samples.weight(j, pixel, dtype)

    def tap(self, pixel: Index, k: Index) -> tuple[Index, Guard]:
        step, start, unit, count = self.samples.step, self.samples.start, self.samples.unit, self.samples.count
        first = floordiv((pixel - 1) * unit - start, step) + 1
        j = k if self.taps == count else first + k
        return j, guard(j, count - 1 - j, j - first, (pixel + 1) * unit - 1 - step * j - start)


@lowers(torch.ops.millihenry.interpolate)
def interpolate(build: Builder, x: Tensor, sizes: Sequence[int], aligned: bool, is_gradient: bool) -> Tensor:
    windows: list[Samples | Nearby] = [
        Nearby(Samples.of(made, given, aligned)) if is_gradient else Samples.of(given, made, aligned)
        for given, made in zip(x.shape[2:], sizes, strict=True)
    ]
    dtype = working(x.dtype)

    def term(at: At, source: At, inside: Guard) -> list[Value]:
        weights = (window.weight(i, j, dtype) for window, i, j in zip(windows, at[2:], source[2:], strict=True))
        return [math.prod(weights, start=x.to(dtype).guarded(source, inside, 0))]

    add = simple("add", dtype)
    return Tensor(build.result.shape, dtype, lambda at: over_window(windows, at, add, functools.partial(term, at))[0])
