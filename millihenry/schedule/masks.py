"""Finds where a mask leaves a loop nothing to do: the conditions on indices outside which no term counts."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch

from millihenry.ir.folds import simple_op
from millihenry.ir.index.arithmetic import guard, linear, normal
from millihenry.ir.index.atoms import Axis, Index, axes_of, varies
from millihenry.ir.interning import memoised
from millihenry.ir.ops import HALVES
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
    reapply,
    walk,
)

_LEAST = {torch.finfo(dtype).min for dtype in (*HALVES, torch.float32)}


@memoised
def live_conditions(*folds: Fold) -> tuple[Index, ...]:
    """For the reductions of one loop. Each condition has their axis once, with the coefficient 1 or -1."""
    return _live(folds, least_hides=True) or _live(folds, least_hides=False)


def _live(folds: Sequence[Fold], least_hides: bool) -> tuple[Index, ...]:
    """With `least_hides`, `finfo.min` counts as -inf. It acts so only in a row of which some element is not hidden."""
    axis, candidates = folds[0].axis, dict[Index, None]()
    varying = list(walk((x for fold in folds for x in fold.operands), lambda node: axis not in node.axes, False))
    for node in (node for node in varying if isinstance(node, Predicate)):
        candidates |= dict.fromkeys(_polarities(node))
    found, rows = [], set[tuple[Value, Value]]()  # scores, and what is taken from all of a row
    for condition in (each for each in candidates if any(bounds_from([each], axis))):
        known = _where_false(condition, varying, least_hides)
        identities = (pair for fold in folds for pair in zip(fold.operands, fold.combine.identity or (), strict=True))
        if all(x in known and known[x].value == identity.value for x, identity in identities):
            found.append(condition)
            gaps = (x for x in known if isinstance(x, Apply) and x.op == "sub" and known[x].value == -math.inf)
            rows |= {(x.operands[0], x.operands[1]) for x in gaps}
    if least_hides:
        rows |= {(fold.operands[0], Projection(fold, 0)) for fold in folds if simple_op(fold.combine) == "maximum"}
        if not all(_has_no_other_mask(score, found) for score, _ in rows):
            return ()
    # A row that is wholly masked has a maximum of -inf, and its terms are NaN. A running maximum sees to that itself.
    running = {Projection(peak, 0) for peak in map(running_peak, folds) if peak and peak in folds and not least_hides}
    shifts = (shift for _, shift in rows if unrounded(shift) not in running and not isinstance(shift, Const))
    return tuple(found) if all(_is_satisfiable(found, shift.axes) for shift in shifts) else ()


def _polarities(test: Predicate) -> list[Index]:
    """A mask may select by where it holds, or by where it does not."""
    return [*test.guard, *[normal(-1 - test.guard[0])] * (len(test.guard) == 1)]


def _has_no_other_mask(score: Value, conditions: Sequence[Index]) -> bool:
    """A tensor that is added to it, or more arithmetic on indices, might hide the rest of a row."""
    nodes = list(walk([score], into_folds=False))
    tests = (x for x in nodes if isinstance(x, Predicate))
    are_known = all(len({*_polarities(test)} & {*conditions}) == len(test.guard) for test in tests)
    return are_known and not any(isinstance(x, Load | IndexValue) for x in nodes)


def as_guard(x: Value) -> Value | None:
    """Makes `j < length` a condition on indices, where the length is a loaded integer."""
    if not isinstance(x, Apply) or x.op not in ("lt", "le", "gt", "ge"):
        return None
    for (position, limit), below in ((x.operands, ("lt", "le")), (x.operands[::-1], ("gt", "ge"))):
        axis = position.index if isinstance(position, IndexValue) else None
        if isinstance(axis, Axis) and axis not in limit.axes and not varies(axis.extent) and not limit.height:
            is_below = x.op in below
            end = apply("minimum", limit, index_value(axis.extent)) + int(is_below == (x.op in ("le", "ge")))
            edge = indirect(apply("maximum", end, 0), axis.extent + 2)
            return holds((edge - 1 - axis if is_below else axis - edge,))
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


def _where_false(condition: Index, nodes: Sequence[Node], least_hides: bool) -> dict[Node, Const]:
    """The values that are constant where the condition fails. Zero and -inf absorb whatever they meet."""
    constants = (x for node in nodes for x in node.inputs if isinstance(x, Const) and x.dtype.is_floating_point)
    known: dict[Node, Const] = {x: const(-math.inf, x.dtype) for x in constants if least_hides and x.value in _LEAST}
    for node in nodes:
        if isinstance(node, Predicate | Load) and condition in node.guard:
            known[node] = const(0, node.dtype)
        elif isinstance(node, Predicate) and condition in _polarities(node):
            known[node] = const(True, node.dtype)
        elif isinstance(node, Apply):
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
