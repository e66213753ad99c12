"""Finds the values of a nest that masks hide in part, where the masks are not ones that bound its loops."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from millihenry.ir.access import points
from millihenry.ir.contraction import as_dot, dots_in
from millihenry.ir.folds import reduce_by, simple_op
from millihenry.ir.index.arithmetic import ceildiv
from millihenry.ir.index.atoms import Axis, FloorDiv, Index, atoms_of, estimate, varies
from millihenry.ir.program import Nest, roots_of
from millihenry.ir.repair import shift_of, unrounded
from millihenry.ir.rewrite import Transform, substitute
from millihenry.ir.values import (
    Apply,
    Const,
    Fold,
    IndexValue,
    Load,
    Node,
    Projection,
    Value,
    apply,
    cast,
    const,
    indices_of,
    walk,
)
from millihenry.schedule.masks import LEAST, as_guard, has_no_other_mask, live_conditions

LEAST_SHARING = 8  # scores for each element of an added tensor, which is otherwise taken for a bias


class Mask(NamedTuple):
    value: Value
    neutral: Const  # where it is this, it changes nothing
    hides: Value
    may_hide: Value
    is_finite: bool = False  # it hides only in a row with a live key
    is_added: bool = False  # a tensor that may as well be a bias, and so is always loaded, in the pipeline

    @property
    def changes(self) -> Value:
        return apply("ne", self.value, self.neutral) if self.is_added else self.hides


class Masked(NamedTuple):
    value: Value
    otherwise: float  # which will do for it where a mask hides it
    masks: tuple[Mask, ...]
    rows: tuple[Axis, ...]  # the two sides of the scores, each only if the masks vary along it
    keys: tuple[Axis, ...]
    needs_live_key: bool


def masked_values(nest: Nest, tile: int) -> list[Masked]:
    """The scores and weights of a softmax, or else the factors of dots."""
    found = [each for node in nest.nodes for each in _of_softmax(node, nest)]
    factors = ((x, fold) for fold in dots_in(nest) for x in (as_dot(fold) or ())[:2] if isinstance(x, Value))
    found = found or [each for x, fold in factors for each in _of_factor(x, fold)]
    is_long = (all(estimate(x.extent) >= 3 * tile for x in (*each.rows, *each.keys)) for each in found)
    return [each for each, long in zip(found, is_long, strict=True) if long]


def _of_softmax(node: Node, nest: Nest) -> Iterator[Masked]:
    """A score is hidden for the sake of its maximum, and a weight if it is computed again without one."""
    match node:
        case Apply("exp" | "fast_exp", (gap,)) if isinstance(gap := unrounded(gap), Apply) and gap.op == "sub":
            (score, shift), sides = gap.operands, _sides(gap.operands[0])
        case _:
            return
    if len(keys := [axis for axis in sides if axis not in shift.axes]) != 1:
        return
    peak = shift_of(node, keys[0])
    least_hides = not peak or not any(_shows(x, nest) for x in (score, peak.operands[0]))
    if not (masks := _lowering(score, least_hides)):
        return
    is_finite = any(each.is_finite for each in masks)
    if _is_bounded("maximum" if peak else "add", keys[0], score if peak else node, masks):
        return
    if peak:
        yield from _masked(score, -math.inf, masks, keys[0], is_finite)
        yield from _masked(peak.operands[0], -math.inf, _lowering(peak.operands[0], least_hides), peak.axis, is_finite)
    else:
        is_dead = apply("eq", shift, -math.inf)
        roots = (root for effect in nest.effects for root in roots_of(effect))
        shows = node in walk(roots, lambda x: isinstance(x, Apply) and x.operands[:2] == (is_dead, const(0, x.dtype)))
        yield from _masked(node, 0, masks, keys[0], is_finite or shows)


def _shows(score: Value, nest: Nest) -> bool:
    """Whether anything but a maximum or an exponential uses it, as an entropy does, and so could tell -inf apart."""
    same = {score}
    for node in nest.nodes:
        if same.isdisjoint(node.inputs) or (isinstance(node, Fold) and simple_op(node.combine) == "maximum"):
            continue
        match node:
            case Apply("cast") if node.dtype.is_floating_point:
                same.add(node)
            case Apply("sub", (_, shift)) if shift not in same:
                same.add(node)
            case Apply("exp" | "fast_exp"):
                pass
            case _:
                return True
    return any(root in same for effect in nest.effects for root in roots_of(effect))


def _of_factor(factor: Value, fold: Fold) -> Iterator[Masked]:
    masks = list(_zeroing(factor))
    if masks and fold.axis in _sides(factor) and not _is_bounded("add", fold.axis, factor, masks):
        yield from _masked(factor, 0, masks, fold.axis, False)


def _masked(x: Value, otherwise: float, masks: list[Mask], key: Axis, needs_live_key: bool) -> Iterator[Masked]:
    axes = axes_in(each.value for each in masks)
    rows, keys = tuple(axis for axis in _sides(x) if axis in axes - {key}), (key,) * (key in axes)
    if (rows or keys) and not any(varies(axis.extent) for axis in axes):
        yield Masked(x, otherwise, tuple(masks), rows, keys, needs_live_key)


def _sides(x: Value) -> list[Axis]:
    """The rows and the columns of the dot that it comes from."""
    dots = (as_dot(node) for node in walk([x], into_folds=False) if isinstance(node, Fold))
    found = next(filter(None, dots), None)
    return [max(axes, key=lambda axis: (estimate(axis.extent), axis.name)) for axes in (found or ())[2:] if axes]  # type: ignore[arg-type]


def _is_bounded(op: str, axis: Axis, x: Value, masks: list[Mask]) -> bool:
    """Whether a loop would get all that the masks say from conditions on indices."""
    guarded = Transform(as_guard)
    total = reduce_by(op, axis, guarded.value(cast(x, torch.float32)))
    if not isinstance(total, Projection):
        return True
    conditions = live_conditions(total.fold)
    return all(
        has_no_other_mask(substitute(guarded.value(m.value), {axis: total.fold.axis}), conditions) for m in masks
    )


def _is_fixed(x: Value) -> bool:
    """Whether it is known before any score is, and is not a random draw."""
    return bool(x.axes) and not x.height and not any(getattr(node, "op", "") == "random_bits" for node in walk([x]))


def _selecting(x: Apply) -> Iterator[tuple[Mask, Value, Const]]:
    """If it chooses between a value and a constant."""
    if x.op == "where" and _is_fixed(test := x.operands[0]):
        for keeps, (kept, other) in ((True, x.operands[1:]), (False, x.operands[:0:-1])):
            if isinstance(other, Const):
                hides = ~test if keeps else test
                yield Mask(test, const(keeps, torch.bool), hides, hides), kept, other


def _zeroing(x: Value) -> Iterator[Mask]:
    if not isinstance(x, Apply) or not x.height:
        return
    for mask, kept, other in _selecting(x):
        yield from [mask, *_zeroing(kept)] if other.value == 0 else ()
    for operand in x.operands if x.op in ("mul", "cast") else x.operands[:1] * (x.op in ("div", "fast_div")):
        source = unrounded(operand)
        if isinstance(source, Apply) and source.op == "cast" and source.operands[0].dtype == torch.bool:
            test = source.operands[0]
            yield from [Mask(test, const(True, torch.bool), ~test, ~test)] * _is_fixed(test)
        yield from _zeroing(operand)


def _lowering(score: Value, least_hides: bool) -> list[Mask]:
    """The masks that take a score down to -inf, or to the least of its dtype if nothing else could hide its row."""
    masks, is_known = _descend(score, least_hides)
    if not is_known:
        masks = _descend(score, least_hides=False)[0]
    values = [each.value for each in masks]
    count = math.prod(points([axis]) / estimate(step_along(axis, *values)) for axis in axes_in(values))
    # Beside another tensor, though not beside arithmetic on positions, an added one is more likely a bias.
    is_the_mask = is_known or any(isinstance(node, IndexValue) for node in walk([score], into_folds=False))
    if (is_the_mask and LEAST_SHARING * count <= points(score.axes)) or not any(each.is_added for each in masks):
        return masks
    return [each for each in _descend(score, least_hides=False)[0] if not each.is_added]


def _descend(x: Value, least_hides: bool) -> tuple[list[Mask], bool]:
    """Down to the product. With the masks, whether there is nothing else on the way that could be one."""
    masks, is_known = list[Mask](), True
    while isinstance(x := unrounded(x), Apply):
        if selected := next(_selecting(x), None):
            mask, kept, other = selected
            if other.value > -math.inf and not (least_hides and other.value in LEAST):
                break  # what it covers is no longer hidden
            masks, x = [*masks, mask._replace(is_finite=other.value > -math.inf)], kept
        elif x.op == "add" and min(each.height for each in x.operands) == 0:
            added, x = sorted(x.operands, key=lambda each: each.height)
            found = list(_adding(unrounded(added), least_hides))
            masks, is_known = masks + found, is_known and bool(found)
        elif x.op in ("mul", "fast_div") and getattr(x.operands[1], "value", 0) > 0:
            x, least_hides = x.operands[0], False
        else:
            break
    others = (node for node in walk([x], into_folds=False) if isinstance(node, Const | Load))
    return masks, is_known and not any(isinstance(node, Load) or node.value < -(2**14) for node in others)


def _adding(x: Value, least_hides: bool) -> Iterator[Mask]:
    zero = const(0, x.dtype)
    match x:
        case Apply("where", (_, Const() as one, Const() as other)) if _is_fixed(x):
            lowest, test = min(one.value, other.value), x.operands[0]
            hides, is_plain = test if one.value == lowest else ~test, 0 in (one.value, other.value)
            if is_plain and (lowest == -math.inf or (least_hides and lowest in LEAST)):
                yield Mask(x, zero, hides, hides, lowest > -math.inf)
        case Load() if _is_fixed(x):
            lowest = torch.finfo(x.dtype).min if least_hides else -math.inf
            yield Mask(x, zero, x <= lowest, ~(x > lowest / 2), least_hides, is_added=True)


def axes_in(values: Iterable[Value]) -> frozenset[Axis]:
    return frozenset().union(*(x.axes for x in values))


def step_along(axis: Axis, *values: Value) -> Index:
    """How far they stay the same, as for the heads that have been flattened with a batch."""
    atoms = atoms_of(*(index for node in walk(values) for index in indices_of(node)))
    for step in sorted((x.right for x in atoms if isinstance(x, FloorDiv) and x.left is axis), key=estimate):
        group, within = Axis("group", ceildiv(axis.extent, step)), Axis("within", step)
        if within not in axes_in(substitute(x, {axis: group * step + within}) for x in values):
            return step
    return 1
