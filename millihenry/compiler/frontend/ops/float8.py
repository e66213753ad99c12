"""Conversions to and from fp8, on the bits, so that they run on every GPU and round as eager does."""

import torch

from millihenry.ir.ops import FLOAT8S
from millihenry.ir.values import Value, apply, bitcast, cast, where

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
_BIASES = {torch.float8_e4m3fn: 7, torch.float8_e5m2: 15}
# What a number that is too large becomes. These stand for NaN and infinity, unless PyTorch's version saturates.
_SATURATES = torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().item() == 448
_OVERFLOWS = {torch.float8_e4m3fn: 448 if _SATURATES else 480, torch.float8_e5m2: 65536}


def converted(x: Value, dtype: torch.dtype) -> Value:
    if x.dtype in FLOAT8S and x.dtype != dtype:
        x = _decoded(x)
    return _encoded(cast(x, torch.float32), dtype) if dtype in FLOAT8S and x.dtype != dtype else cast(x, dtype)


def _decoded(x: Value) -> Value:
    """Through float16, of which e5m2 is the high byte."""
    high = apply("shift_left", cast(bitcast(x, torch.int8), torch.int16), 8)
    if x.dtype == torch.float8_e5m2:
        return bitcast(high, torch.float16)
    scaled = cast(bitcast(apply("shift_right", high, 1) & ~0x4000, torch.float16), torch.float32) * 256
    return where(abs(scaled) > 448, float("nan"), scaled)


def _encoded(x: Value, dtype: torch.dtype) -> Value:
    dropped, bias = 23 - _MANTISSA_BITS[dtype], _BIASES[dtype]
    size = apply("minimum", abs(x), _OVERFLOWS[dtype])
    # Adding a power of two whose last place is that of the result rounds to nearest, and to even.
    exponent = apply("maximum", bitcast(size, torch.int32) & 0x7F800000, 128 - bias << 23)
    power = bitcast(exponent + (dropped << 23), torch.float32)
    bits = apply(
        "shift_right", bitcast((size + power - power) * 2.0 ** (bias - 127), torch.int32) & 0x7FFFFFFF, dropped
    )
    sign = apply("shift_right", bitcast(x, torch.int32), 24) & 0x80
    return bitcast(cast(apply("minimum", bits, 0x7F) | sign, torch.uint8), dtype)
