"""PyTorch's own decompositions, by name: its ready-made tables differ between versions, and some entries are wrong."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from millihenry.compiler.frontend.torch_private import stock_decompositions
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

STOCK = {
    "activations": """celu elu glu glu_backward hardshrink hardsigmoid hardsigmoid_backward hardswish hardtanh
        leaky_relu leaky_relu_backward log_sigmoid_backward log_sigmoid_forward mish mish_backward _prelu_kernel
        _prelu_kernel_backward softplus softplus_backward softshrink""",
    "arithmetic": """deg2rad rad2deg frac heaviside logaddexp logaddexp2 mvlgamma nan_to_num sinc special_entr
        special_log_ndtr special_xlog1py xlogy isin""",
    "norms": """native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward native_group_norm_backward
        native_batch_norm native_batch_norm_backward _native_batch_norm_legit _batch_norm_no_update
        _batch_norm_with_update_functional batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
        _weight_norm_interface renorm""",
    "losses": """binary_cross_entropy_backward binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss
        soft_margin_loss soft_margin_loss_backward multi_margin_loss multilabel_margin_loss_forward""",
    "reductions": "count_nonzero dist nansum norm trace _euclidean_dist linalg_cross addr",
    "rearrangements": """block_diag channel_shuffle diag_embed pixel_shuffle pixel_unshuffle rot90 stack _chunk_cat
        tril_indices triu_indices im2col col2im""",
    "sampling": "affine_grid_generator upsample_bicubic2d upsample_bilinear2d upsample_linear1d "
    "upsample_trilinear3d upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
    "_upsample_nearest_exact2d _upsample_nearest_exact3d",
}

# These widen their operands without first rounding them to a common dtype.
_BINARY = (aten.xlogy, aten.special_xlog1py, aten.logaddexp, aten.logaddexp2)


def table() -> dict[Any, Callable[..., Any]]:
    stock = stock_decompositions([getattr(aten, name) for names in STOCK.values() for name in names.split()])
    for operator, decomposition in stock.items():
        if operator.overloadpacket in _BINARY and not operator._schema.is_mutable:
            stock[operator] = functools.partial(_on_rounded_operands, decomposition)
    return stock | {aten.isin.Tensor_Tensor: functools.partial(_isin, stock[aten.isin.Tensor_Tensor])}


def _on_rounded_operands(stock: Callable[..., Tensor], a: Tensor | float, b: Tensor | float) -> Tensor:
    dtype, tensor = torch.result_type(a, b), a if isinstance(a, Tensor) else b
    if dtype not in HALVES or not isinstance(tensor, Tensor):
        return stock(a, b)
    return stock(
        *((x if isinstance(x, Tensor) else tensor.new_full((), x, dtype=torch.float64)).to(dtype) for x in (a, b))
    )


def _isin(stock: Callable[..., Tensor], x: Tensor, members: Tensor, *, invert: bool = False, **kwargs: Any) -> Tensor:
    """`stock` may bisect, which a NaN among the members leads astray. Infinity stands in for it."""
    if not members.is_floating_point():
        return stock(x, members, invert=invert, **kwargs)
    found = stock(x, members.masked_fill(members.isnan(), torch.inf))
    return (found & ((x != torch.inf) | (members == torch.inf).any())) ^ invert
