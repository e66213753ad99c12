"""PyTorch's own decompositions, by name: its ready-made tables differ between versions, and some entries are wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from millihenry.compiler.frontend.torch_private import stock_decompositions

aten = torch.ops.aten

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

_WITH_STATISTICS = (
    *(aten.native_layer_norm.default, aten.native_group_norm.default),
    *(aten._native_batch_norm_legit.no_stats, aten._native_batch_norm_legit_functional.default),
)


def table() -> dict[Any, Callable[..., Any]]:
    stock = stock_decompositions([getattr(aten, name) for names in STOCK.values() for name in names.split()])
    return stock | {operator: functools.partial(_normalise, stock[operator]) for operator in _WITH_STATISTICS}


def _normalise(stock: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    """With float32 parameters, as under autocast, eager keeps float32 statistics, which `stock` rounds on CPU."""
    if x.dtype.itemsize > 2 or not any(isinstance(arg, Tensor) and arg.dtype == torch.float32 for arg in args):
        return stock(x, *args)
    result, *statistics = stock(x.float(), *args)
    return result.to(x.dtype), *statistics
