"""The losses whose stock decompositions fail on an empty batch, or differ from eager at a bound or at NaN."""

import torch
from torch import Tensor

from millihenry.compiler.frontend.decompositions.registry import decomposes, widened

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # ATen's numbers for the reductions


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _gradient(slope: Tensor, grad: Tensor, x: Tensor, reduction: int) -> Tensor:
    incoming = widened(grad) / x.numel() if reduction == _MEAN else grad
    return (slope * incoming).to(x.dtype)


@decomposes(aten.mse_loss_backward.default)
def mse_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _gradient(widened(x) - target, 2 * widened(grad), x, reduction)


@decomposes(aten.huber_loss_backward.default)
def huber_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _gradient((widened(x) - target).clamp(-delta, delta), grad, x, reduction)


@decomposes(aten.smooth_l1_loss_backward.default)
def smooth_l1_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return _gradient(((widened(x) - target) / beta).clamp(-1, 1), grad, x, reduction)


@decomposes(aten.binary_cross_entropy.default)
def binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    p, q = widened(x), widened(target)
    are_probabilities = (torch.minimum(p, q) >= 0) & (torch.maximum(p, q) <= 1)
    aten._assert_async.msg(are_probabilities.all(), "all elements of input and target should be between 0 and 1")
    losses = (q - 1) * (-p).log1p().clamp(min=-100) - q * p.log().clamp(min=-100)
    return _reduced(losses if weight is None else losses * weight, reduction).to(x.dtype)


def _hinge(excess: Tensor, counts: Tensor) -> Tensor:
    """Unlike `clamp`, it gives nothing for NaN, and no gradient at zero."""
    return torch.where(counts & (excess > 0), excess, 0)


@decomposes(aten.multi_margin_loss.default, early=True)
def multi_margin_loss(
    x: Tensor, target: Tensor, p: float = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    scores, labels = torch.atleast_2d(widened(x)), target.reshape(-1, 1)
    others = torch.arange(x.shape[-1] if x.ndim else 1, device=x.device) != labels
    losses = (_hinge(margin - scores.gather(1, labels) + scores, others) ** p).mean(1)
    losses = losses if weight is None else losses * weight.flatten()[labels[:, 0]]
    return _reduced(losses.view(target.shape), reduction).to(x.dtype)


@decomposes(aten.multilabel_margin_loss_forward.default, early=True)
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1."""
    scores, labels = torch.atleast_2d(widened(x)), torch.atleast_2d(target)
    classes = torch.arange(scores.shape[1], device=x.device)
    is_given = (labels == -1).cumsum(1) == 0
    is_label = (is_given[..., None] & (labels[..., None] == classes)).any(1)
    excess = 1 - scores.gather(1, labels * is_given)[..., None] + scores[:, None]
    losses = _hinge(excess, is_given[..., None] & ~is_label[:, None]).sum((1, 2)) / scores.shape[1]
    return _reduced(losses.view(x.shape[:-1]), reduction).to(x.dtype), is_label.to(x.dtype).view(target.shape)
