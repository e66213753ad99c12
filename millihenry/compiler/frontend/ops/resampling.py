"""Nearest and linear interpolation in one to three dimensions. They and their gradients all gather."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import torch

import millihenry.compiler.frontend.decompositions.interpolation  # noqa: F401  (defines the operator)
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Tensor, scalar
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.compiler.frontend.ops.pooling import over_window
from millihenry.ir.folds import simple
from millihenry.ir.index.arithmetic import Guard, ceildiv, equal, floordiv, guard, maximum, minimum
from millihenry.ir.index.atoms import Index
from millihenry.ir.values import Value, apply, cast, const, holds, indirect, where


@dataclass(frozen=True)
class Samples:
    """Along one dimension of `size` pixels, sample `j` of `count` lies at `(step * j + start) / unit`."""

    size: Index
    count: Index
    scale: float  # 0 for the ratio of the sizes
    step: Index
    start: Index
    unit: Index
    taps = 2

    @staticmethod
    def of(size: Index, count: Index, aligned: bool, scale: float, centred: bool) -> Samples:
        samples, pixels = Fraction(scale).limit_denominator(2**26).as_integer_ratio() if scale else (count, size)
        line = 2 * pixels, (pixels if centred else 0) - samples, 2 * samples
        if aligned and size != 1:
            line = size - 1, 0, maximum(count - 1, 1)
        if all(type(number) is int for number in line):
            return Samples(size, count, scale, *(number // math.gcd(*line) for number in line))
        return Samples(size, count, scale, *line)

    def position(self, j: Index) -> Index:
        return maximum(self.step * j + self.start, 0)

    def weight(self, position: Index, pixel: Index, dtype: torch.dtype) -> Value:
        distance = apply("abs", scalar(position - pixel * self.unit, dtype))
        return apply("maximum", 1 - distance * (1 / scalar(self.unit, dtype)), 0)

    def tap(self, j: Index, k: Index) -> tuple[Index, Guard]:
        """The second may lie past the last pixel."""
        return floordiv(self.position(j), self.unit) + k, ()

    def nearest(self, j: Index, offset: float) -> Value:
        """In eager's float32 arithmetic, whose rounding picks the pixel."""
        size, count, j = (scalar(number, torch.float32) for number in (self.size, self.count, j))
        ratio = const(1 / self.scale, torch.float32) if self.scale else size / count
        pixel = cast((j + offset if offset else j) * ratio, torch.int64)
        return apply("minimum", pixel, scalar(self.size - 1, torch.int64))

    def claims(self, pixel: Index, j: Index, offset: float) -> Value:
        """Whether eager on CUDA gives sample `j`'s gradient to `pixel`, which need not be the one that it read."""
        size, count, pixel, j = (scalar(number, torch.float32) for number in (self.size, self.count, pixel, j))
        ratio = const(self.scale, torch.float32) if self.scale else count / size
        return (j >= apply("fma", pixel, ratio, -offset)) & (j < apply("fma", pixel + 1, ratio, -offset))


@dataclass(frozen=True)
class Nearby:
    """For each pixel, the samples that lie less than a pixel away."""

    samples: Samples

    @property
    def spacing(self) -> Index:
        """With aligned corners, the step is 0 if there turns out to be one pixel."""
        return maximum(self.samples.step, 1)

    @property
    def taps(self) -> Index:
        return minimum(ceildiv(2 * self.samples.unit, self.spacing), self.samples.count)

    def tap(self, pixel: Index, k: Index) -> tuple[Index, Guard]:
        step, start, unit, count = self.samples.step, self.samples.start, self.samples.unit, self.samples.count
        first = floordiv((pixel - 1) * unit - start, self.spacing) + 1
        j = k if self.taps == count else (first if type(self.taps) is int else maximum(first, 0)) + k
        return j, guard(j, count - 1 - j, j - first, (pixel + 1) * unit - 1 - step * j - start)


@lowers(torch.ops.millihenry.interpolate)
def interpolate(
    build: Builder, x: Tensor, sizes: At, mode: str, aligned: bool, scales: list[float], _: object, is_gradient: bool
) -> Tensor:
    if not x.dtype.is_floating_point and x.dtype != torch.uint8:
        return NotImplemented
    pixels, counts = (sizes, x.shape[2:]) if is_gradient else (x.shape[2:], sizes)
    lines = [
        Samples.of(n, m, aligned, scale, mode != "nearest") for n, m, scale in zip(pixels, counts, scales, strict=True)
    ]
    offset = 0.5 * (mode == "nearest-exact")
    if is_gradient:
        return _gradient(build, x.to(working(x.dtype)), lines, None if mode == "linear" else offset)
    if mode == "linear":
        return _linear(build, x.to(working(x.dtype)), lines)

    def source(at: At) -> list[Index]:
        return [*at[:2], *(indirect(line.nearest(j, offset), line.size) for line, j in zip(lines, at[2:], strict=True))]

    return Tensor(build.result.shape, x.dtype, lambda at: x[source(at)])


def _linear(build: Builder, x: Tensor, lines: Sequence[Samples]) -> Tensor:
    """A pixel that is not finite spreads even with a weight of zero, except where eager sees that a size is kept."""
    is_cpu = build.device.type == "cpu"

    def pixel(line: Samples, j: Index, tap: Index) -> Index:
        change = maximum(line.size - line.count, line.count - line.size)
        return minimum(tap, line.size - 1, *[j + change * line.size] * is_cpu)

    def term(at: At, taps: At, inside: Guard) -> list[Value]:
        along = list(zip(lines, at[2:], taps[2:], strict=True))
        weights = (line.weight(line.position(j), tap, x.dtype) for line, j, tap in along)
        return [math.prod(weights, start=x[[*at[:2], *(pixel(*each) for each in along)]])]

    def element(at: At) -> Value:
        (total,) = over_window(lines, at, simple("add", x.dtype), functools.partial(term, at))
        kept = guard(*(condition for line in lines for condition in equal(line.size, line.count)))
        return total if is_cpu else where(holds(kept), x.guarded(at, kept), total)

    return Tensor(build.result.shape, x.dtype, element)


def _gradient(build: Builder, grad: Tensor, lines: Sequence[Samples], offset: float | None) -> Tensor:
    """Of nearest interpolation if there is an `offset`, and otherwise of linear."""

    def share(value: Value, line: Samples, pixel: Index, j: Index) -> Value:
        if offset is None:
            return value * line.weight(minimum(line.position(j), (line.size - 1) * line.unit), pixel, value.dtype)
        if build.device.type == "cpu":
            return where(apply("eq", line.nearest(j, offset), scalar(pixel, torch.int64)), value, 0)
        return where(line.claims(pixel, j, offset), value, 0)

    def term(at: At, source: At, inside: Guard) -> list[Value]:
        value = grad.guarded(source, inside, 0)
        for each in zip(lines, at[2:], source[2:], strict=True):
            value = share(value, *each)
        return [value]

    windows, add = list(map(Nearby, lines)), simple("add", grad.dtype)
    shape = build.result.shape
    return Tensor(shape, grad.dtype, lambda at: over_window(windows, at, add, functools.partial(term, at))[0])
