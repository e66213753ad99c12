"""The reference interpreter: what a program means. It is simple rather than fast, and ignores `homes`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor

from millihenry.ir.binding import bindings
from millihenry.ir.index.atoms import Index, Size, indirects_of
from millihenry.ir.interpreter_points import Points, evaluate
from millihenry.ir.ops import HALVES, kind
from millihenry.ir.program import Call, Check, Effect, Nest, Opaque, Operand, Program, Store, View, roots_of
from millihenry.ir.values import Buffer, IRError

Resolver = Callable[[str], Callable[..., Any]]
POISON = {"f": math.nan, "i": 0x55, "b": True}  # what an element holds if no store writes it
SCATTERS = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


def interpret(
    program: Program, args: Sequence[Any], resolve: Resolver, device: torch.device | str | None = None
) -> list[Any]:
    """Run a program, on the device of its tensors unless one is given. `resolve` finds an operator by its name.

    A failed check raises IndexError. An access outside a buffer raises IRError, unless a check fails too.
    """
    if device is None:
        given = [*zip(program.inputs, args, strict=False), *program.constants.items()]
        device = next((x.device for key, x in given if isinstance(x, Tensor) and _is_local(key)), "cpu")
    with torch.no_grad():
        return _Run(program, resolve, torch.device(device), None).call(args)


def _is_local(operand: Operand) -> bool:
    return isinstance(operand, Buffer) and not operand.place


class _Run:
    """One execution of a program."""

    def __init__(self, program: Program, resolve: Resolver, device: torch.device, outer: _Run | None) -> None:
        self.program, self.resolve, self.device, self.outer = program, resolve, device, outer
        self.sizes: dict[Size, int] = dict(outer.sizes) if outer else {}
        self.faults: list[str] = outer.faults if outer else []
        self.held: dict[Buffer | Opaque, Any] = {}

    def call(self, args: Sequence[Any]) -> list[Any]:
        program = self.program
        if len(args) != len(program.inputs):
            raise TypeError(f"the program takes {len(program.inputs)} arguments, not {len(args)}")
        self.receive([*zip(program.inputs, args, strict=True), *program.constants.items()])
        for statement in program.body:
            if isinstance(statement, Nest):
                self.nest(statement)
            else:
                self.invoke(statement)
        if self.faults and self.outer is None:
            raise IRError(self.faults[0])
        outputs = [self.operand(output) for output in program.outputs]
        for target, final in [(target, self.operand(final).clone()) for target, final in program.updates.items()]:
            _overwrite(args[program.inputs.index(target)], final)
        return outputs

    def receive(self, pairs: Sequence[tuple[Operand, Any]]) -> None:
        """Give inputs or results their values, and bind the sizes that those determine."""
        for found in bindings([operand for operand, _ in pairs], self.program.strides, self.sizes):
            value = pairs[found.position][1]
            if found.source != "value":
                value = (value.shape if found.source == "shape" else value.stride())[found.dim]
            self.sizes[found.size] = (int(value) - self.number(found.offset)) // self.number(found.scale)
        for operand, value in pairs:
            if isinstance(operand, Buffer) and isinstance(value, Tensor) and value.shape == self.numbers(operand.shape):
                strides = self.numbers(self.program.strides_of(operand))
                if any(n > 1 and a != b for n, a, b in zip(value.shape, value.stride(), strides, strict=True)):
                    value = self.laid_out(operand, value)
            if isinstance(operand, Buffer | Opaque):
                self.held[operand] = value

    def size(self, size: Size) -> int:
        if size not in self.sizes:
            raise IRError(f"nothing has bound the size {size.name}")
        return self.sizes[size]

    def number(self, index: Index) -> int:
        return evaluate(index, self.size)

    def numbers(self, indices: Sequence[Index]) -> tuple[int, ...]:
        return tuple(map(self.number, indices))

    def laid_out(self, buffer: Buffer, contents: Tensor) -> Any:
        """A copy, with the buffer's strides and in its place."""
        if buffer.place == "python":
            return contents.item()
        strides, device = self.numbers(self.program.strides_of(buffer)), buffer.place or self.device
        return _overwrite(torch.empty_strided(contents.shape, strides, dtype=contents.dtype, device=device), contents)

    def operand(self, operand: Operand) -> Any:
        match operand:
            case tuple():
                return tuple(map(self.operand, operand))
            case Buffer() | Opaque():
                if operand not in self.held:
                    raise IRError(f"{operand.name} has no value")
                return self.held[operand]
            case View(buffer, shape, strides, offset):
                base = self.operand(buffer)
                start = base.storage_offset() + self.number(offset)
                return base.as_strided(self.numbers(shape), self.numbers(strides), start)
            case Program():
                return lambda *args: tuple(_Run(operand, self.resolve, self.device, self).call(args))
            case sympy.Expr():
                return self.number(operand)
        return operand

    def read(self, buffer: Buffer) -> Tensor:
        value, shape = self.operand(buffer), self.numbers(buffer.shape)
        tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=buffer.dtype)
        if (tensor.dtype, tensor.shape) != (buffer.dtype, shape):
            raise IRError(f"{buffer.name} must be {buffer.dtype}{list(shape)}, not {tensor.dtype}{list(tensor.shape)}")
        return tensor.to(self.device)

    def invoke(self, call: Call) -> None:
        for buffer, base in call.bases:
            self.held[buffer] = self.laid_out(buffer, self.read(base))
        function = self.operand(call.target) if isinstance(call.target, Opaque) else self.resolve(call.target)
        returned = function(*self.operand(call.args), **{name: self.operand(value) for name, value in call.kwargs})
        self.receive(list(_paired(call.results, returned)))

    def nest(self, nest: Nest) -> None:
        outside = Points(self.read, self.size, self.device)
        contents: dict[Buffer, Tensor] = {}  # flat, in row-major order
        for effect in nest.effects:
            lanes = outside
            for axis in effect.axes:
                lanes = lanes.enter(axis)
            if isinstance(effect, Check):
                self.check(effect, lanes)
            else:
                if effect.buffer not in contents:
                    contents[effect.buffer] = self.initial(effect)
                self.store(effect, lanes, contents[effect.buffer])
            self.note_strays(effect, lanes)
        for buffer, flat in contents.items():
            self.held[buffer] = self.laid_out(buffer, flat.to(buffer.dtype).reshape(self.numbers(buffer.shape)))

    def initial(self, store: Store) -> Tensor:
        dtype = store.buffer.dtype
        if store.base is None:
            return torch.full([self.number(store.buffer.numel)], POISON[kind(dtype)], dtype=dtype, device=self.device)
        return self.read(store.base).flatten().to(torch.float32 if store.combine and dtype in HALVES else dtype).clone()

    def store(self, store: Store, lanes: Points, contents: Tensor) -> None:
        flat, valid = lanes.address(store.index, self.numbers(store.buffer.shape))
        wanted = lanes.inside(store.axes) & lanes.holds(store.guard)
        for each in indirects_of(*store.index):  # through a bad index, it writes nowhere
            position = lanes.wrapped(lanes.value(each.source), each.wrap)
            wanted = wanted & (position >= 0) & (position < lanes.index(each.below))
        if (wanted & ~valid).any():
            self.faults.append(f"a store to {store.buffer.name} is outside the buffer")
        chosen, flat, values = torch.broadcast_tensors(wanted & valid, flat, lanes.value(store.value))
        flat, values = flat[chosen], values[chosen].to(contents.dtype)
        if store.combine is None:
            contents[flat] = values
        else:
            contents.scatter_reduce_(0, flat, values, SCATTERS[store.combine])

    def check(self, check: Check, lanes: Points) -> None:
        value, below = lanes.value(check.value), lanes.index(check.below)
        position = lanes.wrapped(value, check.wrap)
        failed = lanes.inside(check.axes) & ((position < 0) | (position >= below))
        if failed.any():
            index, size = (str(int(x.expand(failed.shape)[failed][0])) for x in (value, below))
            raise IndexError(check.message.replace("{index}", index).replace("{size}", size) + "\n  " + check.where())

    def note_strays(self, effect: Effect, lanes: Points) -> None:
        marks = lanes.stray(roots_of(effect))
        if marks is not None and (marks := marks * lanes.inside(effect.axes)).any():
            self.faults.append(f"a load from {lanes.root.missed[int(marks.max()) - 1].name} is outside the buffer")


def _paired(results: Operand, returned: Any) -> Iterator[tuple[Operand, Any]]:
    if isinstance(results, tuple) and results:
        for result, value in zip(results, returned, strict=True):
            yield from _paired(result, value)
    else:
        yield results, returned


def _overwrite(target: Tensor, contents: Tensor) -> Tensor:
    # PyTorch refuses to write along a stride of 0, where the first element stands for all.
    distinct = tuple(slice(None if stride else 1) for stride in target.stride())
    target[distinct].copy_(contents[distinct])
    return target
