"""For the option `batch_invariant`: fixes the order of each fold that rounds, and refuses what has no such order.

Every other value is rounded as in eager however it is fused, so the program then has one result, bit for bit.
"""

from typing import Any, NoReturn

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.lower.calls import FallbackError, is_library
from millihenry.ir.contraction import contraction
from millihenry.ir.folds import order_shows, ordered, reduce, simple_op
from millihenry.ir.program import Call, Origin, Statement
from millihenry.ir.rewrite import Transform
from millihenry.ir.values import Projection, Value

# Calls that only move their elements.
_EXACT = {f"aten.{name}.default" for name in ("copy", "_to_copy", "empty_strided")} | {"aten.sort.stable"}


class InvarianceError(FallbackError):
    """An operator's result for a row may depend on the batch."""


def made_invariant(statement: Statement, operator: Any) -> Statement:
    """`operator` is the one whose lowering made the statement."""
    origin = (Origin(""), *statement.origins)[-1]
    if isinstance(statement, Call):
        if statement.role == "host" and statement.target == "aten.randint.low":
            _refuse(origin, "a row's random numbers depend on its place in the batch")
        if not _is_exact(statement):
            _refuse(origin, "with these arguments it is not compiled, and another's kernel may depend on the sizes")
        return statement
    if any(store.combine in ("add", "mul") and store.buffer.dtype.is_floating_point for store in statement.stores):
        _refuse(origin, "it accumulates floats by atomics, in any order")
    is_product = isinstance(operator, torch_private.OpOverload) and operator.namespace in ("aten", "millihenry")

    def in_order(x: Value) -> Value | None:
        if not isinstance(x, Projection) or not order_shows(fold := x.fold):
            return None
        if fold.at is not None or (op := simple_op(fold.combine)) is None:
            _refuse(origin, "only plain sums and products of floats have a fixed order, and no scan has")
        found = contraction(fold) if is_product and is_library(operator) else None
        return reduce(ordered(op, found.order if found else "pairwise", x.dtype), fold.axis, fold.operands)[0]

    return statement.rebuilt(Transform(in_order)) if statement.folds else statement


def _is_exact(call: Call) -> bool:
    """The host's own calls compute sizes, make views and run nested programs. Some work on another device."""
    rounds = any(x.shape and (x.dtype.is_floating_point or x.dtype.is_complex) for x in call.writes)
    return call.target in _EXACT or (call.role == "host" and (call.aliases or not rounds))


def _refuse(origin: Origin, reason: str) -> NoReturn:
    raise InvarianceError(
        f"the option batch_invariant cannot be kept for {origin.op}: {reason}. Compute it outside the compiled code, "
        "or in another way" + f"\n  at {origin.line}" * bool(origin.line)
    )
