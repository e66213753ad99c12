"""`grid_sample` in two dimensions. Coordinates are at least float32, whatever the grid's dtype."""

import itertools
from dataclasses import dataclass

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Tensor, scalar
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.ir.index.atoms import Index
from millihenry.ir.values import Value, apply, cast, const, indirect, where

aten = torch.ops.aten

_BILINEAR, _NEAREST, _BICUBIC = _ZEROS, _BORDER, _REFLECTION = range(3)  # ATen's numbers
_SHARPNESS = -0.75  # of Keys' cubic kernel


@dataclass(frozen=True)
class Side:
    """One dimension of the image."""

    size: Index
    padding: int
    aligned: bool

    def position(self, coordinate: Value) -> Value:
        size = scalar(self.size, coordinate.dtype)
        return (coordinate + 1) * ((size - 1) / 2) if self.aligned else apply("fma", coordinate + 1, size / 2, -0.5)

    def padded(self, position: Value) -> Value:
        """Brought inside the image, unless there are zeros around it. NaN goes to the first pixel."""
        if self.padding == _ZEROS:
            return position
        last = scalar(self.size - 1, position.dtype)
        if self.padding == _REFLECTION:
            margin, period = (0.0, 2 * last) if self.aligned else (0.5, 2 * last + 2)
            phase = apply("fmod", abs(position + margin), period)
            position = apply("minimum", phase, period - phase) - margin
        return where(position > 0, apply("minimum", position, last), 0)

    def taps(self, coordinate: Value, mode: int) -> list[tuple[Value, Value]]:
        """Each pixel that a sample reads, and its weight."""
        position = self.position(coordinate) if mode == _BICUBIC else self.padded(self.position(coordinate))
        if mode == _NEAREST:
            return [(apply("round", position), const(1, position.dtype))]
        first = apply("floor", position)
        t = position - first
        if mode == _BILINEAR:
            return [(first, 1 - t), (first + 1, t)]
        near = [((_SHARPNESS + 2) * d - (_SHARPNESS + 3)) * d * d + 1 for d in (t, 1 - t)]
        far = [_SHARPNESS * d * (1 - d) * (1 - d) for d in (t, 1 - t)]
        return [(self.padded(first + k), weight) for k, weight in enumerate([far[0], *near, far[1]], -1)]

    def index(self, pixel: Value) -> tuple[Index, Value]:
        """And whether it is inside the image."""
        inside = (pixel >= 0) & (pixel < scalar(self.size, pixel.dtype))
        return indirect(cast(where(inside, pixel, 0), torch.int32), self.size), inside


@lowers(aten.grid_sampler_2d.default)
def grid_sample(build: Builder, x: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    if x.dtype != grid.dtype:
        return NotImplemented
    dtype = working(x.dtype)
    rows, columns = (Side(size, padding, aligned) for size in x.shape[2:])
    skips_outside = mode == _BILINEAR and build.device.type == "cuda"  # elsewhere a zero there takes a NaN weight

    def element(at: At) -> Value:
        across, down = (cast(grid[[at[0], *at[2:], k]], dtype) for k in (0, 1))
        total: Value = const(0, dtype)
        for (row, a), (column, b) in itertools.product(rows.taps(down, mode), columns.taps(across, mode)):
            (i, has_row), (j, has_column) = rows.index(row), columns.index(column)
            inside, value = has_row & has_column, cast(x[[*at[:2], i, j]], dtype)
            if skips_outside:
                total = where(inside, apply("fma", value, a * b, total), total)
            else:
                total = apply("fma", where(inside, value, 0), a * b, total)
        return total

    return Tensor(build.result.shape, dtype, element)
