"""Reductions and scans, and the combine functions that the compiler itself knows."""

import math
from collections.abc import Callable, Sequence

import torch

from millihenry.ir.index.arithmetic import normal
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.interning import memoised
from millihenry.ir.ops import HALVES
from millihenry.ir.rewrite import Substitution, Transform, bind
from millihenry.ir.values import (
    Apply,
    Combiner,
    Fold,
    IRError,
    Load,
    Number,
    Ordered,
    Param,
    Projection,
    Value,
    apply,
    const,
    neutral,
    walk,
    where,
)

Values = Sequence[Value]


def combiner(
    function: Callable[[Values, Values], Values],
    dtypes: Sequence[torch.dtype],
    identity: Sequence[Number] | None = None,
) -> Combiner:
    """Trace `function(earlier, later)` over tuples of these dtypes."""
    params = [Param(slot, dtype) for slot, dtype in enumerate([*dtypes, *dtypes])]
    results = tuple(function(params[: len(dtypes)], params[len(dtypes) :]))
    if [result.dtype for result in results] != list(dtypes):
        raise IRError(f"a combine function must keep its dtypes {list(dtypes)}, not give {[r.dtype for r in results]}")
    if any(node.axes or node.height or isinstance(node, Load) for node in walk(results)):
        raise IRError("a combine function may use only its arguments and constants")
    return Combiner(results, None if identity is None else tuple(map(const, identity, dtypes)))


def combined(combine: Combiner, earlier: Values, later: Values) -> list[Value]:
    """The combine function, inlined."""
    arguments = [*earlier, *later]
    call = Transform(lambda value: arguments[value.slot] if isinstance(value, Param) else None)
    return [call.value(result) for result in combine.results]


@memoised
def simple(op: str, dtype: torch.dtype) -> Combiner:
    """The combine function of one commutative operation, such as "add", "maximum" or "bit_or"."""
    identity = neutral(op, dtype)
    if identity is None or dtype in HALVES:
        raise IRError(f"cannot accumulate {dtype} by {op}" + ": cast it to float32 first" * (dtype in HALVES))
    return combiner(lambda a, b: [apply(op, a[0], b[0])], [dtype], [0 if op == "add" else identity.value])


def simple_op(combine: Combiner) -> str | None:
    """The inverse of `simple`."""
    match combine.results:
        case (Apply(op, (Param(0), Param(1)), dtype),) if neutral(op, dtype) is not None:
            return op if combine is simple(op, dtype) else None
    return None


def ordered(op: str, order: str, dtype: torch.dtype) -> Combiner:
    """`simple_op` does not know it, so no algebra is done on its folds."""
    plain = simple(op, dtype)
    return Ordered(plain.results, plain.identity, order)


def order_shows(fold: Fold) -> bool:
    """Whether it rounds, in an order that is left to its schedule."""
    floats = (x for x in walk(fold.combine.results) if isinstance(x, Apply) and x.dtype.is_floating_point)
    return not fold.order and any(x.op not in ("where", "maximum", "minimum") for x in floats)


def selects(combine: Combiner, slot: int) -> bool:
    """Whether that member of the result is always one of the two that were given."""

    def is_given(x: Value) -> bool:
        if isinstance(x, Apply) and x.op in ("where", "maximum", "minimum"):
            return all(map(is_given, x.operands[-2:]))
        return isinstance(x, Param) and x.slot % len(combine.results) == slot

    return is_given(combine.results[slot])


@memoised
def arg_extreme(dtype: torch.dtype, largest: bool) -> Combiner:
    """Over (value, int64 position): NaN beats every number, and the lowest position wins a tie."""

    def better(a: Values, b: Values) -> Values:
        wins, ties = a[0] > b[0] if largest else a[0] < b[0], apply("eq", a[0], b[0])
        if dtype.is_floating_point:
            a_nan, b_nan = apply("ne", a[0], a[0]), apply("ne", b[0], b[0])
            wins, ties = wins | a_nan & ~b_nan, ties | a_nan & b_nan
        first = wins | ties & (a[1] < b[1])
        return where(first, a[0], b[0]), where(first, a[1], b[1])

    worst = neutral("maximum" if largest else "minimum", dtype)
    assert worst is not None
    return combiner(better, [dtype, torch.int64], [worst.value, torch.iinfo(torch.int64).max])


@memoised
def moments(dtype: torch.dtype) -> Combiner:
    """Over (mean, sum of squared deviations, count): Chan's parallel form of Welford's update."""

    def merge(a: Values, b: Values) -> Values:
        gap, count = b[0] - a[0], a[2] + b[2]
        step = gap * apply("fast_div", b[2], apply("maximum", count, 1))
        return a[0] + step, apply("fma", gap * a[2], step, a[1] + b[1]), count

    return combiner(merge, [dtype] * 3, [0, 0, 0])


def lesser_share(a: Value, b: Value) -> Value:
    """The exponential of the lesser over that of the greater. Equal infinities must not be subtracted."""
    return apply("fast_exp", where(apply("eq", a, b), 0, -apply("abs", a - b)))


@memoised
def online_softmax(dtype: torch.dtype) -> Combiner:
    """Over (maximum, sum of `exp(x - maximum)`), at one `exp` a step."""

    def merge(a: Values, b: Values) -> Values:
        scale = lesser_share(a[0], b[0])
        total = where(a[0] < b[0], apply("fma", a[1], scale, b[1]), apply("fma", b[1], scale, a[1]))
        return apply("maximum", a[0], b[0]), total

    return combiner(merge, [dtype] * 2, [-math.inf, 0])


def reduce(combine: Combiner, axis: Axis, operands: Values) -> list[Value]:
    """Combiner the operands over every value of `axis`, in any order."""
    if combine.identity is None:
        raise IRError("a reduction needs a combine function with an identity")
    return list(combine.identity) if axis.extent == 0 else _fold(combine, axis, operands, None, False)


def scan(combine: Combiner, axis: Axis, operands: Values, at: Index, reverse: bool = False) -> list[Value]:
    """Combiner the operands from one end of `axis` up to and including position `at`."""
    return _fold(combine, axis, operands, normal(at), reverse)


def _fold(combine: Combiner, axis: Axis, operands: Values, at: Index | None, reverse: bool) -> list[Value]:
    if [operand.dtype for operand in operands] != [result.dtype for result in combine.results]:
        raise IRError(f"the combine function does not take {[operand.dtype for operand in operands]}")
    if axis.extent == 1:
        return list(map(Substitution({axis: 0}).value, operands))
    fold = bind(combine, axis, tuple(operands), at, reverse)
    return [Projection(fold, slot) for slot in range(len(operands))]


def reduce_by(op: str, axis: Axis, operand: Value) -> Value:
    return reduce(simple(op, operand.dtype), axis, [operand])[0]
