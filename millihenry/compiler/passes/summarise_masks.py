"""Summarises by tile the masks that give a loop no bounds, so that its kernel can skip the tiles that they hide.

    exp(where(keep[i, j], s, -inf) - m[i])
becomes, with two flags for each tile of `keep`,
    where(some[i // 64, j // 64], exp(where(where(all[i // 64, j // 64], True, keep[i, j]), s, -inf) - m[i]), 0)

Nests that share a mask share its summary.
"""

import collections
import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import torch

from millihenry.compiler.passes.masked_values import Mask, Masked, masked_values, step_along
from millihenry.ir.contraction import dots_in
from millihenry.ir.folds import reduce_by
from millihenry.ir.index.arithmetic import ceildiv, floordiv, guard
from millihenry.ir.index.atoms import Axis, Index, axes_of
from millihenry.ir.loops import fresh_names, stored
from millihenry.ir.program import Nest, Program, Statement, Store
from millihenry.ir.rewrite import Rewriter, substitute
from millihenry.ir.values import Buffer, Node, Value, apply, cast, const, holds, indirect, load, where
from millihenry.schedule import estimates
from millihenry.schedule.target import target_of

LARGEST_TILE = 64
LEAST_LAUNCHES = 20  # that the kernels which use a summary must take the time of, for it to be worth its own three
SHOWN, PARTIAL, LIVE = 1, 2, 4  # bits: it is not hidden; it is not left as it is; it keeps its row from being hidden


class _Summary(NamedTuple):
    """Of `bits`, on axes of its own: the batch, and then the queries and keys as far as it varies with them."""

    bits: Value
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    keys: tuple[Axis, ...]


def summarise_masks(program: Program) -> Program:
    target, names = target_of(program), fresh_names(program, "tiles")
    tile = min(max(target.block // 4, 16), LARGEST_TILE)
    uses = {nest: {x: _summary(x) for x in masked_values(nest, tile)} for nest in filter(dots_in, program.nests)}
    seconds = collections.defaultdict[_Summary, float](float)
    with_rows = {summary for found in uses.values() for masked, (summary, _) in found.items() if masked.needs_live_key}
    for nest, found in uses.items():
        for summary in {summary for summary, _ in found.values()}:
            seconds[summary] += estimates.seconds(nest, program)
    buffers, body = dict[_Summary, Buffer](), list[Statement]()
    for statement in program.body:
        if isinstance(statement, Nest) and uses.get(statement):
            states = {}
            for masked, (summary, at) in uses[statement].items():
                if seconds[summary] > LEAST_LAUNCHES * target.launch_seconds:
                    if summary not in buffers:
                        stores = _stores(summary, summary in with_rows, tile, names)
                        body += (Nest((store,), statement.origins[:1]) for store in stores)
                        buffers[summary] = body[-1].writes[0]
                    sides = (floordiv(axis, tile) for axis in (*masked.rows, *masked.keys))
                    states[masked] = indirect(load(buffers[summary], [*at, *sides]), 3)
            statement = statement.rebuilt(_Guarding(states))
        body.append(statement)
    return program.with_body(body)


def _summary(masked: Masked) -> tuple[_Summary, list[Index]]:
    """It is the same in every nest that has the mask. With it, where this one is along its batch."""
    tests = zip(*((each.changes, each.may_hide, each.hides) for each in masked.masks), strict=True)
    cases = (SHOWN | LIVE | PARTIAL, SHOWN | PARTIAL, PARTIAL)
    bits: Value = const(SHOWN | LIVE, torch.int32)
    for test, case in dict(zip((functools.reduce(operator.or_, each) for each in tests), cases, strict=True)).items():
        bits = where(test, case, bits)
    batch = sorted(bits.axes - {*masked.rows, *masked.keys}, key=lambda axis: axis.name)
    steps = [step_along(axis, bits) for axis in batch]
    own = [Axis(f"b{n}", ceildiv(axis.extent, step)) for n, (axis, step) in enumerate(zip(batch, steps, strict=True))]
    rows, keys = (tuple(Axis(name, x.extent) for x in side) for name, side in (("q", masked.rows), ("k", masked.keys)))
    old, new = [*batch, *masked.rows, *masked.keys], [*(x * n for x, n in zip(own, steps, strict=True)), *rows, *keys]
    summary = _Summary(substitute(bits, dict(zip(old, new, strict=True))), tuple(own), rows, keys)
    return summary, list(map(floordiv, batch, steps))


def _stores(summary: _Summary, needs_live_key: bool, tile: int, names: Iterator[str]) -> Iterator[Store]:
    """The last is 0 for a tile that is hidden, 2 for one that is left as it is, and otherwise 1."""
    bits, batch, rows, keys = summary

    def by_tile(x: Value, side: tuple[Axis, ...]) -> tuple[Value, tuple[Axis, ...]]:
        for axis in side:
            tiles, within = Axis(f"{axis.name}_tile", ceildiv(axis.extent, tile)), Axis("within", tile)
            inside = guard(axis.extent - 1 - tiles * tile - within)
            x = where(holds(inside), substitute(x, {axis: tiles * tile + within}, inside), 0)
            return reduce_by("bit_or", within, x), (tiles,)
        return x, ()

    bits, keys = by_tile(bits, keys)
    if rows and keys:
        yield (runs := stored(next(names), (*batch, *rows, *keys), cast(bits, torch.uint8)))
        bits = cast(load(runs.buffer, runs.axes), torch.int32)
    if needs_live_key:
        yield (whole := stored(next(names), (*batch, *rows), reduce_by("bit_or", keys[0], bits) if keys else bits))
        bits |= where(apply("eq", load(whole.buffer, whole.axes) & LIVE, 0), const(SHOWN, torch.int32), 0)
    bits, rows = by_tile(bits, rows)
    state = where(apply("eq", bits & PARTIAL, 0), const(2, torch.int32), bits & SHOWN)
    yield stored(next(names), (*batch, *rows, *keys), cast(state, torch.int8))


class _Guarding(Rewriter):
    def __init__(self, states: dict[Masked, Index]) -> None:
        super().__init__()
        self.hidden = {masked.value: (state, masked.otherwise) for masked, state in states.items()}
        pairs = ((each, state) for masked, state in states.items() for each in masked.masks)
        self.masks = {each.value: (state, each.neutral) for each, state in pairs if _can_be_spared(each, state)}

    def node(self, node: Node) -> Node:
        new = super().node(node)
        if isinstance(new, Value) and node in self.masks:
            return where(holds((self.masks[node][0] - 2,)), self.masks[node][1], new)
        if isinstance(new, Value) and node in self.hidden:
            return where(holds((self.hidden[node][0] - 1,)), new, self.hidden[node][1])
        return new


def _can_be_spared(mask: Mask, state: Index) -> bool:
    return not mask.is_added and axes_of(state) <= mask.value.axes
