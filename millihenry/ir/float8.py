"""Rounds float32 to the bits of fp8 with plain arithmetic, for where no instruction does it."""

import torch

from millihenry.ir.values import Apply, Value, apply, bitcast, cast

_MANTISSA_BITS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
_BIASES = {torch.float8_e4m3fn: 7, torch.float8_e5m2: 15}
_LARGEST = {torch.float8_e4m3fn: 448, torch.float8_e5m2: 65536}  # the second stands for infinity


def encoded(x: Value, dtype: torch.dtype) -> Value:
    dropped, bias = 23 - _MANTISSA_BITS[dtype], _BIASES[dtype]
    size = apply("minimum", abs(x), _LARGEST[dtype])
    # Adding a power of two whose last place is that of the result rounds to nearest, and to even.
    exponent = apply("maximum", bitcast(size, torch.int32) & 0x7F800000, 128 - bias << 23)
    power = bitcast(exponent + (dropped << 23), torch.float32)
    bits = apply(
        "shift_right", bitcast((size + power - power) * 2.0 ** (bias - 127), torch.int32) & 0x7FFFFFFF, dropped
    )
    sign = apply("shift_right", bitcast(x, torch.int32), 24) & 0x80
    return cast(apply("minimum", bits, 0x7F) | sign, torch.uint8)


def emulated(x: Value) -> Value | None:
    return encoded(x.operands[0], torch.float8_e4m3fn) if isinstance(x, Apply) and x.op == "e4m3" else None
