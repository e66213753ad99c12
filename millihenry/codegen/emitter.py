"""Walks a tiled outline and writes its kernel: the grid, the loops and the reductions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from millihenry.codegen import scalars
from millihenry.codegen.memory import MemoryWriter
from millihenry.codegen.outline import Outline, large_accesses
from millihenry.codegen.tiling import Tiling, longest, must_hold
from millihenry.codegen.writer import Register, Scope, Writer, define
from millihenry.ir.atoms import Axis, Index, axes_of
from millihenry.ir.folds import combined, simple_op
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
        self.numbering = f"program = {number}.to({self.index_type})"  # the line before the body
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
        is_nested = scope.parent is not None and scope.parent.home(frozenset([axis])).axis is axis
        name = self.fresh(f"{axis.name}_") if is_nested else axis.name  # the outer sweep still needs its own position
        scope.lines.append(f"{name} = {text}")
        if (whole := self.spread(name, [axis], axis.axes)) != name:  # it has its extent's lanes too
            scope.lines.append(f"{name} = {whole}")
        scope.names[axis], scope.names["first lane", axis] = name, first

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
            self.loop(axis, scope, folds, functools.partial(self.effects, inner, bound=bound | {axis}))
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
        if type(axis.extent) is int and axis.extent >= 2**31:  # Triton would take it as unsigned, and extend its sign
            stop = f"tl.full([], {stop}, tl.int64)"
        scope.block(f"for {counter} in {'tl.' * bool(stages)}range({start}, {stop}, {block}{stages}):", inner.lines)
        for fold in folds:
            scope.names[fold] = self.across_lanes(fold, [total.name for total in totals[fold]], scope)

    def reread(self, axis: Axis) -> set[Load]:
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
        # Triton may flatten each block of a tuple in a different order, so only single elements are left to it.
        first = [f"axis={self.position(fold.axis)}"] * (along == "axis=None" and len(blocks) > 1)
        for step in (*first, along):
            text = f"tl.reduce({as_tuple(blocks)}, combine_fn={self.function(fold.combine)}, {step})"
            blocks = self.unpack(scope, text, len(blocks))
        return blocks

    def node(self, node: Node, scope: Scope) -> Any:
        if isinstance(node, Pick):
            return self.value(node.fold, scope)[node.slot]
        if not isinstance(node, Fold):
            return super().node(node, scope)
        if self.modes[node.axis] == "loop":
            self.loop(node.axis, scope, [fold for fold in self.pending(node.axis, scope) if fold.height == node.height])
            return scope.names[node]
        assert node.combine.identity is not None
        operands = self.masked(node.axis, node.operands, node.combine.identity)
        return self.across_lanes(node, self.blocks_of(operands, node.axes | {node.axis}, scope), scope)


def as_tuple(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"({', '.join(names)})"
