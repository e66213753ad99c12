"""Recasts a nest over flat buffers that are named by position, so that equal layers share a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from millihenry.ir.index.arithmetic import Guard, guard, linearise, normal
from millihenry.ir.index.atoms import Index, indirects_of
from millihenry.ir.program import Effect, Nest, Program, Store
from millihenry.ir.rewrite import Rewriter
from millihenry.ir.values import Buffer, Load, Value


class _Addressing(Rewriter):
    def __init__(self, program: Program, flat: dict[Buffer, Buffer]) -> None:
        super().__init__()
        self.program, self.flat = program, flat

    def locate(self, buffer: Buffer, index: Sequence[Index], conditions: Guard) -> tuple[Buffer, tuple[Index], Guard]:
        # An access that is hoisted out of an empty loop, or whose bad index became 0, must not touch an empty buffer.
        sizes = [size for i, size in zip(index, buffer.shape, strict=True) if getattr(i, "extent", None) != size]
        sizes += [symbol.below for symbol in indirects_of(*index)]
        address = linearise(index, self.program.strides_of(buffer))
        return self.flat[buffer], (address,), guard(*conditions, *(size - 1 for size in sizes))

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        return Load(*self.locate(buffer, index, conditions))

    def effect(self, effect: Effect) -> Effect:
        effect = effect.rebuilt(self)
        if not isinstance(effect, Store):
            return effect
        buffer, index, conditions = self.locate(effect.buffer, effect.index, effect.guard)
        return replace(effect, buffer=buffer, index=index, guard=conditions, base=None)


def span(shape: Sequence[Index], strides: Sequence[Index]) -> Index:
    """Elements from the first of a non-empty tensor to just past its last."""
    return normal(1 + linearise([size - 1 for size in shape], strides))


def addressed(nest: Nest, program: Program) -> tuple[tuple[Effect, ...], dict[Buffer, Buffer]]:
    """The effects over flat buffers, and the flat buffer for each real one. Equal layers give equal effects."""
    flat = {}
    for prefix, buffers in (("in", [load.buffer for load in nest.loads]), ("out", nest.writes)):
        for number, buffer in enumerate(dict.fromkeys(buffers)):
            length = span(buffer.shape, program.strides_of(buffer))
            flat[buffer] = Buffer(f"{prefix}{number}", buffer.dtype, (length,), buffer.place and "python")
    return tuple(map(_Addressing(program, flat).effect, nest.effects)), flat
