"""What a GPU computes, on numpy arrays, where Triton's interpreter has no answer, a wrong one or a slow one."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

Array = np.ndarray
Combiner = Callable[[list[Array], list[Array]], Sequence[Array]]


def round_to_bfloat16(x: Array) -> Array:
    """The bits of the nearest bfloat16 to a float32; ties go to even."""
    bits = x.view(np.uint32)
    return np.where(np.isnan(x), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def widen_bfloat16(bits: Array) -> Array:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two float64 of 26 bits each that add up to `x`, so that their products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def fma(x: Array, y: Array, z: Array) -> Array:
    """`x * y + z` without rounding the product."""
    if x.dtype != np.float64:
        return (x.astype(np.float64) * y + z).astype(x.dtype)
    product = x * y
    (x_high, x_low), (y_high, y_low) = _halves(x), _halves(y)
    product_error = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total = product + z
    z_part = total - product
    error = (product - (total - z_part)) + (z - z_part) + product_error
    return np.where(np.isfinite(error) & (error != 0), total + error, total)


def dot(a: Array, b: Array, total: Array) -> Array:
    """As on tensor cores, each 16 products are added to the total with one rounding, whatever the blocks' shapes."""
    if total.dtype != np.float32 or a.shape[-1] % 16 or a.ndim != 2:
        return np.matmul(a, b, dtype=total.dtype) + total
    left, right = a.reshape(len(a), -1, 16).swapaxes(0, 1), b.reshape(-1, 16, b.shape[1])
    for part in np.matmul(left.astype(np.float64), right.astype(np.float64)):
        total = (total + part).astype(np.float32)
    return total


def reduce(combine: Combiner, xs: list[Array]) -> list[Array]:
    """Over axis 0, whose length is a power of two. As on a GPU, operands meet in a tree and out of order."""
    while half := len(xs[0]) // 2:
        xs = list(combine([x[:half] for x in xs], [x[half:] for x in xs]))
    return [x[0] for x in xs]


def scan(combine: Combiner, xs: list[Array]) -> list[Array]:
    """Over axis 0, in log n steps that each keep the earlier operand on the left and the block's shape whole."""
    distance = 1
    while distance < len(xs[0]):
        combined = combine([np.concatenate([x[:distance], x[:-distance]]) for x in xs], xs)
        xs = [np.concatenate([x[:distance], new[distance:]]) for x, new in zip(xs, combined, strict=True)]
        distance *= 2
    return xs


def _flush(x: Array) -> Array:
    return np.where(np.abs(x) < np.finfo(np.float32).tiny, x * 0, x)


def _ilogb(x: Array) -> Array:
    limits = np.iinfo(np.int32)
    return np.select([np.isinf(x), np.isnan(x) | (x == 0)], [limits.max, limits.min], np.frexp(x)[1] - 1)


def _through_torch(function: Callable[..., torch.Tensor]) -> Callable[..., Array]:
    return lambda *xs: function(*(torch.from_numpy(x.copy()) for x in xs)).numpy()


def nibbles_assembly(shift: int, high: int) -> str:
    """From a nibble of each of four bytes, four 16-bit words that have `high` as their upper byte."""
    words = (f"prmt.b32 ${n}, low, {high}, {bytes_:#x};" for n, bytes_ in enumerate((0x4140, 0x4342)))
    return f"{{ .reg .b32 low; shr.b32 low, $2, {shift}; and.b32 low, low, 0x0F0F0F0F; {' '.join(words)} }}"


def _nibbles(shift: int, high: int, x: Array) -> Array:
    return (x.view(np.uint8) >> shift & 15).astype(np.uint16) | high << 8


# By instruction, without its comment. A bfloat16 result is its bits.
ASSEMBLY: dict[str, Callable[..., Array]] = {
    **{f"griddepcontrol.{name};": lambda: np.zeros(1, np.int32) for name in ("launch_dependents", "wait")},
    **{nibbles_assembly(n, high): functools.partial(_nibbles, n, high) for n in (0, 4) for high in (0x43, 0x64)},
    "cvt.rn.bf16x2.f32 $0, $2, $1;": round_to_bfloat16,
    "cvt.rn.f16x2.f32 $0, $2, $1;": lambda x: x.astype(np.float16),
    "cvt.rna.tf32.f32 $0, $1;": lambda x: np.where(
        np.isfinite(x), (x.view(np.int32) + 0x1000 & -0x2000).view(x.dtype), x
    ),
    "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;": _through_torch(
        lambda x: x.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    ),
    "add.rn.f32 $0, $1, 0.0;": lambda x: x + np.float32(0),
    "mov.b32 $0, $1;": np.copy,
    "tanh.approx.f32 $0, $1;": np.tanh,
    "ex2.approx.ftz.f32 $0, $1;": lambda x: _flush(np.exp2(x)),
    "rcp.approx.ftz.f32 $0, $1;": lambda x: _flush(1 / _flush(x)),
}

_IN_TORCH = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
_IN_TORCH += " erf erfc erfinv lgamma pow rsqrt"
_IN_NUMPY = "sqrt cbrt fmod rint trunc floor ceil copysign nextafter hypot ldexp isnan isinf"

LIBDEVICE: dict[str, Callable[..., Array]] = {
    **{name: _through_torch(getattr(torch, name)) for name in _IN_TORCH.split()},
    **{name: getattr(np, name) for name in _IN_NUMPY.split()},
    **{name: _through_torch(getattr(torch.special, f"bessel_{name}")) for name in ("j0", "j1", "y0", "y1")},
    "cyl_bessel_i0": _through_torch(torch.special.i0),
    "cyl_bessel_i1": _through_torch(torch.special.i1),
    "erfcx": _through_torch(torch.special.erfcx),
    "nearbyint": np.rint,
    "fast_dividef": lambda x, y: np.where(np.abs(y) > 2.0**126, x * 0 * np.sign(y), x / y),
    "signbit": lambda x: np.signbit(x).astype(np.int32),
    "ilogb": lambda x: _ilogb(x).astype(np.int32),
}
