"""The common activations and their gradients, each rounded once. The rarer ones are decomposed."""

import functools
import math

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Scalar, Tensor
from millihenry.compiler.frontend.ops.pointwise import clamp, formula, pointwise, unrounded
from millihenry.ir.ops import HALVES
from millihenry.ir.values import Value, apply, const, where

aten = torch.ops.aten

# A minimax fit of log(P(Z > t)) for a standard normal Z, highest power first. Its exponential is within 2e-7 of the
# tail, and it falls for every t >= 0, so it needs no clamp.
_LOG_TAIL = (-6e-7, 2.71138728e-5, -5.2883597e-4, 5.52741721e-3, -0.0368576187, -0.318137231, -0.797905251, -0.6931468)
# The tanh form of GELU is x * sigmoid(x * (_LINEAR + _CUBIC * x * x)).
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _over_one_plus_exp(numerator: Value | float, exponent: Value) -> Value:
    return apply("fast_div", numerator, apply("fast_exp", exponent) + 1)


lowers(aten.relu)(lambda build, x: clamp(build, x, 0))
formula(aten.sigmoid)(lambda x: _over_one_plus_exp(1, -x))
formula(aten.sigmoid_backward.default)(lambda grad, y: grad * (1 - y) * y)
formula(aten.silu)(lambda x: x * _over_one_plus_exp(1, -x))  # the gradient shares this sigmoid
formula(aten.tanh_backward.default)(lambda grad, y: grad * apply("fma", -y, y, 1))


@lowers(aten.threshold.default)
def threshold(build: Builder, x: Tensor, bound: Scalar, value: Scalar, kept: Tensor | None = None) -> Tensor:
    operands = x, unrounded(build, bound, "cpu"), value, kept or x
    return pointwise(build, lambda x, bound, value, kept: where(x <= bound, value, kept), *operands)


lowers(aten.threshold_backward.default)(lambda build, grad, x, bound: threshold(build, x, bound, 0, grad))


@formula(aten.silu_backward.default)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = _over_one_plus_exp(1, -x)
    return grad * gate * apply("fma", x, 1 - gate, 1)


@lowers(aten.tanh.default)
def tanh(build: Builder, x: Tensor) -> Tensor:
    if build.result.dtype == torch.float16:
        return pointwise(build, lambda x: where(apply("abs", x) < 2**-7, x, 1 - _over_one_plus_exp(2, x + x)), x)
    return pointwise(build, functools.partial(apply, "fast_tanh" if x.dtype == torch.bfloat16 else "tanh"), x)


def _normal_cdf(x: Value, rounded_to: torch.dtype) -> Value:
    if rounded_to not in HALVES:
        return apply("fma", apply("erf", x * math.sqrt(0.5)), 0.5, 0.5)
    distance = apply("abs", x)
    log_tail: Value = const(_LOG_TAIL[0], x.dtype)
    for coefficient in _LOG_TAIL[1:]:
        log_tail = apply("fma", log_tail, distance, coefficient)
    tail = apply("fast_exp", log_tail)
    return where(x < 0, tail, 1 - tail)


def _gelu_gate(x: Value, approximate: str, rounded_to: torch.dtype) -> tuple[Value, Value]:
    """What GELU multiplies `x` by, and the derivative of that."""
    square = x * x
    if approximate == "tanh":
        exponent = x * apply("fma", square, -_CUBIC, -_LINEAR)
        gate = _over_one_plus_exp(1, exponent)
        # gate * (1 - gate) cancels where the gate is near one. It is an even function, so the other side serves.
        low = gate if rounded_to in HALVES else _over_one_plus_exp(1, apply("abs", exponent))
        return gate, apply("fma", -low, low, low) * apply("fma", square, 3 * _CUBIC, _LINEAR)
    return _normal_cdf(x, rounded_to), apply("fast_exp", apply("fma", square, -0.5, -0.5 * math.log(math.tau)))


@lowers(aten.gelu.default)
def gelu(build: Builder, x: Tensor, *, approximate: str) -> Tensor:
    return pointwise(build, lambda value: value * _gelu_gate(value, approximate, x.dtype)[0], x)


@lowers(aten.gelu_backward.default)
def gelu_backward(build: Builder, grad: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    def gradient(incoming: Value, value: Value) -> Value:
        gate, slope = _gelu_gate(value, approximate, x.dtype)
        return incoming * apply("fma", value, slope, gate)

    return pointwise(build, gradient, grad, x)
