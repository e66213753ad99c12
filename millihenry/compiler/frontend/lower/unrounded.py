"""Lets the readers of a half-precision result have it as it was before it was rounded.

    s[i] = bf16(x[i] * 2); y[i] = exp(f32(s[i]))
becomes
    wide[i] = x[i] * 2; s[i] = bf16(wide[i]); y[i] = exp(wide[i])

A matrix product still takes the rounded one, as its factor.
"""

from collections.abc import Collection

import torch

from millihenry.ir.contraction import contraction
from millihenry.ir.loops import fresh_names, stored
from millihenry.ir.ops import HALVES
from millihenry.ir.program import Nest, Program, Statement, Store
from millihenry.ir.rewrite import Transform
from millihenry.ir.values import Apply, Buffer, Load, Value, cast, load, where

UNROUNDED = "millihenry_unrounded"  # marks a node of the graph


def unrounded(program: Program, buffers: Collection[Buffer]) -> Program:
    wide, names, body = dict[Buffer, Buffer](), fresh_names(program, "wide"), list[Statement]()

    def widened(x: Value) -> Value:
        match x:
            case Load(buffer, index, conditions) if buffer in wide:
                return load(wide[buffer], index, conditions)
            case Apply("where", (condition, then, otherwise)):
                return where(condition, widened(then), widened(otherwise))
        return cast(x, torch.float32)

    def reading(x: Value) -> Value | None:
        is_widening = isinstance(x, Apply) and x.op == "cast" and x.operands[0].dtype in HALVES
        return widened(x.operands[0]) if isinstance(x, Apply) and is_widening else None

    def before_rounding(x: Value) -> Value:
        match x:
            case Apply("cast", (operand,)):
                return operand
            case Apply("where", (condition, then, otherwise)):
                return where(condition, before_rounding(then), before_rounding(otherwise))
        return widened(x)

    read = {buffer for nest in program.nests if not _is_product(nest) for buffer in nest.reads}
    for statement in program.body:
        if isinstance(statement, Nest) and wide.keys() & {*statement.reads} and not _is_product(statement):
            statement = statement.rebuilt(Transform(reading))
        match statement:
            case Nest([Store(buffer, axes, index, value, (), None)]) if buffer in buffers and buffer in read:
                if buffer.dtype in HALVES and axes == index:
                    first = stored(next(names), axes, before_rounding(value))
                    wide[buffer], rounded = first.buffer, cast(load(first.buffer, axes), buffer.dtype)
                    body.append(Nest((first,), statement.origins))
                    statement = Nest((Store(buffer, axes, index, rounded),), statement.origins)
        body.append(statement)
    return program.with_body(body)


def _is_product(nest: Nest) -> bool:
    return any(map(contraction, nest.folds))
