"""The norms. PyTorch's decompositions of their gradients serve as they are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.decompositions.registry import decomposes, widened

aten = torch.ops.aten


def _moments(x: Tensor, dims: Sequence[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The variance, the mean, and one over the deviation. That is NaN if the variance overflows: zero would hide it."""
    variance, mean = torch.var_mean(x, list(dims), correction=0, keepdim=True)
    return variance, mean, (variance + eps).rsqrt().add(variance, alpha=0)  # 0 * inf is NaN


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """The parameters lie along the dimensions before the `trailing` ones."""
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def _statistics_dtype(x: Tensor, *parameters: Tensor | None) -> torch.dtype:
    """Where eager does not always widen them, it does so beside float32 parameters, as under autocast."""
    is_mixed = any(each is not None and each.dtype == torch.float32 for each in parameters)
    return torch.promote_types(x.dtype, torch.float32) if is_mixed else x.dtype


@decomposes(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    wide = widened(x.contiguous())
    _, mean, rstd = _moments(wide, range(x.ndim - len(shape), x.ndim), eps)
    dtype = _statistics_dtype(x, weight, bias) if x.is_cpu else wide.dtype
    return _affine((wide - mean) * rstd, weight, bias).to(x.dtype).contiguous(), mean.to(dtype), rstd.to(dtype)


@decomposes(aten.native_group_norm.default)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    layout = torch_private.suggested_format(x) if x.is_cpu else torch.contiguous_format
    wide = widened(x.contiguous(memory_format=layout)).reshape(batch, groups, channels // groups, area)
    _, mean, rstd = _moments(wide, (2, 3), eps)
    result = _affine(((wide - mean) * rstd).view(x.shape), weight, bias, x.ndim - 2).to(x.dtype)
    dtype = _statistics_dtype(x, weight, bias)
    return result.contiguous(memory_format=layout), mean.to(dtype).squeeze((2, 3)), rstd.to(dtype).squeeze((2, 3))


@decomposes(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """The result, the batch's mean and one over its deviation, and the new running statistics if there are any."""
    if not training:
        assert running_mean is not None and running_variance is not None
        results = batch_norm_in_eval(x, weight, bias, running_mean, running_variance, momentum, eps)
        return *results, running_mean.clone(), running_variance.clone()
    wide, dims = widened(x), [0, *range(2, x.ndim)]
    moments = _moments(wide.double() if x.is_cpu else wide, dims, eps)  # as eager does
    variance, mean, rstd = (each.to(wide.dtype) for each in moments)
    result = _affine((x - mean) * rstd, weight, bias, x.ndim - 2).to(x.dtype)
    variance, mean, rstd = (each.squeeze(dims) for each in (variance, mean, rstd))
    dtype = _statistics_dtype(x, weight, bias, running_mean) if x.is_cpu else wide.dtype
    if running_mean is None or running_variance is None:
        return result, mean.to(dtype), rstd.to(dtype)
    count = x.numel() // x.shape[1]
    updates = (mean, running_mean), (variance * count / (count - 1), running_variance)
    return result, mean.to(dtype), rstd.to(dtype), *(momentum * new + (1 - momentum) * old for new, old in updates)


@decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_alone(x: Tensor, weight: Tensor | None, bias: Tensor | None, *settings: float) -> tuple[Tensor, ...]:
    return batch_norm(x, weight, bias, None, None, *settings)


@decomposes(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_eval(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Two instructions an element, since the weight is folded into each channel's scale."""
    channels = [-1] + [1] * (x.ndim - 2)
    mean, rstd = widened(mean), (widened(variance) + eps).rsqrt()
    scale = (rstd if weight is None else rstd * weight).view(channels)
    centered = widened(x) - mean.view(channels)
    result = centered * scale if bias is None else torch.addcmul(bias.view(channels), centered, scale)
    saved = (x.new_zeros(0), x.new_zeros(0)) if x.device.type == "cpu" else (mean.clone(), rstd)
    return result.to(x.dtype), *saved


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    direction = widened(v) / norms
    along, others = grad * direction, [d for d in range(v.ndim) if d != dim]
    along = along.sum(others, keepdim=True) if others else along
    return ((grad - along * direction) * (g / norms)).to(v.dtype), along.to(g.dtype)
