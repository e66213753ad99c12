"""Padding and unpadding rows of unequal length, with gradients. Compiled, the padding is neither stored nor visited.

Importing this module also lets ATen's two jagged operators be traced with several jagged dimensions, and on meta
tensors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

__all__ = ["from_padded", "to_padded"]


def to_padded(
    values: Tensor, offsets: Tensor | Sequence[Tensor], max_length: int | Sequence[int], padding_value: float = 0.0
) -> Tensor:
    """Row `b` of the result is `values[offsets[b]:offsets[b + 1]]`, cut or padded to `max_length`.

    For several jagged dimensions, give a list of offsets, outermost first, and a list of lengths.
    """
    levels = _levels(offsets, values)
    lengths = list(max_length) if isinstance(max_length, list | tuple) else [max_length]
    if len(lengths) != len(levels):
        raise ValueError(f"give one max_length for each of the {len(levels)} tensors of offsets, not {len(lengths)}")
    if values.ndim < 1:
        raise ValueError("values must have at least one dimension, along which the rows lie")
    return torch.ops.millihenry.to_padded(values, levels, lengths, padding_value)


def from_padded(dense: Tensor, offsets: Tensor | Sequence[Tensor], total: int | Tensor | None = None) -> Tensor:
    """The first `offsets[b + 1] - offsets[b]` elements of each row `dense[b]`, one row after another.

    `total` is `offsets[-1]`. Without it, the host waits for the device to learn the result's size.
    """
    levels = _levels(offsets, dense)
    if dense.ndim <= len(levels):
        raise ValueError(f"dense must have at least {len(levels) + 1} dimensions, not {dense.ndim}")
    return torch.ops.millihenry.from_padded(dense, levels, int(total) if isinstance(total, Tensor) else total)


def _levels(offsets: Tensor | Sequence[Tensor], data: Tensor) -> list[Tensor]:
    levels: list[Any] = list(offsets) if isinstance(offsets, list | tuple) else [offsets]
    if not levels or not all(isinstance(level, Tensor) for level in levels):
        raise TypeError("offsets must be a tensor, or a list of one tensor for each jagged dimension")
    for level in levels:
        if level.ndim != 1 or level.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"offsets must be a 1-D int32 or int64 tensor, not {level.ndim}-D {level.dtype}")
        if level.device != data.device:
            raise ValueError(f"the offsets are on {level.device}, but the data is on {data.device}")
    return levels


def _padded_like(values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float = 0.0) -> Tensor:
    for level in offsets:
        torch._check_value(level.shape[0] >= 1, lambda: "offsets must hold one more element than there are rows")
    for length in max_lengths:
        torch._check_value(length >= 0, lambda: "max_length cannot be negative")
    torch._check_value(len(offsets) == len(max_lengths), lambda: "give one max_length for each tensor of offsets")
    return values.new_empty(offsets[0].shape[0] - 1, *max_lengths, *values.shape[1:])


def _jagged_like(dense: Tensor, offsets: list[Tensor], total: Any = None) -> Tensor:
    rows, given = dense.shape[0], offsets[0].shape[0]
    torch._check_value(given == rows + 1, lambda: f"{rows} rows need {rows + 1} offsets, not {given}")
    if total is None:
        total = torch.library.get_ctx().new_dynamic_size()
    torch._check_value(total >= 0, lambda: "the total cannot be negative")
    return dense.new_empty(total, *dense.shape[len(offsets) + 1 :])


def _coordinates(
    offsets: list[Tensor], total: int, max_lengths: Sequence[int], exact: bool
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Where each element lies among the values, and where in the padded tensor. `exact` allows none to be left out."""
    rows = torch.arange(len(offsets[0]) - 1, device=offsets[0].device)
    coordinates = [rows]
    for level, size, longest in zip(offsets, [*(len(o) - 1 for o in offsets[1:]), total], max_lengths, strict=True):
        lengths = level.diff().long()
        _refuse(level, (level < 0) | (level > size), f"the offset {{}} is outside the {size} elements")
        _refuse(lengths, lengths < 0, "offsets must not decrease, but a row has the length {}")
        if exact:
            _refuse(lengths, lengths > longest, f"a row of length {{}} is longer than the padded size {longest}")
            _refuse(level[:1], level[:1] != 0, "offsets must start at 0, not {}")
            _refuse(level[-1:], level[-1:] != size, f"offsets must end at the total {size}, not {{}}")
        lengths = lengths[rows].clamp(max=longest)
        parents = torch.repeat_interleave(lengths)
        steps = torch.arange(len(parents), device=level.device) - (lengths.cumsum(0) - lengths)[parents]
        rows, coordinates = level[rows][parents] + steps, [*(each[parents] for each in coordinates), steps]
    return rows, tuple(coordinates)


def _refuse(numbers: Tensor, wrong: Tensor, message: str) -> None:
    if wrong.any():
        raise IndexError(message.format(numbers[wrong][0].item()))


@torch.library.custom_op("millihenry::to_padded", mutates_args=())
def _to_padded(values: Tensor, offsets: list[Tensor], max_lengths: list[int], padding_value: float) -> Tensor:
    dense = _padded_like(values, offsets, max_lengths).fill_(padding_value)
    positions, coordinates = _coordinates(offsets, len(values), max_lengths, exact=False)
    return dense.index_put_(coordinates, values[positions])


@torch.library.custom_op("millihenry::from_padded", mutates_args=())
def _from_padded(dense: Tensor, offsets: list[Tensor], total: int | None) -> Tensor:
    total = max(sum(offsets[-1][-1:].tolist()), 0) if total is None else total
    _jagged_like(dense.to("meta"), offsets, total)  # checks the shapes
    return dense[_coordinates(offsets, total, dense.shape[1 : len(offsets) + 1], exact=True)[1]].contiguous()


@torch.library.custom_op("millihenry::to_padded_backward", mutates_args=())
def _to_padded_backward(dense: Tensor, offsets: list[Tensor], total: int) -> Tensor:
    """As `from_padded`, but an element that was cut off, or is in no row, is zero."""
    positions, coordinates = _coordinates(offsets, total, dense.shape[1 : len(offsets) + 1], exact=False)
    return _jagged_like(dense, offsets, total).zero_().index_put_((positions,), dense[coordinates])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(*inputs[1])


def _unpad_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    offsets = list(ctx.saved_tensors)
    return _to_padded_backward(grad, offsets, ctx.shape[0]), [None] * len(offsets), None, None


def _pad_gradient(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    offsets = list(ctx.saved_tensors)
    return _to_padded(grad, offsets, list(ctx.shape[1 : len(offsets) + 1]), 0.0), [None] * len(offsets), None


_to_padded.register_fake(_padded_like)
_to_padded.register_autograd(_unpad_gradient, setup_context=_remember)
for _unpadding in _from_padded, _to_padded_backward:
    _unpadding.register_fake(_jagged_like)
    _unpadding.register_autograd(_pad_gradient, setup_context=_remember)
torch.library.register_fake("aten::_jagged_to_padded_dense_forward", _padded_like, allow_override=True)
torch.library.register_fake("aten::_padded_dense_to_jagged_forward", _jagged_like, allow_override=True)
