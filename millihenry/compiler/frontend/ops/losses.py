"""The negative log-likelihood loss, which picks one class for each target. The other losses are decomposed."""

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import At, Tensor, scalar, without_item
from millihenry.compiler.frontend.ops.dtypes import working
from millihenry.compiler.frontend.ops.reductions import Rows
from millihenry.ir.index.arithmetic import equal, loops
from millihenry.ir.index.atoms import Index
from millihenry.ir.values import Value, apply, cast, const, holds, indirect, where

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # ATen's numbers for the reductions


class Targets:
    """Each target's class and weight. An ignored target stands in as class 0."""

    def __init__(self, x: Tensor, targets: Tensor, weights: Tensor | None, ignored: Index) -> None:
        self.dim, self.dtype = min(x.ndim - 1, 1), working(x.dtype)
        self.shape, self.classes = without_item(x.shape, self.dim), x.shape[self.dim]
        self.targets, self.weights = targets.reshape(self.shape).to(torch.int64), weights
        self.ignored = scalar(ignored, torch.int64)

    def unless_ignored(self, at: At, value: Value) -> Value:
        return where(apply("eq", self.targets[at], self.ignored), 0, value)

    def label(self, at: At) -> Value:
        return self.unless_ignored(at, self.targets[at])

    def index(self, at: At) -> Index:
        return indirect(self.label(at), self.classes)

    def weight(self, at: At) -> Value:
        return const(1, self.dtype) if self.weights is None else cast(self.weights[[self.index(at)]], self.dtype)


@lowers(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    build: Builder, x: Tensor, labels: Tensor, weights: Tensor | None, reduction: int, ignored: Index
) -> tuple[Tensor, Tensor]:
    targets = Targets(x, labels, weights, ignored)
    axes, dtype = loops(targets.shape), targets.dtype
    build.check(
        axes, targets.label(axes), targets.classes, message="target {index} is out of bounds for {size} classes"
    )

    def loss(at: At) -> Value:
        picked = x[(*at[: targets.dim], targets.index(at), *at[targets.dim :])]
        return targets.unless_ignored(at, -cast(picked, dtype) * targets.weight(at))

    losses = build.store(Tensor(targets.shape, dtype, loss))
    if reduction == _NONE and x.ndim > 1:
        return losses, Tensor.full((), 0, dtype)
    counted = Tensor(targets.shape, dtype, lambda at: targets.unless_ignored(at, targets.weight(at)))
    total, weight = build.store_all([Rows(terms, None, False).fold("add", dtype) for terms in (losses, counted)])
    if reduction != _MEAN:
        return total, weight
    if x.ndim == 1 and build.device.type == "cuda":  # there, a lone target that is ignored gives 0 and not NaN
        return total.map(lambda value: targets.unless_ignored((), value / weight[()])), weight
    return total.map(lambda value: value / weight[()]), weight


@lowers(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    build: Builder,
    grad: Tensor,
    x: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    reduction: int,
    ignored: Index,
    total_weight: Tensor,
) -> Tensor:
    """A guard picks each row's one non-zero, so that a sum over the row needs no sweep."""
    targets = Targets(x, labels, weights, ignored)

    def element(at: At) -> Value:
        row = without_item(at, targets.dim)
        each = reduction == _NONE and x.ndim > 1
        incoming = cast(grad[row], targets.dtype) if each else scalar(grad, targets.dtype)
        if reduction == _MEAN:
            incoming /= scalar(total_weight, targets.dtype)
        value = cast(targets.unless_ignored(row, -incoming * targets.weight(row)), x.dtype)
        return where(holds(equal(at[targets.dim], targets.index(row))), value, 0)

    return Tensor(x.shape, x.dtype, element)
