"""Operators that are rewritten into simpler ones while a graph is traced, before it is split for the backward.

Some are here to save a lowering. The softmaxes and norms are here so that the backward can recompute their results
from the input and a few statistics, rather than keep them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from millihenry.compiler.frontend.torch_private import stock_decompositions

aten = torch.ops.aten

# `exp` where a few ulps do not matter. Borrowing an existing operator keeps the graph runnable by PyTorch alone.
fast_exp = torch.ops.prims.exp.default

# PyTorch's own decompositions, by name: its ready-made tables differ between versions, and some entries are wrong.
STOCK = {
    "activations": """celu elu elu_backward glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish
        hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward log_sigmoid_backward
        log_sigmoid_forward logit logit_backward mish mish_backward _prelu_kernel _prelu_kernel_backward softplus
        softplus_backward softshrink threshold _softmax_backward_data""",
    "arithmetic": """deg2rad rad2deg frac heaviside logaddexp logaddexp2 mvlgamma nan_to_num sinc special_entr
        special_log_ndtr special_xlog1py xlogy isin""",
    "norms": """native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward native_group_norm
        native_group_norm_backward native_batch_norm native_batch_norm_backward _native_batch_norm_legit
        _native_batch_norm_legit_functional _batch_norm_no_update _batch_norm_with_update_functional
        batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward _weight_norm_interface renorm""",
    "losses": """binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss
        huber_loss_backward mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward soft_margin_loss
        soft_margin_loss_backward multi_margin_loss multilabel_margin_loss_forward""",
    "reductions": "count_nonzero dist nansum norm trace _euclidean_dist linalg_cross addr",
    "rearrangements": """block_diag channel_shuffle diag_embed pixel_shuffle pixel_unshuffle rot90 stack _chunk_cat
        tril_indices triu_indices im2col col2im""",
    "sampling": "affine_grid_generator grid_sampler_2d upsample_bicubic2d upsample_bilinear2d upsample_linear1d "
    "upsample_trilinear3d upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d",
}

# The partitioner's own lists assume another table. These too cost little or nothing to compute again in the backward.
VIEWS = (aten.detach, aten.transpose, aten._unsafe_view, aten.split_with_sizes, aten.unbind, aten.unfold, aten.diagonal)
CHEAP = (
    *(fast_exp.overloadpacket, aten.masked_fill, aten.all, aten.amin, aten.flip, aten.roll, aten.repeat, aten.tril),
    *(aten.ones_like, aten.new_ones, aten.new_full, aten.fill, aten.floor_divide, aten.constant_pad_nd),
    *(aten.nll_loss_forward, aten.nll_loss_backward, aten.nll_loss2d_forward, aten.nll_loss2d_backward),
    *(aten.empty_strided, aten.max_pool3d_with_indices_backward),
)

_WITH_STATISTICS = (
    *(aten.native_layer_norm.default, aten.native_group_norm.default),
    *(aten._native_batch_norm_legit.no_stats, aten._native_batch_norm_legit_functional.default),
)

OWN: dict[Any, Callable[..., Any]] = {}


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    operators = [getattr(aten, name) for names in STOCK.values() for name in names.split()]
    stock = stock_decompositions(operators)
    norms = {op: functools.partial(_normalise, each) for op, each in stock.items() if op in _WITH_STATISTICS}
    return stock | norms | _foreach_table() | OWN


def decomposes(operator: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: OWN.setdefault(operator, function)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _normalise(stock: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """With float32 parameters, as under autocast, eager keeps float32 statistics, which `stock` rounds on CPU."""
    if x.dtype.itemsize > 2 or not any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args):
        return stock(x, *args)
    result, *statistics = stock(x.float(), *args)
    return result.to(x.dtype), *statistics


def _shifted(x: Tensor, dims: int | list[int]) -> tuple[Tensor, Tensor]:
    """`x` less its maximum, and that maximum."""
    x = _widened(x)
    peak = x.sum(dims, keepdim=True) if statically_known_true(x.numel() == 0) else x.amax(dims, keepdim=True)
    return x - peak, peak


def _softmax_parts(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    shifted, peak = _shifted(x.contiguous(), dim)
    weights = fast_exp(shifted)
    return weights * weights.sum(dim, keepdim=True).reciprocal(), peak


@decomposes(aten._softmax.default)
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _softmax_parts(x, dim)[0].to(torch.float32 if half_to_float else x.dtype)


@decomposes(aten._safe_softmax.default)
def safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    result, peak = _softmax_parts(x, dim)
    return result.masked_fill(peak == -torch.inf, 0).to(x.dtype)


@decomposes(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted, _ = _shifted(x.contiguous(), dim)
    result = shifted - fast_exp(shifted).sum(dim, keepdim=True).log()
    return result.to(torch.float32 if half_to_float else x.dtype)


@decomposes(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad = _widened(grad)
    return torch.addcmul(grad, fast_exp(_widened(result)), -grad.sum(dim, keepdim=True)).to(dtype).contiguous()


@decomposes(aten.logsumexp.default)
def logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    if x.is_complex():
        return NotImplemented
    shifted, peak = _shifted(x, dims)
    result = torch.where(peak.isinf(), peak, peak + fast_exp(shifted).sum(dims, keepdim=True).log())
    result = result.to(torch.result_type(x, 1.0))
    return (result if keepdim else result.squeeze(dims or list(range(x.ndim)))).contiguous()


@decomposes(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_eval(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Two instructions an element, since the weight is folded into each channel's scale."""
    channels = [-1] + [1] * (x.ndim - 2)
    mean, rstd = _widened(mean), (_widened(variance) + eps).rsqrt()
    scale = (rstd if weight is None else rstd * weight).view(channels)
    centered = _widened(x) - mean.view(channels)
    result = centered * scale if bias is None else torch.addcmul(bias.view(channels), centered, scale)
    saved = (x.new_zeros(0), x.new_zeros(0)) if x.device.type == "cpu" else (mean.clone(), rstd)
    return result.to(x.dtype), *saved


@decomposes(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    direction = _widened(v) / norms
    along = (
        (grad * direction).sum([d for d in range(v.ndim) if d != dim], keepdim=True) if v.ndim > 1 else grad * direction
    )
    return ((grad - along * direction) * (g / norms)).to(v.dtype), along.to(g.dtype)


@decomposes(aten.narrow_copy.default)
def narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


@decomposes(aten.unique_consecutive.default)
def unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    """PyTorch traces it with the wrong rank if `dim` counts from the end."""
    return aten.unique_consecutive(x, inverse, counts, dim + x.ndim) if dim and -x.ndim <= dim < 0 else NotImplemented


@decomposes(aten.max_unpool2d.default)
@decomposes(aten.max_unpool3d.default)
def max_unpool(x: Tensor, positions: Tensor, plane: list[int], *window: list[int]) -> Tensor:
    first = -len(plane)
    blank = x.new_zeros(*x.shape[:first], *plane).flatten(first)
    result = blank.scatter(-1, positions.flatten(first), x.flatten(first)).unflatten(-1, plane)
    is_channels_last = not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)
    keeps_layout = is_channels_last and first == -2 and x.device.type == "cpu"
    return result.contiguous(memory_format=torch.channels_last) if keeps_layout else result


@decomposes(aten.max_pool2d_with_indices_backward.default)
def max_pool_backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    """Needs only `x`'s layout and each maximum's offset in its window, so that the forward keeps two bytes a window."""
    *window, ceil_mode, positions = settings
    kernel, stride, padding, dilation = (list(pair or window[0]) * (2 // len(pair or window[0])) for pair in window)
    rows, columns = (torch.arange(grad.shape[d], device=x.device) * stride[d] - padding[d] for d in (-2, -1))
    corners = rows[:, None] * x.shape[-1] + columns
    fits = statically_known_true(kernel[0] * dilation[0] * x.shape[-1] + kernel[1] * dilation[1] < 2**15)
    positions = corners + (positions - corners).to(torch.int16 if fits else torch.int64)
    blank = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    grad, blank, positions = (each.unsqueeze(-3) for each in (grad, blank, positions))
    flat = [1, *kernel], [1, *stride], [0, *padding], [1, *dilation]
    return aten.max_pool3d_with_indices_backward(grad, blank, *flat, ceil_mode, positions).squeeze(-3)


# The `_foreach_` operators whose function for one tensor has another name or signature.
_EACH: dict[str, Callable[..., Tensor]] = {
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
    "copy": aten.copy.default,
    "zero": torch.zeros_like,
}
_EACH_ALIKE = """abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp lgamma
    log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def _foreach_table() -> dict[Any, Callable[..., Any]]:
    entries: dict[Any, Callable[..., Any]] = {}
    for name, function in ({name: getattr(torch, name) for name in _EACH_ALIKE.split()} | _EACH).items():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            packs_scalars = name in ("addcmul", "addcdiv") and overload == "Tensor"
            if not (overload.endswith("out") or packs_scalars):
                entries[getattr(packet, overload)] = functools.partial(_for_each, function)
    return entries
