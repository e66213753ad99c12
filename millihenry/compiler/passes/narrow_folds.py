"""Drops the members of a fold's tuple that nothing needs, and folds int64 in 32 bits where its range allows.

    count[i] = scan(add, [i64(x[r] > 0) for r in range(64)], at=i)
becomes
    count[i] = i64(scan(add, [i32(x[r] > 0) for r in range(64)], at=i))

Each word of a tuple takes a register for every element, and a shuffle for every step across threads.
"""

from collections import defaultdict
from collections.abc import Collection

import torch

from millihenry.ir.bounds import bounds, fits
from millihenry.ir.folds import Values, combined, combiner, simple, simple_op
from millihenry.ir.loops import per_nest
from millihenry.ir.ops import COMPARISONS
from millihenry.ir.program import Nest, Program
from millihenry.ir.rewrite import Rewriter, bind
from millihenry.ir.values import Apply, Combiner, Const, Fold, Node, Param, Projection, cast, const, walk


def narrow_folds(program: Program) -> Program:
    return per_nest(program, lambda nest: nest.rebuilt(_Narrowing(nest)) if nest.folds else nest, with_dots=False)


class _Narrowing(Rewriter):
    def __init__(self, nest: Nest) -> None:
        super().__init__()
        self.read = defaultdict[object, set[int]](set)  # a scan that is read at two positions stays one scan
        for each in nest.nodes:
            if isinstance(each, Projection):
                self.read[each.fold.combine, each.fold.operands].add(each.slot)

    def node(self, node: Node) -> Node:
        if not isinstance(node, Projection) or type(old := node.fold) is not Fold or old.order:
            return super().node(node)
        fold, kept = self.value(old), _needed(old.combine, self.read[old.combine, old.operands])
        dtypes = [fold.operands[slot].dtype for slot in kept]
        if _fits_in_int32(old, kept):
            dtypes = [torch.int32 if dtype == torch.int64 else dtype for dtype in dtypes]
        if dtypes == [x.dtype for x in fold.operands]:
            return Projection(fold, node.slot)
        operands = tuple(cast(fold.operands[slot], dtype) for slot, dtype in zip(kept, dtypes, strict=True))
        narrow = bind(_restricted(fold.combine, kept, dtypes), fold.axis, operands, fold.at, fold.reverse)
        return cast(Projection(narrow, kept.index(node.slot)), node.dtype)


def _needed(combine: Combiner, slots: Collection[int]) -> list[int]:
    uses = (x.slot % len(combine.results) for x in walk(combine.results[n] for n in slots) if isinstance(x, Param))
    more = {*slots, *uses}
    return sorted(more) if len(more) == len(slots) else _needed(combine, more)


def _fits_in_int32(fold: Fold, slots: list[int]) -> bool:
    """With room for an identity beyond each end. The bounds of a sum or a selection hold for its parts too."""
    steps = (x for x in walk(fold.combine.results) if isinstance(x, Apply))
    uses = (step for step in steps if any(x.dtype == torch.int64 for x in step.operands))
    if not simple_op(fold.combine) and not all(map(_goes_by_order, uses)):
        return False  # the identity's size might matter
    ranges = (bounds(Projection(fold, slot)) for slot in slots if fold.operands[slot].dtype == torch.int64)
    return all(fits(low - 1, torch.int32) and fits(high + 1, torch.int32) for low, high in ranges)


def _goes_by_order(node: Apply) -> bool:
    ops = *COMPARISONS, "where", "maximum", "minimum"
    return node.op in ops and not any(isinstance(x, Const) for x in node.operands)


def _restricted(combine: Combiner, slots: list[int], dtypes: list[torch.dtype]) -> Combiner:
    if op := simple_op(combine):
        return simple(op, dtypes[0])

    def whole(part: Values) -> Values:
        given = dict(zip(slots, part, strict=True))
        return [cast(given.get(n, const(0, x.dtype)), x.dtype) for n, x in enumerate(combine.results)]

    def merge(a: Values, b: Values) -> Values:
        results = combined(combine, whole(a), whole(b))
        return [cast(results[slot], dtype) for slot, dtype in zip(slots, dtypes, strict=True)]

    identity = combine.identity and [
        max(min(x.value, 2**31 - 1), -(2**31)) if dtype == torch.int32 else x.value
        for x, dtype in zip((combine.identity[slot] for slot in slots), dtypes, strict=True)
    ]
    return combiner(merge, dtypes, identity or None)
