"""Where a tensor's elements lie, and giving it the strides that compiled code expects."""

import torch


def span(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie from its first to its last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def conform(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """`tensor` if `strides` address it rightly, else a copy with those strides."""
    actual = tensor.stride()
    if actual == strides:
        return tensor
    shape = tensor.shape
    if 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, actual, strides, strict=True)):
        return tensor
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    # PyTorch refuses to write along a stride of 0, where the first element stands for all.
    distinct = tuple(slice(None) if stride else 0 for stride in strides)
    copy[distinct].copy_(tensor[distinct])
    return copy
