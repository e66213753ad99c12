"""`as_strided` and its scatter.

In a dense buffer, an address names one element, whose coordinates are the address's digits. So the view is an index
map, and where ranges remove the divisions it was a slice. A storage with gaps, or one that is not ours and may hold
more than its tensor shows, is left to PyTorch, whose view of it costs no copy.
"""

from collections.abc import Sequence

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.calls import call_on_storage
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.strided import dense_order
from millihenry.compiler.frontend.lower.tensor import At, Meta, Tensor
from millihenry.compiler.frontend.ops.views import Source, scattered
from millihenry.ir.index.arithmetic import guard, linearise, maximum, unflatten
from millihenry.ir.index.atoms import Index

aten = torch.ops.aten


def addressing(shape: At, layout: At, strides: Sequence[Index], start: Index) -> Source | None:
    """From a view's index to that of its base, which has `shape` and the strides `layout`, if those are dense."""
    order = dense_order(shape, layout)
    if order is None:
        return None

    def source(at: At) -> list[Index]:
        digits = unflatten(start + linearise(at, strides), [shape[dim] for dim in order])
        return [digits[order.index(dim)] for dim in range(len(shape))]

    return source


def _into_buffer(build: Builder, x: Tensor, shape: At, strides: At, offset: Index | None) -> Source | None:
    base = x.buffer
    assert base is not None
    start = build.offset(x) if offset is None else offset
    last = start + linearise([size - 1 for size in shape], strides)
    inside = guard(maximum(base.numel - 1 - last, *(-size for size in shape)))  # or else empty
    if base in build.borrowed and (inside or offset is not None):  # an offset counts from where its storage starts
        return None
    source = addressing(base.shape, build.eager[base], strides, start)
    if source is not None:
        build.demand(inside, "the view is out of bounds for its storage")
    return source


@lowers(aten.as_strided.default, aten.as_strided_copy.default)
def as_strided(build: Builder, x: Tensor, shape: At, strides: At, offset: Index | None) -> Tensor:
    assert x.buffer is not None
    source = _into_buffer(build, x, shape, strides, offset)
    if source is not None:
        return Tensor.of(x.buffer).reindex(shape, source)
    meta = Meta(build.result.shape, x.dtype, tuple(strides), x.buffer.place)
    alias = build.alias(x)
    view = build.call(aten.as_strided.default, alias, shape, strides, offset, result=meta, role="host", aliases=True)
    return view if build.node.target is aten.as_strided.default else view.reindex(shape, lambda at: at)


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(build: Builder, x: Tensor, new: Tensor, shape: At, strides: At, offset: Index | None) -> Tensor:
    target = _into_buffer(build, x, shape, strides, offset) if x.whole else None
    if target is not None:
        return scattered(build, x, new, target, repeats=dense_order(shape, strides) is None)
    return call_on_storage(build, aten.as_strided_scatter.default, (x, new, shape, strides, offset), {})
