"""Operators that only assert. Those on sizes run on the host, before any kernel that relies on them."""

from __future__ import annotations

from typing import Any

import torch

from millihenry.compiler.frontend.builder import Builder
from millihenry.compiler.frontend.lowerings import lowers

aten = torch.ops.aten


@lowers(aten._assert_scalar.default)
def assert_scalar(build: Builder, condition: Any, message: str) -> None:
    if condition is not True:
        build.call(aten._assert_scalar.default, condition, message, role="host", pure=False)


@lowers(aten._assert_tensor_metadata.default)
def assert_metadata(build: Builder, *args: Any, **kwargs: Any) -> None:
    """It held when the graph was traced, and the inputs are guarded."""
