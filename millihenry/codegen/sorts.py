"""Lowers sorts: by rounds of a minimum if few positions are read, and otherwise by a bitonic network.

A tuple is first packed into as few words as its ranges allow. The words are blocks without their dimensions of size 1.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from millihenry.codegen import kernel as K
from millihenry.codegen import reductions
from millihenry.codegen.packing import Packing
from millihenry.codegen.scalars import blocks, full, operand, value
from millihenry.codegen.scope import Scope
from millihenry.ir.index.atoms import Axis, axes_of
from millihenry.ir.sorting import lexicographic, wanted
from millihenry.ir.values import Const, IRError, Sort, const, index_value
from millihenry.schedule.tiling import by_rounds, power_of_two

Words = list[K.Expr]


def sort(fold: Sort, scope: Scope) -> list[K.Expr]:
    grid, axis = scope.context.grid, fold.axis
    is_held = grid.modes.get(fold.at) == "held"
    along = fold.at if is_held and fold.at in scope.frame else None
    most = min(wanted(fold), grid.blocks[fold.at]) if is_held else wanted(fold)  # a block may assume a shorter row
    if along is None and most > (1 if axes_of(fold.at) else 2**20):
        raise IRError("a kernel reads a sort only along an axis, or at one bounded position: store the sort first")
    count, rows = int(most), frozenset().union(*(x.axes for x in fold.operands)) - {axis} | axes_of(axis.extent)
    run = max(power_of_two(count), grid.blocks[along] if along else 1, 2)
    in_rounds = grid.modes[axis] == "held" and by_rounds(fold)
    is_distinct = index_value(axis) in fold.operands  # a round takes out all the tuples that equal its minimum
    members = [*fold.operands, *[index_value(axis)] * (in_rounds and not is_distinct)]
    packing = Packing(members, 32 if in_rounds else 64, scope.context.index_dtype)
    shapes = _Shapes(axis, [a for a in grid.dims if a is axis or a in rows and a in scope.frame], grid.blocks)

    def loaded(scope: Scope) -> Words:
        words = reductions.masked(axis, packing.words, [_last(word.dtype) for word in packing.words], scope)
        whole = shapes.of(grid.blocks[axis])
        return [scope.assign(_reshaped(word, whole)) for word in blocks(words, rows | {axis}, scope)]

    if in_rounds:
        words = _rounds(loaded(scope), count, run, shapes, scope)
    elif grid.modes[axis] == "held":
        network = _Network(shapes, run, scope)
        words = network.least(network.runs(loaded(scope)))
    else:
        whole = shapes.of(max(grid.blocks[axis], run))
        best = tuple(scope.assign(full(_last(word.dtype), whole), "best") for word in packing.words)

        def step(inner: Scope) -> None:
            network = _Network(shapes, run, inner)
            inner.add(K.Assign(best, tuple(network.merged(list(best), network.runs(loaded(inner), reverse=True)))))

        reductions.loop(axis, scope, [], step)
        words = _Network(shapes, run, scope).least(list(best))
    if along is None:
        words = [_picked(word, shapes.lanes(run), operand(fold.at, scope), shapes.position, scope) for word in words]
    else:
        sides = tuple(K.Side(along, run) if side.axis is axis else side for side in shapes.of(run))
        words = [K.Op("same", (word,), word.dtype, sides) for word in words]
    found = [scope.register(K.aligned(word, scope.shape(fold.axes)), fold.axes) for word in words]
    return [value(member, scope) for member in packing.unpacked(found)[: len(fold.operands)]]


class _Shapes:
    """Of blocks that differ only in their length along the sorted axis."""

    def __init__(self, axis: Axis, axes: Sequence[Axis], sizes: dict[Axis, int]) -> None:
        self.axis, self.position, self.sides = axis, axes.index(axis), tuple(K.Side(a, sizes[a]) for a in axes)

    def of(self, *lengths: int) -> K.Shape:
        own = (K.Side(self.axis, length) for length in lengths)
        return *self.sides[: self.position], *own, *self.sides[self.position + 1 :]

    def lanes(self, length: int) -> K.Expr:
        return K.Arange(self.position, tuple(K.Side(s.axis, length if s.axis is self.axis else 1) for s in self.sides))

    def length(self, words: Words) -> int:
        return words[0].shape[self.position].size


def _last(dtype: torch.dtype) -> Const:
    """Padding. A real tuple that ties with it has the same words, so either will do."""
    return const(torch.iinfo(dtype).max, dtype)


def _reshaped(block: K.Expr, shape: K.Shape) -> K.Expr:
    return K.reshape(block, shape) if block.shape else K.broadcast(block, shape)


def _rounds(words: Words, count: int, run: int, shapes: _Shapes, scope: Scope) -> Words:
    """Each thread sorts the few neighbours that it loaded into a stack, and each round pops the least of all the tops.

    A warp finds the minimum of 32-bit integers in one instruction.
    """
    length, padding = shapes.length(words), [full(_last(word.dtype)) for word in words]
    depth = min(length, 4)
    groups = [scope.assign(K.reshape(word, shapes.of(length // depth, depth))) for word in words]
    levels = K.Arange(
        shapes.position + 1,
        tuple(K.Side(s.axis, depth if n == shapes.position + 1 else 1) for n, s in enumerate(groups[0].shape)),
    )
    stack = [[_picked(group, levels, level, shapes.position + 1, scope) for group in groups] for level in range(depth)]
    for upper, lower in (pair for pair in ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2)) if pair[1] < depth):
        is_less, a, b = scope.assign(_less(stack[upper], stack[lower]), "m"), stack[upper], stack[lower]
        stack[upper], stack[lower] = _chosen(is_less, a, b, scope), _chosen(is_less, b, a, scope)
    found = [full(const(0, word.dtype), shapes.of(run)) for word in words]
    for rank in range(count):
        tied, least = None, []
        for word, last in zip(stack[0], padding, strict=True):
            rivals = word if tied is None else K.op("where", tied, word, last)
            least += scope.unpack(K.Reduce("minimum", (rivals,), shapes.position, keeps_rank=True))
            tied = scope.assign(
                K.op("eq", word, least[-1]) if tied is None else tied & K.op("eq", word, least[-1]), "m"
            )
        assert tied is not None
        found = _chosen(K.op("eq", shapes.lanes(run), rank), least, found, scope)
        below = itertools.islice(itertools.pairwise([*stack, padding]), count - 1 - rank)
        stack = [_chosen(tied, lower, upper, scope) for upper, lower in below]
    return found


@dataclass
class _Network:
    """Sorted runs go up and down by turns. Of two opposed runs, the pairwise minima are the lesser half."""

    shapes: _Shapes
    run: int
    scope: Scope

    def runs(self, words: Words, reverse: bool = False) -> Words:
        if (length := self.shapes.length(words)) < self.run:
            words = [self._padded(word, length) for word in words]
        for size in (2**n for n in range(1, self.run.bit_length())):
            words = self._ordered(words, size, reverse)
        return words

    def merged(self, words: Words, opposed: Words) -> Words:
        return self._ordered(_chosen(_less(words, opposed), words, opposed, self.scope), self.run)

    def least(self, words: Words) -> Words:
        """One run, upwards."""
        while (length := self.shapes.length(words)) > self.run:
            lesser = reductions.combiner_function(lexicographic(tuple(word.dtype for word in words)), self.scope)
            pairs = tuple(K.reshape(word, self.shapes.of(length // 2 // self.run, 2, self.run)) for word in words)
            halves = self.scope.unpack(K.Reduce(lesser if words[1:] else "minimum", pairs, self.shapes.position + 1))
            words = self._ordered(
                [self._let(K.reshape(half, self.shapes.of(length // 2))) for half in halves], self.run
            )
        return words

    def _ordered(self, words: Words, size: int, reverse: bool = False) -> Words:
        """Sorts each stretch of this size, which must rise and then fall, or be a rotation of one that does."""
        lanes = self.shapes.lanes(self.shapes.length(words))
        for distance in (size >> n for n in range(1, size.bit_length())):
            others = [self._partner(word, distance) for word in words]
            takes_less = K.op("ne" if reverse else "eq", lanes // distance & 1, lanes // size & 1)
            words = _chosen(K.op("eq", _less(words, others), takes_less), words, others, self.scope)
        return words

    def _partner(self, word: K.Expr, distance: int) -> K.Expr:
        """Triton has no shuffle. It makes one of a sum over pairs, and LLVM cancels the subtraction."""
        pairs = self._let(K.reshape(word, self.shapes.of(self.shapes.length([word]) // 2 // distance, 2, distance)))
        return self._let(K.reshape(K.Reduce("add", (pairs,), self.shapes.position + 1, True) - pairs, word.shape))

    def _padded(self, word: K.Expr, length: int) -> K.Expr:
        copies = K.broadcast(K.reshape(word, self.shapes.of(1, length)), self.shapes.of(self.run // length, length))
        is_real = self.shapes.lanes(self.run) < length
        return self._let(K.op("where", is_real, K.reshape(copies, self.shapes.of(self.run)), full(_last(word.dtype))))

    def _let(self, block: K.Expr) -> K.Expr:
        return self.scope.assign(block)


def _less(a: Words, b: Words) -> K.Expr:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | K.op("eq", a[0], b[0]) & _less(a[1:], b[1:])


def _chosen(condition: K.Expr, then: Words, otherwise: Words, scope: Scope) -> Words:
    condition = condition if isinstance(condition, K.Var) else scope.assign(condition, "m")
    return [scope.assign(K.op("where", condition, *pair)) for pair in zip(then, otherwise, strict=True)]


def _picked(word: K.Expr, lanes: K.Expr, at: K.Expr | int, position: int, scope: Scope) -> K.Expr:
    return scope.assign(K.Reduce("add", (K.op("where", K.op("eq", lanes, at), word, 0),), position))
