"""The scalar operations: what each takes, what it gives, and what it means."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
INEQUALITIES = ("lt", "le", "gt", "ge")
COMPARISONS = (*INEQUALITIES, "eq", "ne")
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size in bytes
FLOAT8S = (torch.float8_e4m3fn, torch.float8_e5m2)  # only loaded, stored, selected and bitcast
DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "float8_e4m3fn": torch.float8_e4m3fn,  # under PyTorch's names, which older text could not use for anything else
    "float8_e5m2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}


def kind(dtype: torch.dtype) -> str:
    """One of "b", "i" and "f": bool, integer, floating point."""
    return "b" if dtype == torch.bool else "f" if dtype.is_floating_point else "i"


@dataclass(frozen=True)
class Op:
    """Operands share one dtype, of one of `kinds`. The result has that dtype unless `result` names another."""

    arity: int
    kinds: str
    meaning: Callable[..., Tensor]
    cost: int = 1  # roughly, in instructions
    result: torch.dtype | None = None


def _total(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Integer division by zero gives an unspecified value here: lanes that are switched off may do it."""
    return lambda a, b: divide(a, b if b.is_floating_point() else torch.where(b == 0, 1, b))


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).to(a.dtype)


def _to_tf32(x: Tensor) -> Tensor:
    return torch.where(x.isfinite(), (x.view(torch.int32) + 0x1000 & -0x2000).view(torch.float32), x)


def _to_e4m3(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)


def _split_mix(seed: Tensor, position: Tensor) -> Tensor:
    """The high word of SplitMix64's output at `position`. Its unsigned arithmetic is done in int64."""
    z = seed + (position + 1) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        z = (z ^ z >> shift & 2 ** (64 - shift) - 1) * factor
    return (z >> 32).to(torch.int32)


_FUNCTIONS = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh "
    "erf erfc erfinv lgamma i0"
)

# `where`, `cast` and `bitcast` mix dtypes, so `ir.values` has a function for each.
OPS: dict[str, Op] = {
    "add": Op(2, "if", torch.add),
    "sub": Op(2, "if", torch.sub),
    "mul": Op(2, "if", torch.mul),
    "neg": Op(1, "if", torch.neg),
    "abs": Op(1, "if", torch.abs),
    "fma": Op(3, "f", _fma),  # a * b + c with one rounding; no other operations are ever contracted
    "div": Op(2, "f", torch.div, 10),
    "maximum": Op(2, "if", torch.maximum),  # NaN wins
    "minimum": Op(2, "if", torch.minimum),
    "floordiv": Op(2, "i", _total(torch.floor_divide), 25),
    "mod": Op(2, "i", _total(torch.remainder), 25),
    "truncdiv": Op(2, "i", _total(lambda a, b: torch.div(a, b, rounding_mode="trunc")), 20),
    "fmod": Op(2, "if", _total(torch.fmod), 20),
    "bit_and": Op(2, "bi", torch.bitwise_and),
    "bit_or": Op(2, "bi", torch.bitwise_or),
    "bit_xor": Op(2, "bi", torch.bitwise_xor),
    "bit_not": Op(1, "bi", torch.bitwise_not),
    "shift_left": Op(2, "i", torch.bitwise_left_shift),  # the count must be less than the width
    "shift_right": Op(2, "i", torch.bitwise_right_shift),
    **{name: Op(2, "if", getattr(torch, name), result=torch.bool) for name in INEQUALITIES},
    **{name: Op(2, "bif", getattr(torch, name), result=torch.bool) for name in ("eq", "ne")},
    **{name: Op(1, "f", getattr(torch, name), 2) for name in ("floor", "ceil", "trunc", "round")},
    **{name: Op(1, "f", getattr(torch, name), 20) for name in _FUNCTIONS.split()},
    **{name: Op(2, "f", getattr(torch, name), 30) for name in ("pow", "atan2", "hypot", "nextafter")},
    **{name: Op(1, "f", getattr(torch.special, name), 40) for name in ("erfcx", "i1")},
    "sqrt": Op(1, "f", torch.sqrt, 10),
    "rsqrt": Op(1, "f", torch.rsqrt, 4),
    "copysign": Op(2, "f", torch.copysign),
    # In float32 these use the special-function unit; in float64 they are exact.
    "fast_div": Op(2, "f", torch.div, 4),  # within 2 ulp
    "fast_exp": Op(1, "f", torch.exp, 4),  # within 2 + |x| ulp; subnormal results flush to zero
    "fast_tanh": Op(1, "f", torch.tanh, 4),  # relative error 2**-11: only for results rounded to bfloat16
    "tf32": Op(1, "f", _to_tf32, 2),  # of float32: to 11 significant bits, with ties away from zero
    "e4m3": Op(1, "f", _to_e4m3, 1, torch.uint8),  # of float32: the bits of the nearest float8_e4m3fn
    "random_bits": Op(2, "i", _split_mix, 24, torch.int32),  # of an int64 seed and position
}
