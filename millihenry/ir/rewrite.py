"""Rebuilding values: substituting for axes, and applying a rule from the leaves up. Both memoise and neither recurses
along a chain of operations.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from millihenry.ir.index.arithmetic import Guard, guard, normal, replace
from millihenry.ir.index.atoms import Atom, Axis, Index, Indirect, axes_of
from millihenry.ir.values import (
    Apply,
    Buffer,
    Combiner,
    Fold,
    IndexValue,
    Load,
    Node,
    Predicate,
    Projection,
    Sort,
    Value,
    Wrapper,
    const,
    holds,
    index_value,
    indirect,
    load,
    needed,
    reapply,
    walk,
)

N = TypeVar("N", Value, Fold)


class Rewriter:
    """Maps values and indices to rebuilt ones. Subclasses say what changes."""

    enters_folds = True

    def __init__(self, replacements: Mapping[Any, Any] | None = None) -> None:
        self.done: dict[Node, Any] = dict(replacements or {})
        self.indices: dict[Index, Index] = {}

    def value(self, root: N) -> N:
        if root not in self.done:
            for node in walk([root], self.settled, self.enters_folds):
                self.done[node] = self.node(node)
        return self.done[root]

    def index(self, index: Index) -> Index:
        if type(index) is int:
            return index
        if index not in self.indices:
            self.indices[index] = replace(index, self.atom)
        return self.indices[index]

    def all(self, indices: Iterable[Index]) -> tuple[Index, ...]:
        return tuple(map(self.index, indices))

    def settled(self, node: Node) -> bool:
        return node in self.done

    def atom(self, atom: Atom) -> Index:
        match atom:
            case Axis(name, extent):
                return atom if type(extent) is int else Axis(name, self.index(extent))
            case Indirect(source, below, wrap):
                return self.indirect(self.value(source), self.index(below), self.index(wrap))
        return atom

    def indirect(self, source: Value, below: Index, wrap: Index) -> Index:
        return indirect(source, below, wrap)

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        return load(buffer, index, conditions)

    def fold(self, node: Fold) -> Fold:
        at = None if node.at is None else self.index(node.at)
        operands = tuple(map(self.value, node.operands))
        return bind(node.combine, self.index(node.axis), operands, at, node.reverse, type(node))

    def node(self, node: Node) -> Node:
        match node:
            case Apply(_, operands):
                new = tuple(map(self.value, operands))
                return node if new == operands else reapply(node, new)
            case Load(buffer, index, conditions):
                return self.load(buffer, self.all(index), self.all(conditions))
            case IndexValue(index):
                return index_value(self.index(index))
            case Predicate(conditions):
                return holds(self.all(conditions))
            case Fold():
                return self.fold(node)
            case Projection(fold, slot):
                return Projection(self.value(fold), slot)
        return node


class Transform(Rewriter):
    """Applies `rule` to each value once its inputs are rebuilt. The rule returns a replacement, or None."""

    def __init__(self, rule: Callable[[Value], Value | None]) -> None:
        super().__init__()
        self.rule = rule

    def node(self, node: Node) -> Node:
        new = super().node(node)
        replacement = self.rule(new) if isinstance(node, Value) and isinstance(new, Value) else None
        return replacement.inner if isinstance(replacement, Wrapper) else new if replacement is None else replacement


class Substitution(Rewriter):
    """Puts indices in place of free axes, all at once, and puts `conditions` on the loads.

    With conditions, the result is the value only where they hold; elsewhere it is arbitrary but safe.
    """

    enters_folds = False

    def __init__(self, axes: Mapping[Axis, Index], conditions: Guard = ()) -> None:
        super().__init__()
        self.axes = {axis: normal(index) for axis, index in axes.items() if index is not axis}
        self.conditions = conditions
        self.outer: tuple[Substitution, Axis] | None = None  # under a binder: the substitution outside, and the axis

    def settled(self, node: Node) -> bool:
        if node in self.done:
            return True
        if self.outer is not None and self.outer[1] not in node.axes:
            self.done[node] = self.outer[0].value(node)  # type: ignore[type-var]
        elif self.leaves_alone(node):
            self.done[node] = node
        return node in self.done

    def leaves_alone(self, node: Node) -> bool:
        return not self.conditions and node.axes.isdisjoint(self.axes)

    def atom(self, atom: Atom) -> Index:
        return self.axes[atom] if atom in self.axes else super().atom(atom)

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        if self.conditions:
            conditions = guard(*conditions, *needed(self.conditions, buffer, index))
        return load(buffer, index, conditions)

    def binder(self, node: Fold, extent: Index, at: Index | None) -> Axis:
        """The axis that the rebuilt fold binds."""
        return _bound_axis(node.height, extent, axes_of(*self.all(node.axes), *self.conditions))

    def fold(self, node: Fold) -> Fold:
        at = None if node.at is None else self.index(node.at)
        extent, reverse = self.index(node.axis.extent), node.reverse
        # A scan that is read back to front is the opposite scan of its mirrored operands, read in order.
        mirror = None if at is None or isinstance(node, Sort) else normal(extent - 1 - at)
        mirrored = isinstance(mirror, Axis) and mirror.extent == extent
        if mirrored:
            at, reverse = mirror, not reverse
        axis = self.binder(node, extent, at)
        inner = object.__new__(type(self))
        inner.__dict__ = self.__dict__ | {"done": {}, "indices": {}, "outer": (self, node.axis)}
        inner.axes = {**self.axes, node.axis: normal(extent - 1 - axis) if mirrored else axis}
        return type(node)(node.combine, axis, tuple(map(inner.value, node.operands)), at, reverse)


def substitute(value: Value, axes: Mapping[Axis, Index], conditions: Guard = ()) -> Value:
    return Substitution(axes, conditions).value(value)


def _bound_axis(height: int, extent: Index, free: Iterable[Axis]) -> Axis:
    """Named by its height, so that equal folds are one object, unless that would capture a free axis."""
    taken = {axis.name for axis in free}
    return Axis(next(name for n in itertools.count(height - 1) if (name := f"r{n}") not in taken), extent)


def bind(
    combine: Combiner, axis: Axis, operands: tuple[Value, ...], at: Index | None, reverse: bool, kind: type[Fold] = Fold
) -> Fold:
    """A fold over `axis`, which is renamed to its canonical name."""
    draft = kind(combine, axis, operands, at, reverse)
    canonical = _bound_axis(draft.height, axis.extent, draft.axes)
    if canonical is axis:
        return draft
    return kind(combine, canonical, tuple(map(Substitution({axis: canonical}).value, operands)), at, reverse)


def where_failed(conditions: Iterable[Index], value: Value) -> Value:
    """What the value is wherever one of the conditions fails."""
    limits = set(conditions)
    failed = Transform(lambda v: const(False, v.dtype) if isinstance(v, Predicate) and limits <= set(v.guard) else None)
    return failed.value(value)
