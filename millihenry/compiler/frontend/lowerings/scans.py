"""The built-in scans, and `associative_scan`, whose function becomes the scan's combine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.builder import Builder
from millihenry.compiler.frontend.calls import refuse_fallback
from millihenry.compiler.frontend.lowerings import interleaving, lowers  # noqa: F401  (generic scans)
from millihenry.compiler.frontend.lowerings.control import arguments, call_loop
from millihenry.compiler.frontend.scans.closures import split_invariants
from millihenry.compiler.frontend.tensor import Tensor, with_item
from millihenry.ir.atoms import Axis, Index
from millihenry.ir.folds import Values, combiner, scan, simple
from millihenry.ir.index import loops
from millihenry.ir.ops import DTYPES
from millihenry.ir.rewrite import substitute
from millihenry.ir.values import (
    Apply,
    Combine,
    Const,
    Load,
    Node,
    Value,
    apply,
    cast,
    index_value,
    reapply,
    walk,
    where,
)

if TYPE_CHECKING:
    from millihenry.compiler.frontend.graph import Subgraph

aten = torch.ops.aten


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are combined."""
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32


def scanned(combine: Combine, leaves: Sequence[Tensor], dim: int) -> list[Tensor]:
    """The scan of tensors of one shape."""
    if not leaves[0].ndim:
        return list(leaves)
    shape, dim = leaves[0].shape, leaves[0].dim(dim)
    step = Axis("r", shape[dim])

    def member(slot: int) -> Tensor:
        def element(at: Sequence[Index]) -> Value:
            return scan(combine, step, [leaf[with_item(at, dim, step)] for leaf in leaves], at[dim])[slot]

        return Tensor(shape, leaves[slot].dtype, element)

    return [member(slot) for slot in range(len(leaves))]


def running(op: str, x: Tensor, dim: int) -> Tensor:
    dtype = accumulator(x.dtype)
    return scanned(simple(op, dtype), [x.to(dtype)], dim)[0]


@lowers(aten.cumsum)
def cumsum(build: Builder, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return running("add", x.to(build.result.dtype), dim)


@lowers(aten.cumprod)
def cumprod(build: Builder, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return running("mul", x.to(build.result.dtype), dim)


@lowers(aten.logcumsumexp, aten._logcumsumexp)
def logcumsumexp(build: Builder, x: Tensor, dim: int) -> Tensor:
    def log_add_exp(a: Values, b: Values) -> Values:
        high, low = apply("maximum", a[0], b[0]), apply("minimum", a[0], b[0])
        total = high + apply("log1p", apply("exp", low - high))
        return [where(apply("eq", apply("abs", high), math.inf), high, total)]

    dtype = accumulator(x.dtype)
    return scanned(combiner(log_add_exp, [dtype]), [x.to(dtype)], dim)[0]


def _running_extreme(build: Builder, x: Tensor, dim: int, comparison: str) -> tuple[Tensor, ...]:
    """NaN beats every number, and the later element wins a tie."""

    def better(a: Values, b: Values) -> Values:
        wins = apply(comparison, b[0], a[0])
        if x.dtype.is_floating_point:
            wins |= apply("ne", b[0], b[0])
        return where(wins, b[0], a[0]), where(wins, b[1], a[1])

    leaves = x.to(accumulator(x.dtype)), Tensor(x.shape, torch.int64, lambda at: index_value(at[dim] if at else 0))
    values, positions = scanned(combiner(better, [leaf.dtype for leaf in leaves]), leaves, dim)
    return tuple(build.store_all([values.to(x.dtype), positions]))


@lowers(aten.cummax)
def cummax(build: Builder, x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return _running_extreme(build, x, dim, "ge")


@lowers(aten.cummin)
def cummin(build: Builder, x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return _running_extreme(build, x, dim, "le")


@lowers(torch_private.associative_scan)
def associative_scan(build: Builder, function: Subgraph, xs: Sequence[Tensor], extras: Sequence[Any]) -> Any:
    fused = _as_combine(build, function, xs, extras)
    if fused is None:  # perhaps only for a call that is the same at every step
        operator = build.origin, build.result
        before, step = (replace(function, module=part) for part in split_invariants(function.module, 2 * len(xs)))
        invariants = before.splice(extras)
        build.origin, build.result = operator
        fused = _as_combine(build, step, xs, invariants)
    if fused is not None:
        return build.store_all(scanned(*fused, 0)[: len(xs)])
    refuse_fallback(build, "the combine function of this associative_scan")
    body = function.program()
    passed = arguments(build, body, xs), arguments(build, body, extras, 2 * len(xs))
    return call_loop(build, "accumulate", body, *passed, stacks_from=0, role="fallback")


def _as_combine(
    build: Builder, function: Subgraph, xs: Sequence[Tensor], extras: Sequence[Any]
) -> tuple[Combine, list[Tensor]] | None:
    """The function on single elements, and the leaves to scan with it, unless it mixes elements or needs ATen.

    Whatever it uses besides its operands is the same at every step, so it can travel as a further leaf.
    """
    shape, count = xs[0].shape, len(xs)
    if any(
        x.shape[1:] != shape[1:] or x.dtype not in DTYPES.values() or x.buffer is None or x.buffer.place for x in xs
    ):
        return None
    slices = [Tensor.of(build.new_buffer(shape[1:], x.dtype)) for x in (*xs, *xs)]
    outputs, axes = function.inline([*slices, *extras]), loops(shape[1:], "s")
    if outputs is None:
        return None
    operands, buffers = [x[axes] for x in slices], [x.buffer for x in slices]
    results = [cast(output.broadcast(shape[1:])[axes], x.dtype) for output, x in zip(outputs, xs, strict=True)]
    steps: dict[Node, Apply] = {}
    for node in walk(results, skip=lambda node: node in operands):
        if isinstance(node, Load) and node.buffer in buffers:
            return None
        if any(source in steps or source in operands for source in node.inputs):
            if not isinstance(node, Apply):
                return None
            steps[node] = node
    used = dict.fromkeys([*results, *(operand for step in steps.values() for operand in step.operands)])
    fixed = [value for value in used if not (value in steps or value in operands or isinstance(value, Const))]

    def combine(earlier: Values, later: Values) -> Values:
        known = dict(zip([*operands, *fixed], [*earlier[:count], *later], strict=True))
        for step in steps.values():
            known[step] = reapply(step, [known.get(operand, operand) for operand in step.operands])
        return [*(known.get(result, result) for result in results), *later[count:]]

    def leaf(value: Value) -> Tensor:
        return Tensor(shape, value.dtype, lambda at: substitute(value, dict(zip(axes, at[1:], strict=True))))

    leaves = [*xs, *map(leaf, fixed)]
    return combiner(combine, [x.dtype for x in leaves]), leaves
