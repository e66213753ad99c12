"""The softmaxes, and single operators that belong to no family."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from millihenry.compiler.frontend.decompositions.registry import decomposes, widened

aten = torch.ops.aten

# `exp` where a few ulps do not matter. Borrowing an existing operator keeps the graph runnable by PyTorch alone.
fast_exp = torch.ops.prims.exp.default


def _shifted(x: Tensor, dims: int | list[int]) -> tuple[Tensor, Tensor]:
    """`x` less its maximum, and that maximum."""
    x = widened(x)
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


@decomposes(aten._softmax_backward_data.default)
def softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad, weights = widened(grad), widened(result)
    return (weights * (grad - (grad * weights).sum(dim, keepdim=True))).to(dtype).contiguous()


@decomposes(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: Tensor, result: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    grad = widened(grad)
    return torch.addcmul(grad, fast_exp(widened(result)), -grad.sum(dim, keepdim=True)).to(dtype).contiguous()


@decomposes(aten.logsumexp.default)
def logsumexp(x: Tensor, dims: list[int], keepdim: bool = False) -> Tensor:
    if x.is_complex():
        return NotImplemented
    shifted, peak = _shifted(x, dims)
    result = torch.where(peak.isinf(), peak, peak + fast_exp(shifted).sum(dims, keepdim=True).log())
    result = result.to(torch.result_type(x, 1.0))
    return (result if keepdim else result.squeeze(dims or list(range(x.ndim)))).contiguous()


@decomposes(aten.narrow_copy.default)
def narrow_copy(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x.narrow(dim, start, length).clone(memory_format=torch.contiguous_format)


@decomposes(aten.unique_consecutive.default)
def unique_consecutive(x: Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None) -> Any:
    """PyTorch traces it with the wrong rank if `dim` counts from the end."""
    return aten.unique_consecutive(x, inverse, counts, dim + x.ndim) if dim and -x.ndim <= dim < 0 else NotImplemented


@decomposes(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Tensor, positions: Tensor, plane: list[int], *window: list[int]) -> Tensor:
    first = -len(plane)
    blank = x.new_zeros(*x.shape[:first], *plane).flatten(first)
    return blank.scatter(-1, positions.flatten(first), x.flatten(first)).unflatten(-1, plane)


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


@decomposes(aten.ldexp.Tensor)
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    if x.is_floating_point() and not (exponent.is_floating_point() or exponent.is_complex()):
        return NotImplemented
    is_default = x.dtype == torch.float32 or not (x.is_floating_point() or x.is_complex())
    return x * (2.0**exponent if is_default else x.new_full((), 2) ** exponent)


@decomposes(aten._conj.default)
def conjugate(x: Tensor | complex) -> Tensor:
    """The gradient of a product with a literal asks for a view of a number."""
    return NotImplemented if isinstance(x, Tensor) else torch.scalar_tensor(x.conjugate(), dtype=torch.complex128)


@decomposes(aten.max_pool1d.default, early=True)
def max_pool1d(x: Tensor, *window: Any, **named: Any) -> Tensor:
    """Where it needs no positions, eager on a CPU has a kernel of its own, whose result is contiguous."""
    if not x.is_cpu or (x.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    return torch.max_pool1d_with_indices(x, *window, **named)[0].contiguous()


@decomposes(aten.one_hot.default, early=True)
def one_hot(labels: Tensor, num_classes: int = -1) -> Tensor:
    if labels.dtype != torch.int64 or not statically_known_true(num_classes > 0):
        return NotImplemented
    classes = torch.arange(num_classes, device=labels.device)
    checked = classes.gather(0, labels.flatten()).view(*labels.shape, 1)  # only the lookup's check is left
    return (checked == classes).long()


@decomposes(aten.dropout.default, early=True)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """With nothing to drop, eager returns its very argument, and not a copy."""
    return NotImplemented if train and p else x
