"""Launches the Triton kernels that a user's code calls."""

import itertools
from collections.abc import Sequence
from typing import Any

import triton

from millihenry.runtime.triton_private.interpreting import interpret_users_kernel


def _unwrapped(kernel: Any) -> Any:
    """The jitted function inside an autotuner."""
    return kernel if isinstance(kernel, triton.JITFunction) else _unwrapped(kernel.fn)


def name_of(kernel: Any) -> str:
    return _unwrapped(kernel).__name__


def launch_users_kernel(
    kernel: Any, constants: dict[str, Any], names: Sequence[str], grids: Sequence[Sequence[int]], *values: Any
) -> None:
    """Launches a user's kernel as eager does. There is one grid, or one for each of an autotuner's configurations."""
    arguments = constants | dict(zip(names, values, strict=True))
    settings = [config.kwargs for config in getattr(kernel, "configs", ())] or [{}]
    if any(getattr(value, "is_cuda", False) for value in values):

        def grid(chosen: dict[str, Any]) -> Sequence[int]:
            return next(g for g, s in zip(itertools.cycle(grids), settings) if s.items() <= chosen.items())

        kernel[grid](**arguments)
    else:
        interpret_users_kernel(_unwrapped(kernel), arguments | settings[0], grids[0])
