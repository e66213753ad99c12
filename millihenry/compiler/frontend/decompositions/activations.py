"""The piecewise activations whose stock decompositions differ from eager at a bound, or at NaN.

On a CPU, eager's vector loop and its scalar tail disagree about a gradient at NaN. These follow the vector loop.
"""

import torch
from torch import Tensor

from millihenry.compiler.frontend.decompositions.registry import decomposes, widened

aten = torch.ops.aten


def _beyond(x: Tensor, low: float, high: float) -> Tensor:
    """Where `x` is at or beyond either bound. On a CPU, NaN is."""
    return ~((x > low) & (x < high)) if x.is_cpu else (x <= low) | (x >= high)


@decomposes(aten.hardtanh_backward.default)
def hardtanh_backward(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return torch.where(_beyond(widened(x), low, high), 0, grad)


@decomposes(aten.hardswish_backward.default)
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    x, incoming = widened(x), widened(grad)
    is_linear = x >= 3 if x.is_cpu else ~(x < 3)
    return torch.where(x <= -3, 0, torch.where(is_linear, incoming, incoming * (x / 3 + 0.5))).to(grad.dtype)


@decomposes(aten.elu_backward.default)
def elu_backward(grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor) -> Tensor:
    x, incoming = widened(x), widened(grad)
    curve = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    is_linear = x > 0 if x.is_cpu else ~(x <= 0)
    return torch.where(is_linear, incoming * scale, incoming * input_scale * curve).to(grad.dtype)


def _shrunk(x: Tensor, radius: float, outside: Tensor) -> Tensor:
    """NaN stays, and on a CPU gets no gradient."""
    if x.is_cpu:
        return torch.where(x.abs() > radius, outside, torch.where(x.isnan(), x.detach(), 0))
    return torch.where(x.abs() <= radius, 0, outside)


@decomposes(aten.hardshrink.default, early=True)
def hardshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    return _shrunk(x, lambd, x)


@decomposes(aten.softshrink.default, early=True)
def softshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    return _shrunk(x, lambd, x - x.detach().sign() * x.new_full((), lambd))


def _logit_bounds(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """On a CPU, eager works them out in `x`'s own dtype."""
    low = (x if x.is_cpu and x.is_floating_point() else widened(x)).new_full((), eps)
    return low, 1 - low


@decomposes(aten.logit.default)
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    p = widened(x)
    if eps is not None and eps >= 0:
        low, high = _logit_bounds(x, eps)
        p = torch.where(p < low, low, torch.where(p > high, high, p))
    return (p / (1 - p)).log().to(torch.result_type(x, 1.0))


@decomposes(aten.logit_backward.default)
def logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    p, is_clamped = widened(x), eps is not None and eps >= 0
    low, high = _logit_bounds(x, max(eps or 0, 0))
    is_outside = ~((p >= low) & (p <= high)) if x.is_cpu else (p < low) | (p > high)
    return torch.where(is_outside, 0 if is_clamped else torch.nan, grad / (p * (1 - p))).to(grad.dtype)
