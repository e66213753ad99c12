"""Walks a tiled outline and writes its kernel: the grid, the loops, reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from millihenry.codegen import scalars
from millihenry.codegen.memory import MemoryWriter
from millihenry.codegen.outline import Outline, large_accesses
from millihenry.codegen.tiling import WARP, Tiling, longest, must_hold
from millihenry.codegen.writer import Register, Scope, Writer, define
from millihenry.ir.atoms import Axis, Index, axes_of
from millihenry.ir.folds import combined, combiner, simple_op
from millihenry.ir.index import ceildiv, normal, prod, unflatten
from millihenry.ir.program import Check, Effect, Store, roots_of
from millihenry.ir.values import (
    Combine,
    Fold,
    Holds,
    Load,
    Node,
    Param,
    Pick,
    Value,
    apply,
    bitcast,
    cast,
    const,
    walk,
    where,
)


class Emitter(MemoryWriter):
    def __init__(self, outline: Outline, tiling: Tiling, wide: bool, asserts: bool) -> None:
        super().__init__(outline, tiling, wide, asserts)
        self.outline, self.tiling = outline, tiling
        self.backward = {fold.axis for fold in outline.nest.folds if fold.at is not None and fold.reverse}
        # Triton reverses a scan by many shuffles. Where no vector access is at stake, the lanes count down instead.
        self.mirrored = {
            axis for axis in self.backward if not self.dims[axis].contiguous and not must_hold(outline, self.dims[axis])
        }
        self.functions: dict[Combine, tuple[str, str]] = {}
        self.tiles = {
            axis: ceildiv(longest(dim), self.blocks[axis])
            for axis, dim in self.dims.items()
            if self.modes[axis] in ("grid", "chain")
        }
        self.programs = prod(self.tiles.values())
        self.program = Axis("program", self.programs)
        self.tile = dict(zip(self.tiles, unflatten(self.program, list(self.tiles.values())), strict=True))
        self.scratch: Index = int("chain" in tiling.modes)  # zeroed 64-bit words; the first hands out tickets
        self.body = Scope()

    def write(self, fenced: bool) -> None:
        """With `fenced`, some store overwrites what the kernel reads."""
        self.fenced = fenced
        # A program may wait only for those that have started, so a chain numbers them as they do.
        number = 'tl.atomic_add(scratch, 1, sem="relaxed")' if self.scratch else "tl.program_id(0)"
        self.body.lines.append(f"program = {number}.to({self.index_type})")
        self.body.names[self.program] = "program"
        for axis, mode in self.modes.items():
            if mode != "loop":
                tile = self.tile.get(axis, 0)
                tile = self.tiles[axis] - 1 - tile if mode == "chain" and axis in self.backward else tile
                self.bind(axis, self.operand(normal(tile * self.blocks[axis]), self.body), self.body)
        self.effects(self.outline.nest.effects, self.body)

    def arange(self, axis: Axis, length: int) -> str:
        position = ", ".join(":" if other is axis else "None" for other in self.lanes)
        return f"tl.arange(0, {length})" + f"[{position}]" * (len(self.lanes) > 1)

    def bind(self, axis: Axis, first: str, scope: Scope) -> None:
        if axis in self.lanes:
            lanes = self.arange(axis, self.lanes[axis]) + ".to(tl.int64)" * (self.index_dtype == torch.int64)
            lanes = f"({self.lanes[axis] - 1} - {lanes})" if axis in self.mirrored else lanes
            text = f"{first} + {lanes}".removeprefix("0 + ")
        else:
            text = f"tl.full([], 0, {self.index_type})" if first == "0" else first
        scope.lines.append(f"{axis.name} = {text}")
        if (whole := self.spread(axis.name, [axis], axis.axes)) != axis.name:  # it has its extent's lanes too
            scope.lines.append(f"{axis.name} = {whole}")
        scope.names[axis], scope.names["first lane", axis] = axis.name, first

    def position(self, axis: Axis) -> int:
        return list(self.lanes).index(axis)

    def effects(self, effects: Sequence[Effect], scope: Scope, bound: frozenset[Axis] = frozenset()) -> None:
        """Loops first, then what needs none: by then the loops have computed its reductions on the side."""
        scanned = {fold.at for fold in self.outline.nest.folds}
        by_loop: dict[Axis | None, list[Effect]] = {}
        for effect in effects:
            loops = [axis for axis in effect.axes if self.modes[axis] == "loop" and axis not in bound]
            loops.sort(key=lambda axis: axis in scanned and not any(axis in axes_of(a.extent) for a in effect.axes))
            by_loop.setdefault(loops[0] if loops else None, []).append(effect)
        here = by_loop.pop(None, [])
        for axis, inner in by_loop.items():
            assert axis is not None
            needed = set(walk(root for effect in inner for root in roots_of(effect)))
            folds = [fold for fold in self.pending(axis, scope) if fold not in needed]
            folds = [fold for fold in folds if fold.height == max(each.height for each in folds)]
            self.loop(
                axis, scope, folds, lambda body, inner=inner, axis=axis: self.effects(inner, body, bound | {axis})
            )  # type: ignore[misc]
        for effect in here:  # every load comes before the first store
            for root in roots_of(effect):
                self.value(root, scope)
        if self.fenced and (len(here) > 1 or (here and self.outline.nest.folds and scope.parent is None)):
            scope.lines.append("tl.debug_barrier()")
        checks = [effect for effect in here if isinstance(effect, Check)]
        for check in () if self.asserts else checks:
            self.report(check, scope)
        for effect in here:
            if isinstance(effect, Store):
                self.store(effect, scope)
        self.assert_all(checks if self.asserts else (), scope)

    def pending(self, axis: Axis, scope: Scope) -> list[Fold]:
        """The reductions along `axis` that belong in this scope and are not computed yet."""
        open_loops, outer = set(), scope
        while outer.parent is not None:
            open_loops.add(outer.axis)
            outer = outer.parent
        return [
            fold
            for fold in self.outline.nest.folds
            if fold.axis is axis and fold.at is None and fold not in scope.names and scope.home(fold.axes) is scope
            if all(self.modes[free] != "loop" or free in open_loops for free in fold.axes)
        ]

    def loop(self, axis: Axis, scope: Scope, folds: list[Fold], body: Callable[[Scope], None] | None = None) -> None:
        """One sweep that serves several reductions, each with an accumulator for every lane, and `body`."""
        block, stop = self.blocks[axis], self.operand(axis.extent, scope)
        if self.shape(axes_of(axis.extent)):
            stop = self.assign(scope, f"tl.max({stop})", "j")
        inner, counter = Scope(scope, axis), self.fresh("step")
        first, reread = counter, self.reread(axis)
        inner.names.update({("eviction", each): "evict_first" if body else "evict_last" for each in reread})
        # A second sweep starts where the first ended, which is what the cache is likeliest to hold.
        if axis in self.backward or (body and reread and not self.outline.scans(self.dims[axis])):
            first = self.assign(inner, f"({stop} - 1) // {block} * {block} - {counter}", "j")
        self.bind(axis, first, inner)
        inner.names["counter"] = counter
        totals = {}
        for fold in folds:
            assert fold.combine.identity is not None
            axes = fold.axes | {axis}
            totals[fold] = [
                Register(self.assign(scope, scalars.filled(self.shape(axes), start), "total"), start.dtype, axes)
                for start in fold.combine.identity
            ]
            updated = combined(fold.combine, totals[fold], fold.operands)
            self.update(totals[fold], self.masked(axis, updated, totals[fold]), inner)
        if body is not None:
            body(inner)
        if body is not None and self.fenced and scope.parent is None and self.outline.nest.folds:
            scope.lines.append("tl.debug_barrier()")
        stages = f", num_stages={self.tiling.stages}" * (self.tiling.stages > 1)
        start = f"tl.full([], 0, {self.index_type})" if self.index_dtype == torch.int64 else "0"
        scope.block(f"for {counter} in {'tl.' * bool(stages)}range({start}, {stop}, {block}{stages}):", inner.lines)
        for fold in folds:
            scope.names[fold] = self.across_lanes(fold, [total.name for total in totals[fold]], scope)

    def reread(self, axis: Axis) -> set[Node]:
        """The loads that one sweep of `axis` reduces and a later one needs for its stores."""
        nest = self.outline.nest
        reduced = walk(value for fold in nest.folds if fold.axis is axis and fold.at is None for value in fold.operands)
        stored = walk((s.value for s in self.outline.later_stores(self.dims[axis])), lambda node: axis not in node.axes)
        return {each for each in large_accesses(nest) if isinstance(each, Load)} & set(reduced) & set(stored)

    def update(self, registers: Sequence[Register], values: Sequence[Value], scope: Scope) -> None:
        names = self.blocks_of(values, registers[0].axes, scope)
        scope.lines.append(f"{', '.join(register.name for register in registers)} = {', '.join(names)}")

    def blocks_of(self, values: Sequence[Value], axes: frozenset[Axis], scope: Scope) -> list[str]:
        return [self.spread(self.value(value, scope), value.axes, axes) for value in values]

    def masked(self, axis: Axis, values: Sequence[Value], otherwise: Sequence[Value]) -> Sequence[Value]:
        conditions = tuple(self.inside([axis]))
        return (
            [where(Holds(conditions), *pair) for pair in zip(values, otherwise, strict=True)] if conditions else values
        )

    def function(self, combine: Combine) -> str:
        if combine not in self.functions:
            count, writer, scope = len(combine.results), Writer({}, False), Scope()
            names = [f"{side}{slot}" for side in "ab" for slot in range(count)]
            scope.names = {Param(slot, combine.results[slot % count].dtype): name for slot, name in enumerate(names)}
            results = ", ".join(writer.value(result, scope) for result in combine.results)
            name = f"combine_{simple_op(combine) or 'tuples'}_{combine.key % 16**6:06x}"
            self.functions[combine] = name, define(name, names, [*scope.lines, f"return {results}"])
        return self.functions[combine][0]

    def unpack(self, scope: Scope, text: str, count: int) -> list[str]:
        names = [self.fresh("v") for _ in range(count)]
        scope.lines.append(f"{', '.join(names)} = {text}")
        return names

    def along(self, axis: Axis, others: frozenset[Axis]) -> str:
        """Arguments that reduce one dimension away, down to a scalar if no other has lanes."""
        if self.shape(others - {axis}):
            return f"axis={self.position(axis)}, keep_dims=True"
        return "axis=0" if len(self.lanes) == 1 else "axis=None"

    def across_lanes(self, fold: Fold, blocks: list[str], scope: Scope) -> list[str]:
        if fold.axis not in self.lanes:
            return blocks
        along = self.along(fold.axis, fold.axes)
        if simple_op(fold.combine) == "add" and fold.operands[0].dtype.itemsize >= 4:
            return [self.assign(scope, f"tl.sum({blocks[0]}, {along})")]
        return self.unpack(
            scope, f"tl.reduce({_tuple(blocks)}, combine_fn={self.function(fold.combine)}, {along})", len(blocks)
        )

    def node(self, node: Node, scope: Scope) -> Any:
        if isinstance(node, Pick):
            return self.value(node.fold, scope)[node.slot]
        if not isinstance(node, Fold):
            return super().node(node, scope)
        if node.at is not None:
            return self.scan(node, scope)
        if self.modes[node.axis] == "loop":
            self.loop(node.axis, scope, [fold for fold in self.pending(node.axis, scope) if fold.height == node.height])
            return scope.names[node]
        assert node.combine.identity is not None
        operands = self.masked(node.axis, node.operands, node.combine.identity)
        return self.across_lanes(node, self.blocks_of(operands, node.axes | {node.axis}, scope), scope)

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
            names = self.scan_lanes(combine, names, axis, reverse, scope)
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

    def scan_lanes(self, combine: Combine, blocks: list[str], axis: Axis, reverse: bool, scope: Scope) -> list[str]:
        options = f"{self.position(axis)}, {self.function(combine)}" + ", reverse=True" * reverse
        return self.unpack(scope, f"tl.associative_scan({_tuple(blocks)}, {options})", len(blocks))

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
                scope.lines.append(
                    f'tl.atomic_xchg(scratch + ({start} + {tile} + 1), {self.value(word | 1 << 32, scope)}, {when}, sem="relaxed")'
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
        scanned = self.scan_lanes(_skipping(combine), blocks, axis, False, scope)
        carry = [
            self.one_lane(Register(name, total.dtype, fold.axes), axis, f"{slots} == {tile}", fold.axes, scope)
            for name, total in zip(scanned, totals, strict=False)
        ]
        started = f"{tile} > 0" if tile != "0" else "program < 0"
        publish(after(carry, started, totals), closes)
        return lambda values: after(carry, started, values)


def _tuple(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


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
