"""How a traced tensor lies in its storage. What it shows of that may rest on a dynamic size, which adds a guard."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from millihenry.compiler.frontend import torch_private


def memory_order(x: torch.Tensor) -> list[int]:
    """The dimensions, outermost first. It goes by hints, and adds no guard."""
    return sorted(range(x.ndim), key=lambda dim: -torch_private.hint(x.stride()[dim]))


def in_order(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """Dense, with its dimensions in this order in memory."""
    return x.permute(*order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def _steps(x: torch.Tensor) -> list[tuple[Any, Any]]:
    """The stride and the size of each dimension that has more than one element, from the innermost."""
    pairs = [(stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if not guard_or_false(size < 2)]
    return sorted(pairs, key=lambda pair: torch_private.typical(pair[0]))


def overlaps_itself(x: torch.Tensor) -> bool:
    span = 0
    for stride, size in _steps(x):
        if guard_or_false(stride <= span) and not guard_or_false(x.numel() == 0):
            return True
        span += stride * (size - 1)
    return False


def is_dense(x: torch.Tensor) -> bool:
    span = 1
    for stride, size in _steps(x):
        if not guard_or_false(stride == span):
            return False
        span *= size
    return True


def shows(whole: torch.Tensor, part: torch.Tensor) -> bool:
    """Whether each element of `part` is plainly one of `whole`: no digit of its address carries into the next."""
    if guard_or_false(whole.numel() == 0) or guard_or_false(part.numel() == 0):
        return guard_or_false(part.numel() == 0)
    runs: list[tuple[Any, Any]] = []  # with dimensions that leave no gap between them merged
    for stride, size in (step for step in _steps(whole) if not guard_or_false(step[0] == 0)):
        merges = runs and guard_or_false(runs[-1][0] * runs[-1][1] == stride)
        runs.append((runs[-1][0], runs.pop()[1] * size) if merges else (stride, size))

    def digits(address: Any) -> Iterator[Any]:
        for stride, _ in reversed(runs):
            yield address // stride
            address %= stride
        yield address

    start = part.storage_offset() - whole.storage_offset()
    moves = [digits(start), *([digit * (size - 1) for digit in digits(stride)] for stride, size in _steps(part))]
    ends = zip(map(sum, zip(*moves, strict=True)), [*(size for _, size in reversed(runs)), 1], strict=True)
    return not guard_or_false(start < 0) and not any(guard_or_false(last >= size) for last, size in ends)
