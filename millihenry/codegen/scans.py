"""Writes scans: within a block, with a carry from step to step of a loop, and across programs by looking back."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from millihenry.codegen import scalars
from millihenry.codegen.emitter import Emitter, as_tuple
from millihenry.codegen.tiling import WARP
from millihenry.codegen.writer import Register, Scope
from millihenry.ir.atoms import Axis, Index
from millihenry.ir.folds import combined, combiner
from millihenry.ir.index import normal, prod
from millihenry.ir.values import (
    Combine,
    Fold,
    Holds,
    Node,
    Value,
    apply,
    bitcast,
    cast,
    const,
    where,
)


class ScanEmitter(Emitter):
    def node(self, node: Node, scope: Scope) -> Any:
        return self.scan(node, scope) if isinstance(node, Fold) and node.at is not None else super().node(node, scope)

    def scan(self, fold: Fold, scope: Scope) -> list[str]:
        axis, combine, operands = fold.axis, fold.combine, fold.operands
        if (fold.reverse or self.dims[axis].start != 0) and self.inside([axis]):  # idle lanes come first
            if combine.identity is not None:
                operands = tuple(self.masked(axis, operands, combine.identity))
            else:
                combine, operands = _skipping(combine), (*operands, Holds(tuple(self.inside([axis]))))
        names = self.blocks_of(operands, fold.axes, scope)
        reverse = fold.reverse and axis not in self.mirrored
        if axis in self.lanes:
            names = self.scan_lanes(combine, names, axis, self.shape(fold.axes), reverse, scope)
        if self.modes[axis] == "held":
            return names
        partial = [Register(name, value.dtype, fold.axes) for name, value in zip(names, operands, strict=True)]
        last = f"{self.arange(axis, self.blocks[axis])} == {0 if reverse else self.blocks[axis] - 1}"

        def ends(values: Sequence[Value]) -> list[Value]:
            return [self.one_lane(value, axis, last, fold.axes, scope) for value in values]

        def after(carry: Sequence[Value], started: str, values: Sequence[Value]) -> list[Value]:
            flag = Register(self.assign(scope, started, "m"), torch.bool, frozenset())
            return [where(flag, *pair) for pair in zip(combined(combine, carry, values), values, strict=True)]

        if self.modes[axis] == "chain":
            result = self.look_back(fold, combine, ends(partial), after, scope)(partial)
        else:
            assert scope.axis is axis and scope.parent is not None
            shape = self.shape(fold.axes - {axis})
            starts = [scalars.filled(shape, const(0, value.dtype)) for value in operands]
            carry = [
                Register(self.assign(scope.parent, start, "carry"), value.dtype, fold.axes)
                for start, value in zip(starts, operands, strict=True)
            ]
            result = after(carry, f"{scope.names['counter']} > 0", partial)
            new = [self.value(end, scope) for end in ends(result)]
            scope.lines.append(f"{', '.join(register.name for register in carry)} = {', '.join(new)}")
        return [self.value(value, scope) for value in result]

    def scan_lanes(
        self, combine: Combine, blocks: list[str], axis: Axis, shape: list[int], reverse: bool, scope: Scope
    ) -> list[str]:
        """Without its dimensions of size 1: Triton may repeat threads along one, and then shuffles the wrong lanes."""
        kept = [size for size in shape if size > 1]
        position = sum(size > 1 for size in shape[: self.position(axis)])
        options = f"{position}, {self.function(combine)}" + ", reverse=True" * reverse
        blocks = blocks if kept == shape else [f"tl.reshape({block}, {kept})" for block in blocks]
        names = self.unpack(scope, f"tl.associative_scan({as_tuple(blocks)}, {options})", len(blocks))
        return names if kept == shape else [self.assign(scope, f"tl.reshape({name}, {shape})") for name in names]

    def one_lane(self, value: Value, axis: Axis, chosen: str, axes: frozenset[Axis], scope: Scope) -> Value:
        """The value where `chosen` holds along `axis`, bit for bit. Its `axes` still say where it is computed."""
        if axis not in self.lanes:
            return value
        text = f"tl.sum(tl.where({chosen}, {self.value(_to_bits(value), scope)}, 0), {self.along(axis, axes)})"
        bits = Register(self.assign(scope, text), _to_bits(value).dtype, axes)
        return _from_bits(bits, value.dtype)

    def look_back(
        self, fold: Fold, combine: Combine, totals: list[Value], after: Callable[..., list[Value]], scope: Scope
    ) -> Callable[[Sequence[Value]], list[Value]]:
        """A scan across programs, in one pass. Returns what applies the earlier tiles' carry to this one's values.

        Tile k publishes its own total in slot k + 1, except that the last tile of each window publishes the total of
        all tiles so far. So a tile combines the slots from its window's first up to its own, always in the same order.
        A slot holds 32 bits of data beside a flag in each word, so no fence is needed.
        """
        axis, tile = fold.axis, self.operand(self.tile[fold.axis], scope)
        others = [other for other in self.tiles if other is not axis]
        beside = math.prod(self.blocks[other] for other in others)
        window = max(WARP * self.tiling.warps // beside, 2)  # a slot for each thread, so that none has a stale copy
        padded = [self.tiles[other] * self.blocks[other] for other in others]
        row: Index = 0
        for other, extent in zip(others, padded, strict=True):
            row = row * extent + other
        plane = prod([*padded, self.tiles[axis] + 1])
        words = [word for total in totals for word in _words(total)]
        starts = [
            self.operand(normal(self.scratch + n * plane + row * (self.tiles[axis] + 1)), scope)
            for n in range(len(words))
        ]
        self.scratch = normal(self.scratch + len(words) * plane)
        closes = self.assign(scope, f"({tile} + 1) % {window} == 0" if tile != "0" else "program < 0", "m")

        def publish(values: Sequence[Value], when: str) -> None:
            for start, word in zip(starts, (word for value in values for word in _words(value)), strict=True):
                flagged = self.value(word | 1 << 32, scope)
                scope.lines.append(
                    f'tl.atomic_xchg(scratch + ({start} + {tile} + 1), {flagged}, {when}, sem="relaxed")'
                )

        publish(totals, f"~{closes}")
        slots = self.assign(scope, f"{tile} // {window} * {window} + {self.arange(axis, window)}", "j")
        wanted = self.assign(scope, f"({slots} > 0) & ({slots} <= {tile})", "m")
        names = [self.fresh("word") for _ in words]
        reads = [
            f"{name} = tl.load(scratch + ({start} + {slots}), {wanted}, other={1 << 32}, volatile=True)"
            for name, start in zip(names, starts, strict=True)
        ]
        scope.lines += reads
        scope.block(f"while tl.min(({' & '.join(names)}) >> 32) == 0:", reads)
        pieces = iter(Register(name, torch.int64, fold.axes) for name in names)
        found = [_from_words([next(pieces) for _ in _words(total)], total.dtype) for total in totals]
        blocks = [*(self.value(value, scope) for value in found), f"{wanted} & ({names[0]} != 0)"]
        shape = [window if each is axis else size for each, size in zip(self.lanes, self.shape(fold.axes), strict=True)]
        scanned = self.scan_lanes(_skipping(combine), blocks, axis, shape, False, scope)
        carry = [
            self.one_lane(Register(name, total.dtype, fold.axes), axis, f"{slots} == {tile}", fold.axes, scope)
            for name, total in zip(scanned, totals, strict=False)
        ]
        started = f"{tile} > 0" if tile != "0" else "program < 0"
        publish(after(carry, started, totals), closes)
        return lambda values: after(carry, started, values)


def _skipping(combine: Combine) -> Combine:
    """The combine function with one more leaf, a flag: tuples whose flag is off are passed over."""

    def merge(a: Sequence[Value], b: Sequence[Value]) -> list[Value]:
        both = combined(combine, a[:-1], b[:-1])
        return [*(where(a[-1], where(b[-1], c, x), y) for c, x, y in zip(both, a, b, strict=False)), a[-1] | b[-1]]

    return combiner(merge, [*(result.dtype for result in combine.results), torch.bool])


def _to_bits(value: Value) -> Value:
    if value.dtype.is_floating_point:
        value = bitcast(value, scalars.SIGNED[value.dtype.itemsize])
    return value if value.dtype == torch.int64 else cast(value, torch.int32)


def _from_bits(bits: Value, dtype: torch.dtype) -> Value:
    return bitcast(cast(bits, scalars.SIGNED[dtype.itemsize]), dtype) if dtype.is_floating_point else cast(bits, dtype)


def _words(value: Value) -> list[Value]:
    bits = cast(_to_bits(value), torch.int64)
    return [apply("shift_right", bits, shift) & 0xFFFFFFFF for shift in range(0, 8 * value.dtype.itemsize, 32)]


def _from_words(words: list[Value], dtype: torch.dtype) -> Value:
    bits = words[0] & 0xFFFFFFFF
    return _from_bits(bits if len(words) == 1 else bits | apply("shift_left", words[1], 32), dtype)
