"""Recognises a matrix product with nothing fused into it, which cuBLAS could compute instead."""

import torch

from millihenry.ir.access import address_of, as_view
from millihenry.ir.contraction import as_dot
from millihenry.ir.index.arithmetic import dense_strides
from millihenry.ir.index.atoms import Axis, Index, estimate
from millihenry.ir.index.ranges import at_most, factor
from millihenry.ir.program import Call, Nest, Operand, Origin, Program, Store, View
from millihenry.ir.values import Apply, Const, Load, Projection, Value


def library_call(nest: Nest, program: Program) -> Call | None:
    match nest.effects:
        case (Store(buffer, axes, index, value, (), None),) if axes == index and len(axes) in (2, 3):
            product, alpha, bias, beta = _terms(_uncast(value))
        case _:
            return None
    if not isinstance(product, Projection) or (found := as_dot(product.fold)) is None or found.is_float32:
        return None
    if product.fold.order:  # the library's is its own
        return None
    (*batch, row, column), k = axes, product.fold.axis
    factors = [x.operands[0] if found.is_tf32 and isinstance(x, Apply) else x for x in (found.left, found.right)]
    left, right = factors if row in found.m else factors[::-1]
    operands = [_viewed(left, (*batch, row, k), program), _viewed(right, (*batch, k, column), program)]
    if bias is not None:
        operands.insert(0, _viewed(bias, axes if bias.axes - {column} else (column,), program))
    is_integer = left.dtype == torch.int8
    if is_integer and (batch or bias is not None or not _suits_int_mm(row, column, k)):
        return None
    dtypes = {x.dtype for x in (left, right, *[bias] * (bias is not None)) if x is not None}
    if (
        None in operands
        or dtypes != {torch.int8 if buffer.dtype == torch.int32 else buffer.dtype}
        or (bias is None and alpha != 1)
    ):
        return None
    name = "_int_mm" if is_integer else ("bmm" if batch else "mm") if bias is None else "baddbmm" if batch else "addmm"
    scales = tuple((name, number) for name, number in (("beta", beta), ("alpha", alpha)) if number != 1)
    call = Call(f"aten.{name}.default", tuple(operands), scales, buffer, "library", (Origin(name), *nest.origins)[-1])
    return call if _is_row_major(buffer.shape, program.strides_of(buffer)) else None


def _uncast(x: Value) -> Value:
    return x.operands[0] if isinstance(x, Apply) and x.op == "cast" else x


def _terms(value: Value) -> tuple[Value, float, Value | None, float]:
    """As `alpha * product + beta * bias`."""

    def scaled(x: Value) -> tuple[Value, float]:
        match x:
            case Apply("mul", (inner, Const() as scale)) if scale.value != 0:
                return inner, scale.value
        return x, 1

    if not (isinstance(value, Apply) and value.op == "add"):
        return *scaled(value), None, 1
    product, (bias, beta) = scaled(value.operands[0]), scaled(value.operands[1])
    return *product, _uncast(bias), beta


def _viewed(x: Value, axes: tuple[Axis, ...], program: Program) -> Operand:
    if not isinstance(x, Load) or x.guard or x.buffer.place:
        return None
    if x.index == axes and x.buffer.shape == tuple(axis.extent for axis in axes):
        return x.buffer
    found = as_view(address_of(x, program), axes)
    return found and View(x.buffer, tuple(axis.extent for axis in axes), *found)


def _suits_int_mm(row: Axis, column: Axis, k: Axis) -> bool:
    return at_most(17, row.extent) and factor(column.extent) % 8 == factor(k.extent) % 8 == 0


def _is_row_major(shape: tuple[Index, ...], strides: tuple[Index, ...]) -> bool:
    """As the library's results are."""
    return all(
        n == 1 or estimate(a) == estimate(b) for n, a, b in zip(shape, strides, dense_strides(shape), strict=True)
    )
