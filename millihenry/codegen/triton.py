"""Spells the kernel IR as a Triton module."""

import math
from collections.abc import Iterable, Iterator

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen.subroutines import SUBROUTINES
from millihenry.ir.ops import FLOAT8S, HALVES, SIGNED, kind

_HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"

# In a kernel's body, and in its signature.
_TYPES = {
    torch.bool: ("int1", "i1"),
    torch.uint8: ("uint8", "u8"),
    torch.int8: ("int8", "i8"),
    torch.int16: ("int16", "i16"),
    torch.int32: ("int32", "i32"),
    torch.int64: ("int64", "i64"),
    **dict.fromkeys(FLOAT8S, ("uint8", "u8")),  # kernels only move their bits
    torch.float16: ("float16", "fp16"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32"),
    torch.float64: ("float64", "fp64"),
}

# Python's, from the loosest.
_INFIX = [
    {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    {"bit_or": "|"},
    {"bit_xor": "^"},
    {"bit_and": "&"},
    {"shift_left": "<<", "shift_right": ">>"},
    {"add": "+", "sub": "-"},
    {"mul": "*", "fast_div": "/", "truncdiv": "//", "integer_fmod": "%"},
]
_PRECEDENCE = {name: (level, sign) for level, signs in enumerate(_INFIX) for name, sign in signs.items()}
_PREFIX, _ATOM = len(_INFIX), len(_INFIX) + 1

# What an operation is called for some operands: another operation, a subroutine, or a function of Triton's.
_ANY_DTYPE = {name: f"tl.{name}" for name in ("where", "abs", "fma", "floor", "ceil", "maximum", "minimum", "permute")}
_INTEGER = {"floordiv": "floor_divide", "mod": "floor_modulo", "fmod": "integer_fmod"}
_FLOAT = {
    "div": "fast_div",
    "round": "libdevice.rint",
    "i0": "libdevice.cyl_bessel_i0",
    "i1": "libdevice.cyl_bessel_i1",
    "fast_exp": "libdevice.exp",
    "fast_tanh": "libdevice.tanh",
}
_FLOAT32 = _FLOAT | {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn", "fast_exp": "fast_exp", "fast_tanh": "fast_tanh"}
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min"}
_ATOMICS = {"add": "add", "maximum": "max", "minimum": "min", "exchange": "xchg"}


def signature_name(dtype: torch.dtype) -> str:
    return _TYPES[dtype][1]


def source(function: K.Function) -> str:
    """With the functions that it calls."""
    printer = _Printer()
    printer.name(function)
    return "\n\n\n@triton.jit\n".join([_HEADER, *printer.definitions.values()]) + "\n"


def _type(dtype: torch.dtype) -> str:
    return f"tl.{_TYPES[dtype][0]}"


def _sizes(shape: K.Shape) -> list[int]:
    return [side.size for side in shape]


def _number(text: str) -> str:
    return f'float("{text}")' if text.lstrip("-") in ("inf", "nan") else text


class _Printer:
    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def name(self, function: K.Function) -> str:
        if function.name not in self.definitions:
            ending = [f"    return {self.all(function.results)}"] * bool(function.results)
            lines = [f"def {function.name}({self.all(function.parameters)}):", *self.indented(function.body), *ending]
            self.definitions[function.name] = "\n".join(lines)
        return function.name

    def indented(self, body: K.Body) -> list[str]:
        return [f"    {line}" for statement in body for line in self.lines(statement)]

    def lines(self, statement: K.Statement) -> Iterator[str]:
        match statement:
            case K.Assign(targets, values):
                yield f"{self.all(targets)} = {self.all(values)}"
            case K.Store(pointers, value, mask, policy):
                yield self.call("tl.store", pointers, value, mask, eviction_policy=policy and f'"{policy}"')
            case K.Assert(condition, message):
                yield self.call("tl.device_assert", condition, ascii(message))
            case K.Barrier():
                yield "tl.debug_barrier()"
            case K.Call(function, arguments):
                yield self.call(self.name(function), *arguments)
            case K.TileStore(descriptor, starts, value):
                yield self.call(f"{descriptor.name}.store", f"[{self.all(starts)}]", value)
            case K.For(counter, start, stop, step, stages, body, flatten):
                steps = self.call(
                    "tl.range" if stages else "range", start, stop, step, num_stages=stages, flatten=flatten
                )
                yield from (f"for {counter.name} in {steps}:", *self.indented(body))
            case K.While(condition, body):
                yield from (f"while {self.text(condition)}:", *self.indented(body))
            case K.If(condition, body, otherwise):
                yield from (f"if {self.text(condition)}:", *self.indented(body))
                yield from ("else:", *self.indented(otherwise)) if otherwise else ()
            case _:
                yield self.text(statement)

    def all(self, blocks: Iterable[K.Expr]) -> str:
        return ", ".join(map(self.text, blocks))

    def call(self, name: str, *arguments: object, **keywords: object) -> str:
        """Arguments that are None, and keywords that are False, are left out."""
        if name in SUBROUTINES:
            self.definitions.setdefault(name, SUBROUTINES[name])
        given = [*(("", x) for x in arguments), *((f"{key}=", x) for key, x in keywords.items() if x is not False)]
        texts = (f"{key}{self.text(x) if isinstance(x, K.Expr) else x}" for key, x in given if x is not None)
        return f"{name}({', '.join(texts)})"

    def text(self, block: K.Expr, least: int = 0) -> str:
        """In parentheses if it binds more loosely than `least`."""
        level, text = self.operation(block) if isinstance(block, K.Op) else (_ATOM, self.primary(block))
        return f"({text})" if level < least else text

    def primary(self, block: K.Expr) -> str:
        match block:
            case K.Var(name):
                return name
            case K.Literal(text):
                return _number(text)
            case K.Full(value, dtype, shape) if dtype in FLOAT8S:
                bits = torch.tensor(value.value, device="cpu").to(dtype).view(torch.uint8).item()
                return self.call("tl.full", _sizes(shape), bits, "tl.uint8")
            case K.Full(value, dtype, shape):
                is_tiny = math.isfinite(value.value) and 0 < abs(value.value) < torch.finfo(torch.float32).tiny
                wide = torch.float32 if dtype in HALVES else torch.float64 if is_tiny else None  # or it is flushed
                full = self.call("tl.full", _sizes(shape), _number(value.text), _type(wide or dtype))
                return full + f".to({_type(dtype)})" * bool(wide)
            case K.Arange(position, shape):
                slices = ", ".join(":" if n == position else "None" for n in range(len(shape)))
                return f"tl.arange(0, {shape[position].size})" + f"[{slices}]" * (len(shape) > 1)
            case K.Load(pointers, mask, other, policy):
                hint = {"volatile": True} if policy == "volatile" else {"eviction_policy": policy and f'"{policy}"'}
                return self.call("tl.load", pointers, mask, other=other, **hint)
            case K.TileLoad(descriptor, starts):
                return self.call(f"{descriptor.name}.load", f"[{self.all(starts)}]")
            case K.Dot(left, right, total, is_tf32):
                precision = '"tf32"' if is_tf32 else '"ieee"'  # Triton's default would round float32
                return self.call("tl.dot", left, right, total, input_precision=precision, out_dtype=_type(total.dtype))
            case K.Atomic("mul", buffer, pointers, value, mask):
                return self.call("atomic_mul", pointers, value, mask, buffer, _type(SIGNED[value.dtype.itemsize]))
            case K.Atomic(combine, _, pointers, value, mask):
                return self.call(f"tl.atomic_{_ATOMICS[combine]}", pointers, value, mask, sem='"relaxed"')
            case K.Reduce(str(name), (operand,), position, keeps_rank):
                return self.call(f"tl.{_REDUCTIONS[name]}", operand, axis=position, keep_dims=keeps_rank)
            case K.Reduce(K.Function() as combiner, operands, position, keeps_rank):
                along = {"combine_fn": self.name(combiner), "axis": str(position), "keep_dims": keeps_rank}
                return self.call("tl.reduce", self.several(operands), **along)
            case K.Scan(combiner, operands, position, reverse):
                arguments = self.several(operands), position, self.name(combiner)
                return self.call("tl.associative_scan", *arguments, reverse=reverse)
        raise AssertionError(f"cannot spell {block}")

    def several(self, blocks: tuple[K.Expr, ...]) -> str:
        return self.all(blocks) if len(blocks) == 1 else f"({self.all(blocks)})"

    def operation(self, block: K.Op) -> tuple[int, str]:
        name, operands, dtype = block.name, block.operands, block.dtype
        match name:
            case "program_id" | "num_programs":
                return _ATOM, f"tl.{name}(0)"
            case "same":
                return _ATOM, self.text(operands[0], _ATOM)
            case "broadcast" | "reshape":
                return _ATOM, self.call(f"tl.{name}" + "_to" * (name == "broadcast"), *operands, _sizes(block.shape))
            case "expand":
                slices = ", ".join("None" if side.size == 1 else ":" for side in block.shape)
                return _ATOM, f"{self.text(operands[0], _ATOM)}[{slices}]"
            case "contiguous":  # the pointers, and for each dimension the most consecutive elements for a thread
                return _ATOM, self.call("tl.max_contiguous", operands[0], f"[{self.all(operands[1:])}]")
            case "labelled":  # an int32, by an instruction that differs from those with other labels
                copy, value = f'"mov.b32 $0, $1; // {self.text(operands[1])}"', f"[{self.text(operands[0])}]"
                return _ATOM, f'tl.inline_asm_elementwise({copy}, "=r,r", {value}, tl.int32, False, 1)'
            case "neg" | "bit_not":
                return _PREFIX, "-~"[name == "bit_not"] + self.text(operands[0], _PREFIX)
            case "cast" if dtype in HALVES and operands[0].dtype == torch.float32 and block.shape:
                return _ATOM, self.call(f"to_{_TYPES[dtype][0]}", *operands)
            case "cast" | "bitcast":
                return _ATOM, self.call(f"{self.text(operands[0], _ATOM)}.to", _type(dtype), bitcast=name == "bitcast")
        given = next((x.dtype for x in reversed(operands) if not isinstance(x, K.Literal)), dtype)
        special = _INTEGER if kind(given) != "f" else _FLOAT32 if given == torch.float32 else _FLOAT
        spelled = special.get(name) or _ANY_DTYPE.get(name, name)
        if spelled in _PRECEDENCE:
            level, sign = _PRECEDENCE[spelled]
            return level, f"{self.text(operands[0], max(level, 1))} {sign} {self.text(operands[1], level + 1)}"
        keeps_nan = kind(given) == "f" and name in ("maximum", "minimum") and "tl.PropagateNan.ALL"
        function = spelled if "." in spelled or spelled in SUBROUTINES else f"libdevice.{spelled}"
        return _ATOM, self.call(function, *operands, propagate_nan=keeps_nan)
