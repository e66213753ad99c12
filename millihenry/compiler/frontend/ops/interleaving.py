"""The levels of a generic scan. Each is its first element, then those of the level below and its own in turn.

Ordinarily that is a gather, into which the combine function's last steps fuse. Where the function ends in a matrix
product, every level is instead a strided view of the final result, and the library writes straight into it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

import millihenry.compiler.frontend.scans.tree  # noqa: F401  (defines the operator)
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Tensor
from millihenry.ir.index.arithmetic import dense_strides, floordiv, guard, linearise, loops, mod, normal, prod
from millihenry.ir.index.atoms import Index
from millihenry.ir.index.ranges import at_most
from millihenry.ir.program import Call, Store, View
from millihenry.ir.values import Buffer, Value

aten, interleave = torch.ops.aten, torch.ops.millihenry.interleave.default


@dataclass(frozen=True)
class Level:
    x: Tensor
    odds: Tensor
    product: Call  # whose result is the even elements; its operands are all views
    reads_in_place: bool  # it alone needs `odds`, and can read them wherever each element is whole


@lowers(interleave)
def interleaved(build: Builder, x: Tensor, odds: Tensor, evens: Tensor) -> Tensor:
    node: Any = build.node
    levels: list[Level] = []
    below = node.args[1].meta.pop("levels", [])
    if build.inference and (level := _level(build, x, odds, evens)) is not None:  # a backward would keep each level
        levels = [level, *below] if level.reads_in_place else [level]
    if any(user.target is interleave and user.args[1] is node for user in node.users):
        node.meta["levels"] = levels
    elif levels:
        return _in_place(build, levels)

    def element(at: At) -> Value:
        step, *inner = at
        is_odd, half = mod(step, 2), floordiv(step, 2)
        even = evens.guarded([half - 1, *inner], guard(-is_odd, step - 2), x.guarded([0, *inner], guard(-step)))
        return odds.guarded([half, *inner], guard(is_odd - 1), even)

    return Tensor(x.shape, x.dtype, element)


def _level(build: Builder, x: Tensor, odds: Tensor, evens: Tensor) -> Level | None:
    product = next((s for s in reversed(build.body) if isinstance(s, Call) and s.results is evens.buffer), None)
    if product is None or product.target != "aten.bmm.default":
        return None
    result, row = product.results, prod(x.shape[1:])
    if (result.shape[0], prod(result.shape[1:])) != (evens.shape[0], row) or any(_readers(build, result)):
        return None
    if build.strided(evens, dense_strides(evens.shape)) is None or build.strides[result] != dense_strides(result.shape):
        return None
    operands = [View(b, b.shape, build.strides[b], 0) if isinstance(b, Buffer) else b for b in product.args]
    by_element = all(_is_by_element(view, row) for view in operands if view.buffer is odds.buffer)
    is_alone = odds.whole and _readers(build, odds.buffer) == [product]
    return Level(x, odds, replace(product, args=tuple(operands)), by_element and is_alone)


def _is_by_element(view: View, row: Index) -> bool:
    """Whether the view's slices lie in successive runs of `row` elements."""
    last = view.offset + linearise([size - 1 for size in view.shape[1:]], view.strides[1:])
    return (view.shape[0] == 1 or view.strides[0] == row) and at_most(last + 1, row)


def _readers(build: Builder, buffer: Buffer | None) -> list[object]:
    return [statement for statement in build.body if buffer in statement.reads]


def _in_place(build: Builder, levels: Sequence[Level]) -> Tensor:
    """Element `i` of level `k` is element `2**k * (i + 1) - 1` of the result. The levels' own buffers go unused."""
    shape, dtype, lowest = levels[0].x.shape, levels[0].x.dtype, levels[-1]
    row = prod(shape[1:])

    def version() -> Buffer:
        buffer = build.new_buffer(shape, dtype)
        build.pin(buffer, dense_strides(shape))
        return buffer

    def spread(view: View, buffer: Buffer, first: int, step: int) -> View:
        return View(buffer, view.shape, (normal(step * row), *view.strides[1:]), normal(view.offset + first * row))

    step, *inner = axes = loops(lowest.odds.shape)
    start, result = version(), version()
    build.nest(Store(start, axes, (normal(2 ** len(levels) * (step + 1) - 1), *inner), lowest.odds[axes]))
    firsts = [level.x[[0, *inner]] for level in levels]
    build.nest(*(Store(result, axes[1:], (2**k - 1, *inner), first, base=start) for k, first in enumerate(firsts)))
    for k, level in reversed(list(enumerate(levels))):
        base, result, step, evens = result, version(), 2 ** (k + 1), level.product.results
        moves = level is not lowest
        operands = [
            spread(view, result, step - 1, step) if moves and view.buffer is level.odds.buffer else view
            for view in level.product.args
        ]
        out = spread(View(evens, evens.shape, build.strides[evens], 0), result, 3 * 2**k - 1, step)
        build.call(aten.bmm.out, *operands, out=out, result=None, bases=[(result, base)])
    return Tensor.of(result)
