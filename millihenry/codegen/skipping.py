"""What a mask spares a loop with dots: the blocks that it hides altogether, and its own cost inside its edges."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from millihenry.codegen import kernel as K
from millihenry.codegen.scalars import ZERO, mask, operand
from millihenry.codegen.scope import Scope
from millihenry.ir.index.arithmetic import normal
from millihenry.ir.index.atoms import Index, axes_of
from millihenry.ir.values import Apply, Const, Fold, Node, Predicate, Value, const, reapply, walk
from millihenry.schedule.masks import bounds_from, is_uniform, live_conditions, shared_guards, wanted_rows


class Skipping:
    """For a loop that only computes these folds. `inner` is its body, which is still empty."""

    def __init__(self, folds: Sequence[Fold], outer: Scope, inner: Scope) -> None:
        grid, self.axis, self.outer, self.inner = outer.context.grid, folds[0].axis, outer, inner
        self.block, self.live = grid.blocks[self.axis], live_conditions(*folds)
        self.has_dots = all(not grid.dots.keys().isdisjoint(walk([fold])) for fold in folds)
        self.by_tile = [each for each in self.live if is_uniform(each, grid.blocks)]
        edges = [each for each in (*self.live, *grid.inside([self.axis])) if each not in self.by_tile]
        edges = [each for each in edges if any(bounds_from([each], self.axis))]
        nodes = walk((x for fold in folds for x in fold.operands), lambda node: self.axis not in node.axes, False)
        tests = (each for node in nodes for x in node.inputs if isinstance(x, Predicate) for each in x.guard)
        flags = [
            each for each in dict.fromkeys(tests) if is_uniform(each, grid.blocks) and axes_of(each) & {*grid.tiled}
        ]
        flags = [each for each in flags if each not in self.by_tile]
        reaches = [self._crosses(*bound) for bound in bounds_from(edges, self.axis)]
        reaches += [~is_set for is_set in [mask(flags, inner.framed(()))] if is_set]
        at_edge = inner.assign(functools.reduce(operator.or_, reaches), "m") if reaches else None
        inner.shortcuts += [(None, _Assuming(self.by_tile)), (at_edge, _Assuming([*self.by_tile, *edges, *flags]))]

    def _crosses(self, is_first: bool, bound: Index) -> K.Expr:
        first = self.inner.first(self.axis)
        return first < _most(bound, self.outer) if is_first else first + self.block > 0 - _most(-bound, self.outer)

    def range(self, begin: K.Expr, stop: K.Expr) -> tuple[K.Expr, K.Expr]:
        """The blocks in which any element of the tile has a term that counts."""
        scope, grid = self.outer, self.outer.context.grid
        for is_first, bound in bounds_from(self.live, self.axis):
            if is_first:
                begin = scope.assign(K.op("maximum", begin, 0 - _most(-bound, scope)) // self.block * self.block, "j")
            else:
                stop = scope.assign(K.op("minimum", stop, _most(bound, scope)), "j")
        if is_needed := mask([each for each in self.by_tile if self.axis not in axes_of(each)], scope.framed(())):
            stop = scope.assign(K.op("where", is_needed, stop, 0), "j")
        rows = [each for each in wanted_rows(grid.nest) if each not in shared_guards(grid.nest, grid.tiles)]
        rows = [each for each in rows if all(grid.modes[axis] != "loop" for axis in axes_of(each))]
        if self.has_dots and (is_wanted := any_live(rows, scope.hoisted(()))):
            stop = scope.assign(K.op("where", is_wanted, stop, 0), "j")
        return begin, stop

    def by_runs(self, loop: K.For) -> K.Statement:
        """Looks at many blocks at once, and makes a loop of each run of live ones, which keeps its pipeline."""
        if not (conditions := [each for each in self.by_tile if self.axis in axes_of(each)]):
            return loop
        outer, step, dtype = self.outer.framed((self.axis,)), self.block, loop.counter.dtype
        at = outer.assign(loop.start + K.Full(const(0, dtype), dtype, ()), "j")
        probe = replace(outer.loop(self.axis), counter=at)
        starts = probe.assign(at + probe.arange(self.axis, step) * step, "j")
        probe.known[self.axis] = probe.firsts[self.axis] = probe.assign(K.op("minimum", starts, loop.stop - 1), "j")
        is_live = mask(conditions, probe)
        assert is_live is not None
        is_live, beyond = probe.assign(is_live & (starts < loop.stop), "m"), probe.assign(at + step * step, "j")

        def first(where: K.Expr) -> K.Var:
            return probe.assign(K.Reduce("minimum", (K.op("where", where, starts, beyond),)), "j")

        begin = first(is_live)
        end = first(~is_live & (starts > begin))
        probe.add(K.Assign((at,), (first(is_live & (starts > end)),)), replace(loop, start=begin, stop=end))
        return K.While(at < loop.stop, tuple(probe.statements))


def any_live(conditions: Sequence[Index], scope: Scope) -> K.Expr | None:
    """A scalar that is false only if one of the conditions fails throughout the tile."""
    tests = [_most(each, scope) >= ZERO for each in conditions]
    return functools.reduce(operator.and_, tests) if tests else None


def _most(index: Index, scope: Scope) -> K.Expr:
    """Over a tile. An index that only rises or only falls is at its most at one end, and needs no reduction."""
    grid, index = scope.context.grid, normal(index)
    along = [axis for axis in grid.tiled if axis in axes_of(index)]
    signs = [next((is_first for is_first, _ in bounds_from([index], axis)), None) for axis in along]
    if None not in signs and not any(axis in axes_of(other.extent) for axis in along for other in axes_of(index)):
        rise = sum(grid.blocks[axis] - 1 for axis, rises in zip(along, signs, strict=True) if rises)
        return operand(normal(index + rise), scope.framed(()))
    values = operand(index, scope.framed(tuple(along)))
    return scope.let(K.Reduce("maximum", (values,)), axes_of(index), "j") if values.shape else values


class _Assuming:
    """What values are where some conditions hold."""

    def __init__(self, conditions: Sequence[Index]) -> None:
        self.true, self.false = {*conditions}, {normal(-1 - each) for each in conditions}
        self.done: dict[Node, Node] = {}

    def __call__(self, node: Node) -> Value | None:
        """The operand that it then equals, if there is one."""
        if not self.true or not isinstance(node, Apply) or node.op not in ("where", "add", "mul"):
            return None
        for each in walk([node], self.done.__contains__, into_folds=False):
            self.done[each] = self._value(each)
        return next((x for x in node.operands if x.height and self.done[x] is self.done[node]), None)

    def _value(self, node: Node) -> Node:
        if isinstance(node, Predicate) and ({*node.guard} <= self.true or {*node.guard} & self.false):
            return const({*node.guard} <= self.true, node.dtype)
        if not isinstance(node, Apply):
            return node
        operands: list[Any] = [self.done[x] for x in node.operands]
        for x, other in (operands, operands[::-1]) if node.op == "add" else ():
            if isinstance(other, Const) and other.value == 0:
                return x
        return reapply(node, operands)
