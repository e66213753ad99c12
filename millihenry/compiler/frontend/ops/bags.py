"""`embedding_bag`: a fold over each bag's rows of the table, and its gradients."""

import math
from collections.abc import Callable, Sequence

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.lower.tensor import Tensor
from millihenry.compiler.frontend.ops.dtypes import accumulator
from millihenry.compiler.frontend.ops.indexing import checked
from millihenry.compiler.frontend.ops.jagged import JaggedRows
from millihenry.compiler.frontend.ops.scatters import Scatter
from millihenry.ir.folds import arg_extreme, reduce, reduce_by
from millihenry.ir.index.arithmetic import guard, loops
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.values import Value, apply, cast, const, index_value, indirect, where

aten = torch.ops.aten
SUM, MEAN, MAX = range(3)


def _bags(offsets: Tensor, count: Index, total: Index) -> JaggedRows:
    """The last bag ends with the indices, unless there is an offset for its end."""
    given = offsets.shape[0]
    starts = Tensor((count + 1,), offsets.dtype, lambda at: offsets.guarded(at, guard(given - 1 - at[0]), total))
    return JaggedRows(starts, total)


def _bag_numbers(build: Builder, bags: JaggedRows, elsewhere: int) -> Tensor:
    """The bag that each index is in."""
    (bag,) = loops(bags.shape)
    start, length = bags.span([bag])
    step = Axis("i1", length)
    return store_at(
        build, Tensor.full([bags.total], elsewhere, torch.int64), [bag, step], [start + step], index_value(bag)
    )


def _counted(index: Value, padding: int) -> Value:
    return const(True, torch.bool) if padding < 0 else apply("ne", index, padding)


@lowers(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    build: Builder,
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    include_last_offset: bool,
    padding: int,
) -> tuple[Tensor, ...]:
    if indices.ndim != 1:
        return NotImplemented
    output, numbers, sizes, winners = build.result
    count, dtype = output.shape[0], accumulator(weight.dtype)
    bags, row = _bags(offsets, count, indices.shape[0]).checked(build), checked(build, indices, 0, weight.shape[0])
    build.check(
        (), offsets.guarded([0], guard(offsets.shape[0] - 1), 0), 1, message="offsets must start at 0, not {index}"
    )

    def members(bag: Index) -> tuple[Axis, Index, Value]:
        start, length = bags.span([bag])
        step = Axis("r", length)
        return step, start + step, _counted(indices[[start + step]], padding)

    def size(at: Sequence[Index]) -> Value:
        step, _, counts = members(at[0])
        return index_value(step.extent) if padding < 0 else reduce_by("add", step, cast(counts, torch.int64))

    def total(at: Sequence[Index]) -> Value:
        step, position, counts = members(at[0])
        term = cast(weight[[row([position]), at[1]]], dtype)
        term = term if factors is None else term * cast(factors[[position]], dtype)
        result = reduce_by("add", step, where(counts, term, 0))
        return result / cast(apply("maximum", size(at), 1), dtype) if mode == MEAN else result

    def best(at: Sequence[Index]) -> tuple[Value, Value]:
        step, position, counts = members(at[0])
        term, nowhere = cast(weight[[row([position]), at[1]]], dtype), torch.iinfo(torch.int64).max
        rivals = where(counts, term, -math.inf), where(counts, index_value(position), nowhere)
        value, place = reduce(arg_extreme(dtype, True), step, rivals)
        winner = indices.guarded([indirect(place, bags.total)], guard(bags.total - 1))
        return where(place < nowhere, value, 0), where(place < nowhere, winner, 0)

    if mode == MAX:
        values = Tensor(output.shape, output.dtype, lambda at: best(at)[0])
        result, chosen = build.store_all([values, Tensor(winners.shape, winners.dtype, lambda at: best(at)[1])])
    else:
        result, chosen = Tensor(output.shape, dtype, total), Tensor.full(winners.shape, 0, winners.dtype)
    counted = Tensor((count,), torch.int64, size)
    return (
        result,
        Tensor.full([0], 0, numbers.dtype) if numbers.shape == (0,) else _bag_numbers(build, bags, 0),
        Tensor(sizes.shape, torch.int64, lambda at: counted.guarded(at, guard(count - 1 - at[0]), 0)),
        chosen,
    )


def _bag_gradient(
    build: Builder, grad: Tensor, indices: Tensor, offsets: Tensor, padding: int
) -> Callable[[Index, Index], tuple[Index, Value, Value]]:
    """For a position among the indices and a column: its bag, that bag's gradient, and whether it took part."""
    numbers = _bag_numbers(build, _bags(offsets, grad.shape[0], indices.shape[0]), -1)

    def gradient(position: Index, column: Index) -> tuple[Index, Value, Value]:
        bag = indirect(numbers[[position]], grad.shape[0])
        counts = (numbers[[position]] >= 0) & _counted(indices[[position]], padding)
        return bag, cast(grad[[bag, column]], accumulator(grad.dtype)), counts

    return gradient


@lowers(aten._embedding_bag_backward)
def embedding_bag_backward(
    build: Builder,
    grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    numbers: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: Index,
    scale_by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    padding: int,
) -> Tensor:
    if scale_by_frequency or sparse or indices.ndim != 1:
        return NotImplemented
    zeros = Tensor.full(build.result.shape, 0, grad.dtype)
    if mode == MAX:
        axes = loops(grad.shape)
        value = where(sizes[axes[:1]] > 0, grad[axes], 0)
        return Scatter(build, axes, (indirect(winners[axes], rows), axes[1])).put(zeros, value, "add")
    position, column = axes = loops([indices.shape[0], grad.shape[1]])
    bag, value, counts = _bag_gradient(build, grad, indices, offsets, padding)(position, column)
    if factors is not None:
        value *= cast(factors[[position]], value.dtype)
    if mode == MEAN:
        value /= cast(sizes[[bag]], value.dtype)
    return Scatter(build, axes, (indirect(indices[[position]], rows), column)).put(
        zeros, where(counts, value, 0), "add"
    )


@lowers(aten._embedding_bag_per_sample_weights_backward)
def embedding_bag_factors_backward(
    build: Builder, grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, _: Tensor, mode: int, padding: int
) -> Tensor:
    gradient, column = _bag_gradient(build, grad, indices, offsets, padding), Axis("r", grad.shape[1])

    def element(at: Sequence[Index]) -> Value:
        _, value, counts = gradient(at[0], column)
        entry = weight[[indirect(indices[at], weight.shape[0]), column]]
        return where(counts, reduce_by("add", column, value * cast(entry, value.dtype)), 0)

    return Tensor(indices.shape, accumulator(grad.dtype), element)
