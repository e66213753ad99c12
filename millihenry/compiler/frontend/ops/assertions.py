"""Assertions. Those on values run in a kernel, and those on sizes on the host, before a kernel relies on them."""

from collections.abc import Sequence
from typing import Any

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Tensor
from millihenry.ir.index.arithmetic import loops
from millihenry.ir.index.atoms import Axis, Index
from millihenry.ir.values import Value, cast, const, index_value

aten = torch.ops.aten


@lowers(aten._assert_scalar.default)
def assert_scalar(build: Builder, condition: Any, message: str) -> None:
    if condition is not True:
        build.call(aten._assert_scalar.default, condition, message, role="host", pure=False)


@lowers(aten._assert_tensor_metadata.default)
def assert_metadata(build: Builder, *args: Any, **kwargs: Any) -> None:
    """It held when the graph was traced, and the inputs are guarded."""


@lowers(aten._assert_async)
def assert_async(build: Builder, condition: Tensor, message: str = "expected a true value") -> None:
    check_never(build, condition.to(torch.bool).map(lambda holds: ~holds), message)


def check_never(build: Builder, failed: Tensor, message: str) -> None:
    axes = loops(failed.shape)
    if failed[axes] is not const(0, failed.dtype):
        build.check(axes, cast(failed[axes], torch.int32), 1, message=message)


def check_equal(build: Builder, actual: Value, expected: Index, complaint: str, axes: Sequence[Axis] = ()) -> None:
    build.check(axes, cast(actual, torch.int64) - index_value(expected), 1, message=complaint + " by {index}")
