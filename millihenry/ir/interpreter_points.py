"""The meaning of indices and values, for the reference interpreter: every point of the loops at once, as tensors.

Each axis in scope adds a leading dimension, so values broadcast against those of outer loops. A ragged axis runs to
its largest extent, and the lanes past each row's own end hold garbage that folds and stores mask.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from millihenry.ir.contraction import contraction
from millihenry.ir.index.atoms import Atom, Axis, Binary, FloorDiv, Index, Indirect, Max, Min, Mod, Size, terms
from millihenry.ir.ops import FLOAT8S, OPS
from millihenry.ir.values import (
    Apply,
    Buffer,
    Combiner,
    Const,
    Fold,
    IndexValue,
    Load,
    Node,
    Param,
    Predicate,
    Projection,
    Sort,
    Value,
    sources_of,
    walk,
)


def evaluate(index: Index, leaf: Callable[[Any], Any]) -> Any:
    """An index as an int or a tensor, given those of its sizes, axes and indirect symbols."""

    @functools.cache
    def atom(of: Atom) -> Any:
        if not isinstance(of, Binary):
            return leaf(of)
        left, right = map(polynomial, of.operands)
        if isinstance(of, FloorDiv | Mod):
            right = right + (right < 1) * (1 - right)  # where the divisor is not positive, the result is unused
            return left // right if isinstance(of, FloorDiv) else left % right
        assert isinstance(of, Min | Max)
        return left + (right < left if isinstance(of, Min) else right > left) * (right - left)

    def polynomial(of: Index) -> Any:
        return sum(math.prod(map(atom, monomial), start=coefficient) for monomial, coefficient in terms(of).items())

    return index if type(index) is int else polynomial(index)


class Points:
    """The values in one loop. Each is computed and kept in the outermost loop that binds all of its free axes."""

    def __init__(self, read: Callable[[Buffer], Tensor], size: Callable[[Size], int], device: torch.device) -> None:
        self.read, self.size, self.device = read, size, device
        self.loops: dict[Axis, Points] = {}  # this loop and those around it
        self.rank = 0
        self.positions = self.extent = self.number(1)
        self.live = self.number(True, torch.bool)  # the lanes inside this loop's extent
        self.root = self
        self.inner: dict[Axis, Points] = {}
        self.values: dict[Node, Any] = {}
        # In the lanes that depend on a load outside its buffer, one more than that buffer's place in `root.missed`.
        # It is a fault only if it reaches an effect: a load that was hoisted out of an empty loop never ran.
        self.strays: dict[Node, Tensor] = {}
        self.missed: list[Buffer] = []

    def number(self, value: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.as_tensor(value, dtype=dtype, device=self.device)

    def enter(self, axis: Axis) -> Points:
        if axis not in self.inner:
            loop = self.inner[axis] = Points(self.read, self.size, self.device)
            loop.root, loop.rank, loop.loops = self.root, self.rank + 1, {**self.loops, axis: loop}
            loop.extent = self.index(axis.extent)
            extents = loop.extent * self.inside(axis.axes - {axis})
            count = max(int(extents.max()), 0) if extents.numel() else 0
            loop.positions = torch.arange(count, device=self.device).reshape(count, *[1] * self.rank)
            loop.live = loop.positions < loop.extent
        return self.inner[axis]

    def inside(self, axes: Iterable[Axis]) -> Tensor:
        return functools.reduce(torch.logical_and, (self.loops[axis].live for axis in axes), self.root.live)

    def home(self, node: Node) -> Points:
        return max((self.loops[axis] for axis in node.axes), key=lambda loop: loop.rank, default=self.root)

    def index(self, index: Index) -> Tensor:
        return self.number(evaluate(index, self._leaf))

    def _leaf(self, atom: Size | Axis | Indirect) -> Any:
        if isinstance(atom, Indirect):
            position = self.wrapped(self.value(atom.source), atom.wrap)
            return position * ((position >= 0) & (position < self.index(atom.below)))
        return self.size(atom) if isinstance(atom, Size) else self.loops[atom].positions

    def wrapped(self, value: Tensor, wrap: Index) -> Tensor:
        return value.long() + (value < 0) * self.index(wrap)

    def holds(self, conditions: Iterable[Index]) -> Tensor:
        return functools.reduce(torch.logical_and, (self.index(c) >= 0 for c in conditions), self.root.live)

    def stray(self, nodes: Iterable[Node]) -> Tensor | None:
        found = [marks for node in nodes if (marks := self.home(node).strays.get(node)) is not None]
        return functools.reduce(torch.maximum, found) if found else None

    def value(self, root: Node) -> Any:
        pending = [(self.home(root), root)]
        while pending:
            loop, node = pending[-1]
            if node in loop.values:
                pending.pop()
            elif missing := loop._missing(node):
                pending += missing
            else:
                loop._compute(node)
        return self.home(root).values[root]

    def _missing(self, node: Node) -> list[tuple[Points, Node]]:
        def absent(loop: Points, nodes: Iterable[Node]) -> list[tuple[Points, Node]]:
            return [(home, other) for other in nodes if other not in (home := loop.home(other)).values]

        if isinstance(node, Fold):
            return absent(self, _bounds_of(node)) or absent(self.enter(node.axis), _terms_of(node))
        return absent(self, node.inputs)

    def _compute(self, node: Node) -> None:
        marks = [self.stray(_bounds_of(node) if isinstance(node, Fold) else node.inputs)]
        result: Any
        match node:
            case IndexValue(index):
                result = self.index(index)
            case Predicate(conditions):
                result = self.holds(conditions)
            case Load():
                result, outside = self._load(node)
                if outside.any():
                    self.root.missed.append(node.buffer)
                    marks.append(outside * len(self.root.missed))
            case Fold():
                loop = self.enter(node.axis)
                if node.at is None:
                    result = loop._reduce(node)
                else:
                    result = loop._read(
                        loop._sort(node) if isinstance(node, Sort) else loop._scan(node), self.index(node.at)
                    )
                strays = (loop.stray([term]) for term in _terms_of(node)) if len(loop.live) else ()
                marks += [(inner * loop.live).amax(0) for inner in strays if inner is not None]
            case Projection(fold, slot):
                result = self.value(fold)[slot]
            case _:
                result = self._scalar(node, lambda operand: self.home(operand).values[operand])
        self.values[node] = result
        if found := [mark for mark in marks if mark is not None]:
            self.strays[node] = functools.reduce(torch.maximum, found)

    def _scalar(self, node: Node, value: Callable[[Node], Tensor]) -> Tensor:
        if isinstance(node, Const):
            return self.number(node.value, node.dtype)
        assert isinstance(node, Apply), node
        operands = [value(operand) for operand in node.operands]
        if node.op == "where":
            return operands[1].where(operands[0], operands[2])
        if node.op in ("cast", "bitcast"):
            return operands[0].to(node.dtype) if node.op == "cast" else operands[0].view(node.dtype)
        return OPS[node.op].meaning(*operands)

    def address(self, index: Sequence[Index], shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The row-major position of an element, and where it is in range."""
        flat, valid = self.number(0), self.root.live
        for position, size in zip(map(self.index, index), shape, strict=True):
            flat, valid = flat * size + position, valid & (position >= 0) & (position < size)
        return flat, valid

    def _load(self, node: Load) -> tuple[Tensor, Tensor]:
        tensor, wanted = self.read(node.buffer), self.holds(node.guard)
        flat, valid = self.address(node.index, tensor.shape)
        zero = self.number(0, node.dtype)
        bits = tensor.view(torch.uint8) if node.dtype in FLOAT8S else tensor  # ATen cannot take those
        elements = torch.take(bits, flat * valid).view(node.dtype) if tensor.numel() else zero
        return torch.where(wanted & valid, elements, zero), wanted & ~valid

    def _combine(self, combine: Combiner, earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        arguments, done = [*earlier, *later], dict[Node, Tensor]()
        for node in walk(combine.results):
            done[node] = arguments[node.slot] if isinstance(node, Param) else self._scalar(node, done.__getitem__)
        return list(torch.broadcast_tensors(*(done[result] for result in combine.results), *arguments)[: len(later)])

    def _reduce(self, fold: Fold) -> list[Tensor]:
        if contraction(fold):  # without forming every product, which a real layer has no room for
            wide, dtype = torch.float64, fold.operands[0].dtype
            left, right = (torch.where(self.live, self.value(x), 0).to(wide) for x in _terms_of(fold))
            total = torch.einsum("k...,k...->...", left, right)
            return [(total if dtype.is_floating_point else total.long()).to(dtype)]
        assert fold.combine.identity is not None
        identity = [self.number(start.value, start.dtype) for start in fold.combine.identity]
        masked = (torch.where(self.live, self.value(x), one) for x, one in zip(fold.operands, identity, strict=True))
        rows = list(torch.broadcast_tensors(*masked))
        while len(rows[0]) != 1:
            if len(rows[0]) % 2 or not len(rows[0]):
                rows = [torch.cat([x, one.expand(1, *x.shape[1:])]) for x, one in zip(rows, identity, strict=True)]
            else:
                rows = self._combine(fold.combine, [x[0::2] for x in rows], [x[1::2] for x in rows])
        return [x[0] for x in rows]

    def _scan(self, fold: Fold) -> list[Tensor]:
        live, *rows = torch.broadcast_tensors(self.live, *map(self.value, fold.operands))
        for level in range(max(len(live) - 1, 0).bit_length()):
            shift = -(2**level) if fold.reverse else 2**level
            paired = (self.positions >= shift) & (self.positions - shift < self.extent)
            merged = self._combine(fold.combine, [x.roll(shift, 0) for x in rows], rows)
            rows = [torch.where(paired, new, old) for new, old in zip(merged, rows, strict=True)]
        return rows

    def _sort(self, fold: Sort) -> list[Tensor]:
        rows = list(torch.broadcast_tensors(~self.live, *map(self.value, fold.operands)))
        for slot in reversed(range(len(rows))):
            order = rows[slot].argsort(dim=0, stable=True)
            rows = [x.gather(0, order) for x in rows]
        return rows[1:]

    def _read(self, rows: Sequence[Tensor], at: Tensor) -> list[Tensor]:
        if not (length := len(rows[0])):
            return [self.number(0, x.dtype) for x in rows]
        shape = torch.broadcast_shapes(rows[0].shape[1:], at.shape)
        at = at.clamp(0, length - 1).expand(1, *shape)
        return [x.expand(length, *shape).gather(0, at)[0] for x in rows]


def _terms_of(fold: Fold) -> Sequence[Value]:
    return found[:2] if (found := contraction(fold)) else fold.operands


def _bounds_of(fold: Fold) -> list[Any]:
    """The values that a fold uses outside its own loop."""
    return sources_of([fold.axis.extent, 0 if fold.at is None else fold.at])
