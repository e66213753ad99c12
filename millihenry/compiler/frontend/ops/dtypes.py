"""The dtypes that operands are brought to, and that arithmetic is done in."""

from typing import Any

import torch

from millihenry.compiler.frontend.lower.tensor import Scalar, Tensor
from millihenry.ir.index.atoms import Index
from millihenry.ir.index.ranges import at_most
from millihenry.ir.ops import HALVES


def working(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` is done in."""
    return torch.float32 if dtype in HALVES else torch.int32 if dtype == torch.bool else dtype


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are combined. It has atomics."""
    return dtype if dtype.itemsize >= 4 else torch.float32 if dtype.is_floating_point else torch.int32


def counter(most: Index) -> torch.dtype:
    """The dtype to count in."""
    return torch.int32 if at_most(most, 2**31 - 1) else torch.int64


def promoted(*operands: Scalar) -> torch.dtype:
    """Eager's common dtype for two operands."""

    def stand_in(operand: Scalar) -> Any:
        if not isinstance(operand, Tensor):
            return operand if isinstance(operand, bool | float) else 0
        if operand.is_number:
            return operand.dtype == torch.bool or 0.0
        return torch.empty([0] * min(operand.ndim, 1), dtype=operand.dtype, device="meta")

    return torch.result_type(*map(stand_in, operands))
