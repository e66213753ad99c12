"""Finds where a mask leaves a loop nothing to do: the conditions on indices outside which no term counts."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch

from millihenry.ir.contraction import as_dot
from millihenry.ir.folds import simple_op
from millihenry.ir.index.arithmetic import ceildiv, extreme, guard, linear, normal
from millihenry.ir.index.atoms import Axis, Index, axes_of, indirects_of
from millihenry.ir.index.ranges import nonnegative
from millihenry.ir.interning import memoised
from millihenry.ir.ops import HALVES, INEQUALITIES
from millihenry.ir.program import Nest, Store, roots_of
from millihenry.ir.repair import running_peak, unrounded
from millihenry.ir.rewrite import Substitution
from millihenry.ir.values import (
    Apply,
    Const,
    Fold,
    IndexValue,
    Load,
    Node,
    Predicate,
    Projection,
    Value,
    apply,
    const,
    holds,
    index_value,
    indirect,
    postorder,
    reapply,
    walk,
)
from millihenry.schedule.space import parallel_axes

# Of each dtype. float16's stands for False in some of PyTorch's masks, also once it has been rounded to bfloat16.
LEAST = {*(torch.finfo(dtype).min for dtype in (*HALVES, torch.float32)), -65536.0}


@memoised
def live_conditions(*folds: Fold) -> tuple[Index, ...]:
    """For the reductions of one loop: where any of these fails, each of them has a term that changes nothing."""
    outright = hiding(folds, least_hides=False, shifts=False)
    return tuple(dict.fromkeys([*outright, *(_live(folds, least_hides=True) or _live(folds, least_hides=False))]))


def hiding(folds: Sequence[Fold], least_hides: bool, shifts: bool) -> dict[Index, dict[Node, Const]]:
    """Such conditions, each with what is constant where it fails. With `shifts`, -inf less anything counts as -inf."""
    varying = list(walk((x for fold in folds for x in fold.operands), lambda x: folds[0].axis not in x.axes, False))
    nodes = [*dict.fromkeys(x for node in varying for x in node.inputs if isinstance(x, Predicate)), *varying]
    candidates = (
        polarities(x) if isinstance(x, Predicate) else x.guard for x in nodes if isinstance(x, Predicate | Load)
    )
    identities = [pair for fold in folds for pair in zip(fold.operands, fold.combine.identity or (), strict=True)]
    found = {each: where_false(each, nodes, least_hides, shifts) for each in dict.fromkeys(chain(*candidates))}
    return {
        condition: known
        for condition, known in found.items()
        if all(x in known and known[x].value == identity.value for x, identity in identities)
    }


def _live(folds: Sequence[Fold], least_hides: bool) -> list[Index]:
    """With `least_hides`, `finfo.min` counts as -inf. It acts so only in a row of which some element is not hidden."""
    found = hiding(folds, least_hides, shifts=True)
    gaps = (
        x for known in found.values() for x in known if getattr(x, "op", "") == "sub" and known[x].value == -math.inf
    )
    rows: set[Any] = {x.operands for x in gaps if isinstance(x, Apply)}  # scores, and what is taken from all of a row
    if least_hides:
        rows |= {(fold.operands[0], Projection(fold, 0)) for fold in folds if simple_op(fold.combine) == "maximum"}
        if not all(has_no_other_mask(score, [*found]) for score, _ in rows):
            return []
    # A row that is wholly masked has a maximum of -inf, and its terms are NaN. A running maximum sees to that itself.
    running = {Projection(peak, 0) for peak in map(running_peak, folds) if peak and peak in folds and not least_hides}
    shifts = (shift for _, shift in rows if unrounded(shift) not in running and not isinstance(shift, Const))
    return [*found] if all(_is_satisfiable([*found], shift.axes) for shift in shifts) else []


def shared_guards(nest: Nest, parallel: Collection[Axis]) -> list[Index]:
    """The conditions on these axes without which the nest does nothing."""
    first, *others = (getattr(effect, "guard", ()) for effect in nest.effects)
    return [each for each in first if all(each in other for other in others) and {*parallel} >= axes_of(each) != set()]


@memoised
def wanted_rows(nest: Nest) -> tuple[Index, ...]:
    """The conditions on parallel axes without which it needs no loop with a dot, though it may store constants."""
    rows, tests = (
        {*parallel_axes(nest)},
        (x.guard for x in (*nest.stores, *nest.nodes) if isinstance(x, Store | Predicate)),
    )

    def needs_dots(condition: Index) -> bool:
        known = where_false(condition, nest.nodes, least_hides=False, shifts=False)
        effects = (effect for effect in nest.effects if condition not in getattr(effect, "guard", ()))
        used = walk((root for effect in effects for root in roots_of(effect)), lambda x: is_selected_away(x, known))
        return any(isinstance(x, Fold) and as_dot(x) for x in walk(x for x in used if isinstance(x, Fold)))

    candidates = dict.fromkeys(each for each in chain(*tests) if indirects_of(each) and rows >= axes_of(each))
    return tuple(each for each in candidates if not needs_dots(each))


def is_selected_away(node: Node, known: Collection[Node]) -> bool:
    """Whether it is a constant by selection, and not by a zero that would let a NaN through."""
    return node in known and isinstance(node, Apply) and node.op == "where"


def is_uniform(index: Index, blocks: Mapping[Axis, int]) -> bool:
    """Whether it is the same throughout each tile."""
    return all(_is_uniform_along(index, axis, blocks[axis]) for axis in axes_of(index) if blocks.get(axis, 1) > 1)


@memoised
def _is_uniform_along(index: Index, axis: Axis, block: int) -> bool:
    tile, within = Axis("tile", ceildiv(axis.extent, block)), Axis("within", block)
    return within not in axes_of(Substitution({axis: tile * block + within}).index(index))


def polarities(test: Predicate) -> list[Index]:
    """A mask may select by where it holds, or by where it does not."""
    return [*test.guard, *[normal(-1 - test.guard[0])] * (len(test.guard) == 1)]


def has_no_other_mask(score: Value, conditions: Sequence[Index]) -> bool:
    """A tensor that is added to it, or more arithmetic on indices, might hide the rest of a row."""
    nodes: list[Node] = [score]
    nodes = list(postorder(nodes, lambda _: False, lambda x: () if isinstance(x, Fold | Predicate) else x.inputs))
    tests = (x for x in nodes if isinstance(x, Predicate))
    are_known = all(len({*polarities(test)} & {*conditions}) == len(test.guard) for test in tests)
    return are_known and not any(isinstance(x, Load | IndexValue) for x in nodes)


def as_guard(x: Value) -> Value | None:
    """Makes `j < length` a condition on indices, for a loaded length. A guarded load needs no select."""
    match x:
        case Apply("where", (Predicate(conditions), Load() as loaded, Const("0.0" | "0"))):
            return loaded if {*conditions} <= {*loaded.guard} else None
    if not isinstance(x, Apply) or x.op not in INEQUALITIES:
        return None
    for (position, limit), below in ((x.operands, ("lt", "le")), (x.operands[::-1], ("gt", "ge"))):
        at = position.index if isinstance(position, IndexValue) else -1
        last = extreme(at, True) if nonnegative(at) and not position.axes <= limit.axes else None
        if last is not None and not limit.height and not isinstance(limit, IndexValue):
            is_below = x.op in below
            end = apply("minimum", limit, index_value(last + 1)) + int(is_below == (x.op in ("le", "ge")))
            edge = indirect(apply("maximum", end, 0), last + 3)
            return holds((edge - 1 - at if is_below else at - edge,))
    return None


def bounds_from(conditions: Iterable[Index], axis: Axis) -> Iterator[tuple[bool, Index]]:
    """For each that bounds the axis: whether it gives its first position or else its end, and that."""
    for condition in conditions:
        sign = linear(condition).get((axis,))
        if sign in (1, -1) and axis not in axes_of(rest := normal(condition - sign * axis)):
            yield sign == 1, normal(-rest if sign == 1 else rest + 1)


def _is_satisfiable(conditions: Sequence[Index], fixed: Collection[Axis]) -> bool:
    """Whether, wherever the fixed axes are, they all hold at some position of the one other axis."""
    if len(others := axes_of(*conditions) - {*fixed}) != 1:
        return False
    (axis,) = others
    edges = (bound if is_first else bound - 1 for is_first, bound in bounds_from(conditions, axis))
    positions = (Substitution({axis: at}).all([axis, axis.extent - 1 - axis, *conditions]) for at in (0, *edges))
    return any(not guard(*each) for each in positions)


def where_false(condition: Index, nodes: Sequence[Node], least_hides: bool, shifts: bool) -> dict[Node, Const]:
    """The values that are constant where the condition fails. Zero and -inf absorb whatever they meet."""
    constants = (x for node in nodes for x in node.inputs if isinstance(x, Const) and x.dtype.is_floating_point)
    known: dict[Node, Const] = {x: const(-math.inf, x.dtype) for x in constants if least_hides and x.value in LEAST}
    for node in nodes:
        if isinstance(node, Predicate | Load) and condition in node.guard:
            known[node] = const(0, node.dtype)
        elif isinstance(node, Predicate) and condition in polarities(node):
            known[node] = const(True, node.dtype)
        elif isinstance(node, Apply) and (shifts or node.op != "sub" or node.operands[1] in known):
            result = _applied(node, [known.get(x, x) for x in node.operands])
            known |= {node: result} if isinstance(result, Const) else {}
    return known


def _applied(node: Apply, operands: list[Value]) -> Value | None:
    numbers = [x.value if isinstance(x, Const) else None for x in operands]
    match node.op, numbers:
        case ("where", [bool(), *_]):
            return reapply(node, operands)
        case ("where", [_, then, otherwise]) if then is not None and then == otherwise:
            return operands[1]
        case _ if None not in numbers:
            return reapply(node, operands)
        case ("mul" | "bit_and", [0, _] | [_, 0]) | ("div" | "fast_div", [0, _]) | ("fma", [0, _, 0] | [_, 0, 0]):
            return const(0, node.dtype)
        case ("bit_or", [True, _] | [_, True]):
            return const(True, node.dtype)
        case ("add" | "sub", _) if -math.inf in numbers[: 2 if node.op == "add" else 1]:
            return const(-math.inf, node.dtype)
    return None
