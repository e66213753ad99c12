"""The few Triton functions that kernels call for a scalar operation."""

import math

from millihenry.runtime.emulation import nibbles_assembly


def _assembly(name: str, note: str, text: str, registers: str, operand: str, dtype: str, pack: int) -> str:
    call = f'tl.inline_asm_elementwise("{text}", "{registers}", [{operand}], tl.{dtype}, True, {pack})'
    return f"def {name}(x):\n    # {note}\n    return {call}"


def _instruction(name: str, text: str) -> str:
    """Triton wants a result, and keeps what is not pure in its place."""
    return f'def {name}():\n    return tl.inline_asm_elementwise("{text} // $0", "=r", [], tl.int32, False, 1)'


_MULTIPLY_ATOMICALLY = """def atomic_mul(pointers, values, mask, spare, BITS: tl.constexpr):
    # Compare-and-swap takes no mask, so a finished lane swaps an element for itself.
    words = tl.where(mask, pointers, spare).to(tl.pointer_type(BITS))
    seen = tl.load(words, volatile=True)
    while tl.max(mask.to(tl.int32)) > 0:
        product = (seen.to(values.dtype, bitcast=True) * values).to(BITS, bitcast=True)
        found = tl.atomic_cas(words, seen, tl.where(mask, product, seen), sem="relaxed")
        mask = mask & (found != seen)
        seen = found"""

_RANDOM_BITS = """def random_bits(seed, position):
    # SplitMix64, in under half of Philox's instructions.
    z = seed.to(tl.uint64) + (position + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9
    z = (z ^ z >> 27) * 0x94D049BB133111EB
    return ((z ^ z >> 31) >> 32).to(tl.int32)"""

_PAIRS = "Two at a time: one alone costs as much."
SUBROUTINES = {
    "atomic_mul": _MULTIPLY_ATOMICALLY,
    "random_bits": _RANDOM_BITS,
    "plus_zero": _assembly("plus_zero", "Triton cannot move it.", "add.rn.f32 $0, $1, 0.0;", "=r,r", "x", "float32", 1),
    "launch_dependents": _instruction("launch_dependents", "griddepcontrol.launch_dependents;"),
    "wait_for_earlier": _instruction("wait_for_earlier", "griddepcontrol.wait;"),
    "floor_divide": "def floor_divide(a, b):\n    inexact = (a % b != 0) & ((a < 0) != (b < 0))\n"
    "    return tl.where(inexact, a // b - 1, a // b)",
    "floor_modulo": "def floor_modulo(a, b):\n    rest = a % b\n"
    "    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)",
    "to_bfloat16": _assembly("to_bfloat16", _PAIRS, "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", "x", "bfloat16", 2),
    "to_float16": _assembly("to_float16", _PAIRS, "cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", "x", "float16", 2),
    **{
        (name := f"{half}_nibble_{dtype}"): _assembly(
            name, f"{offset} plus the nibble.", nibbles_assembly(shift, high), "=r,=r,r", "x", dtype, 4
        )
        for half, shift in (("low", 0), ("high", 4))
        for dtype, offset, high in (("bfloat16", 128, 0x43), ("float16", 1024, 0x64))
    },
    "fast_exp": _assembly(
        "fast_exp", "2 ** (x * log2(e))", "ex2.approx.ftz.f32 $0, $1;", "=r,r", f"x * {math.log2(math.e)}", "float32", 1
    ),
    "tf32": _assembly("tf32", "Tensor cores would truncate.", "cvt.rna.tf32.f32 $0, $1;", "=r,r", "x", "float32", 1),
    "e4m3": _assembly("e4m3", _PAIRS, "cvt.rn.satfinite.e4m3x2.f32 $0, $2, $1;", "=h,r,r", "x", "uint8", 2),
    "fast_tanh": _assembly("fast_tanh", "Good to 11 bits.", "tanh.approx.f32 $0, $1;", "=r,r", "x", "float32", 1),
}
