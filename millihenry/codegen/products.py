"""Picks out the matrix products that are so small that calling them through PyTorch would take most of their time."""

from __future__ import annotations

import math

from millihenry.ir.ops import HALVES
from millihenry.ir.program import Call, Program, View, sizes_in
from millihenry.ir.values import Buffer

MOST_WORK = 2**33  # multiplications
ALIGNMENT = 8  # elements


def small_product(call: Call, program: Program) -> tuple[str, list[Buffer]] | None:
    """The host's expression for a `runtime.products.Product`, and the buffers to run it on."""
    result = call.results
    if call.target not in ("aten.mm.default", "aten.addmm.default") or call.kwargs or not isinstance(result, Buffer):
        return None
    *biases, a, b = views = [
        x if isinstance(x, View) else View(x, x.shape, program.strides_of(x), 0) for x in call.args
    ]
    if result.dtype not in HALVES or result.place or sizes_in(tuple((x.shape, x.strides, x.offset) for x in views)):
        return None
    columns = b.shape[1]
    if (
        not 0 < math.prod(a.shape) * columns <= MOST_WORK
        or not all(map(_has_aligned_rows, (a, b, View(result, result.shape, (columns, 1), 0))))
        or program.strides_of(result) != (columns, 1)
        or any((x.shape, x.strides, x.offset) != ((columns,), (1,), 0) for x in biases)
    ):
        return None
    left, right = ((x.shape, x.strides, x.offset) for x in (a, b))
    return f"product({result.dtype}, {left}, {right}, {bool(biases)})", [x.buffer for x in (a, b, *biases)]


def _has_aligned_rows(x: View) -> bool:
    """Or columns, if those are what is contiguous."""
    return any(
        x.strides[inner] == 1 and x.strides[1 - inner] >= x.shape[inner] and x.strides[1 - inner] % ALIGNMENT == 0
        for inner in (0, 1)
    )
