"""Conversions to and from fp8, which run on every GPU and round as eager does."""

import torch

from millihenry.ir.float8 import encoded
from millihenry.ir.ops import FLOAT8S
from millihenry.ir.values import Value, apply, bitcast, cast, where

_SATURATES = torch.tensor(1e4, device="cpu").to(torch.float8_e4m3fn).float().item() == 448
_HALFWAY = 464  # from the largest e4m3 to NaN, which a larger number becomes unless PyTorch's version saturates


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
    if dtype == torch.float8_e5m2:
        return bitcast(encoded(x, dtype), dtype)
    return bitcast(apply("e4m3", x if _SATURATES else where(abs(x) > _HALFWAY, float("nan"), x)), dtype)
