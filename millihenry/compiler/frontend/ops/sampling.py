"""`multinomial`. Weights that are no distribution are reported as a bad index is, so the host never waits."""

import math
from typing import Any

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Tensor
from millihenry.compiler.frontend.ops.assertions import check_never
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.compiler.frontend.ops.random import random_integers
from millihenry.compiler.frontend.ops.reductions import Rows, extreme
from millihenry.compiler.frontend.ops.scans import running
from millihenry.compiler.frontend.ops.search import searchsorted
from millihenry.compiler.frontend.ops.sorting import largest_positions
from millihenry.ir.index.arithmetic import NEVER, guard
from millihenry.ir.index.atoms import Index
from millihenry.ir.values import Value, apply, cast, where

aten = torch.ops.aten

MOST_CATEGORIES = 2**24  # as in eager
UNIT = 2**38  # the largest weight as an integer, so that the total of a row fits 63 bits


@lowers(aten.multinomial.default)
def multinomial(build: Builder, weights: Tensor, count: Index, replacement: bool, *, generator: Any) -> Tensor:
    if generator is not None or not weights.dtype.is_floating_point:
        return NotImplemented
    length, rows, dtype = weights.shape[-1], Rows(weights, -1, keepdim=True), working(weights.dtype)
    demands = {
        "cannot sample n_sample <= 0 samples": count - 1,
        "cannot sample n_sample > prob_dist.size(-1) samples without replacement": length
        - (1 if replacement else count),
        "number of categories cannot exceed 2^24": MOST_CATEGORIES - length,
    }
    for message, condition in demands.items():
        build.demand(guard(condition), message)
    if guard(*demands.values()) == NEVER:
        return Tensor.full(build.result.shape, 0, torch.int64)
    least, most = build.store_all([rows.fold(op, dtype) for op in ("minimum", "maximum")])
    is_bad = Tensor(rows.shape, torch.bool, lambda at: ~((least[at] >= 0) & (most[at] > 0) & (most[at] < math.inf)))
    check_never(build, is_bad, "a row of probabilities has inf, nan or an element < 0, or sums to 0")
    if replacement and count != 1:
        return _by_search(build, weights, most.broadcast(weights.shape), build.result.shape)
    bits = random_integers(build, weights.shape, 31)

    def speed(at: At) -> Value:
        """Of a race whose times are exponential. The shortest, which win it, keep all their digits."""
        weight, time = cast(weights[at], dtype), -apply("log1p", (cast(bits[at], dtype) + 0.5) * -(2.0**-31))
        return where(weight > 0, apply("fast_div", weight, time), -1)

    speeds = Tensor(weights.shape, dtype, speed)
    return extreme(True, speeds, -1, keepdim=True)[1] if count == 1 else largest_positions(build, speeds, count)


def _by_search(build: Builder, weights: Tensor, most: Tensor, shape: At) -> Tensor:
    """In integers, whose running total is exact. In floats, it could rise at a weight of zero."""

    def share(at: At) -> Value:
        ratio = cast(weights[at], most.dtype) / most[at]
        return cast(apply("round", where(ratio > 0, ratio, 0) * float(UNIT)), torch.int64)

    totals = build.store(running("add", Tensor(weights.shape, torch.int64, share), -1))
    bits, last = random_integers(build, shape, 53), weights.shape[-1] - 1

    def needle(at: At) -> Value:
        total = totals[(*at[:-1], last)]
        drawn = cast(bits[at], torch.float64) * 2.0**-53 * cast(total, torch.float64)
        return apply("minimum", cast(drawn, torch.int64), total - 1)

    return searchsorted(build, totals, Tensor(shape, torch.int64, needle), right=True)
