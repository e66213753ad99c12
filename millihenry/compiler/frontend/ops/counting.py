"""Histograms, and the sort of a few distinct integers that counting them gives. Neither waits for the device."""

import math
from collections.abc import Callable

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import only_if, store_at
from millihenry.compiler.frontend.lower.tensor import At, Meta, Scalar, Tensor, scalar, with_item
from millihenry.compiler.frontend.ops.assertions import check_never
from millihenry.compiler.frontend.ops.dtypes import counter
from millihenry.compiler.frontend.ops.reductions import Rows
from millihenry.compiler.frontend.ops.scans import running
from millihenry.ir.access import inverse
from millihenry.ir.bounds import bounds
from millihenry.ir.folds import reduce_by, scan, simple
from millihenry.ir.index.arithmetic import loops, prod
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.index.ranges import at_most, interval
from millihenry.ir.inlining import Inliner
from millihenry.ir.ops import HALVES, kind
from millihenry.ir.program import Nest
from millihenry.ir.values import Value, apply, cast, index_value, indirect, where

aten = torch.ops.aten

MOST_KEYS = 512  # a counting sort makes a pass over the row for each
MOST_COMPARISONS = 2**22  # up to which each bin looks at all the elements, with no atomics and in one kernel
STEPS_BACK = 4  # operators that are looked through for the range of a tensor


def few_keys(build: Builder, x: Tensor) -> range | None:
    """The few integers that its elements are among, if the operators that made it prove so, as `topk` and `%` do."""
    if x.dtype.is_floating_point:
        return None
    stores = (store for nest in build.body if isinstance(nest, Nest) for store in nest.stores)
    makers = {s.buffer: s for s in stores if kind(s.buffer.dtype) != "f" and inverse(s, s.index) is not None}
    value = x[loops(x.shape, "e")]
    for _ in range(STEPS_BACK + 1):
        low, high = interval(bounds(value)[0])[0], interval(bounds(value)[1])[1]
        if 0 <= high - low < MOST_KEYS:
            return range(int(low), int(high) + 1)
        value = Inliner(makers).value(value)
    return None


def counting_sort(build: Builder, x: Tensor, dim: int, keys: range) -> Tensor:
    """The positions. An element follows all that have earlier `keys`, and the earlier ones that have its own."""
    step, dtype = Axis("r", x.shape[dim]), counter(x.shape[dim])

    def matches(at: At, position: Index) -> Value:
        return apply(
            "eq", cast(x[with_item(at, dim, position)], torch.int64), index_value(keys[0] + keys.step * at[dim])
        )

    shape = with_item(x.shape, dim, len(keys))
    counts = build.store(Tensor(shape, dtype, lambda at: reduce_by("add", step, cast(matches(at, step), dtype))))
    ends = build.store(running("add", counts, dim))
    *at, position = axes = loops((*shape, x.shape[dim]))
    (seen,) = scan(simple("add", dtype), step, [cast(matches(tuple(at), step), dtype)], position)
    place = indirect(ends[at] - counts[at] + seen - 1, x.shape[dim])
    target, is_its_key = Meta.dense(x.shape, torch.int64), only_if(matches(tuple(at), position))
    return store_at(build, target, axes, with_item(at, dim, place), index_value(position), is_its_key)


@lowers(aten.histc.default)
def histc(build: Builder, x: Tensor, bins: Index, low: Scalar, high: Scalar) -> Tensor:
    is_finite = all(isinstance(end, int | float) and math.isfinite(end) for end in (low, high))
    if not is_finite or x.dtype in (*HALVES, torch.bool):
        return NotImplemented
    if x.numel == 0:
        return Tensor.full([bins], 0, x.dtype)
    dtype = x.dtype if x.dtype.is_floating_point else torch.int64
    first, last = scalar(low, dtype), scalar(high, dtype)
    if first is last:
        first, last = _own_range(build, x, dtype)
    flat = x.reshape([x.numel])

    def bin_of(position: Index) -> Value:
        """Or -1."""
        number, count = cast(flat[[position]], dtype), scalar(bins, dtype)
        found = apply("div" if dtype.is_floating_point else "truncdiv", (number - first) * count, last - first)
        found = apply("minimum", cast(found, torch.int64), scalar(bins - 1, torch.int64))
        return where((number >= first) & (number <= last), found, -1)

    return _histogram(build, bin_of, x.numel, bins)


def _own_range(build: Builder, x: Tensor, dtype: torch.dtype) -> tuple[Value, Value]:
    ends = build.store_all([Rows(x, None, False).fold(op, dtype) for op in ("minimum", "maximum")])
    first, last = (end[()] for end in ends)
    if dtype.is_floating_point:  # the ends of an empty tensor are infinite too, but the wrong way round
        is_finite = (first > -math.inf) & (last < math.inf)
        check_never(build, Tensor.full((), ~is_finite, torch.bool), "the range of the input is not finite")
    margin = cast(apply("eq", first, last), dtype)
    return first - margin, last + margin


def _histogram(build: Builder, bin_of: Callable[[Index], Value], count: Index, bins: Index) -> Tensor:
    dtype = counter(count)
    if at_most(prod([count, bins]), MOST_COMPARISONS):
        step = Axis("r", count)
        return Tensor((bins,), dtype, lambda at: reduce_by("add", step, cast(apply("eq", bin_of(step), at[0]), dtype)))
    (each,) = loops([count])
    zeros, is_inside = Tensor.full([bins], 0, dtype), cast(bin_of(each) >= 0, dtype)
    return store_at(build, zeros, [each], [indirect(bin_of(each), bins)], is_inside, combine="add")
