"""Where a tensor's elements lie, and giving it the strides that compiled code expects."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch


def span(tensor: torch.Tensor) -> int:
    """How many elements of its storage lie from its first to its last, gaps included."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return last + 1 if tensor.numel() else 0


def overlapping(tensors: Iterable[tuple[int, torch.Tensor]]) -> Iterator[tuple[int, int, int]]:
    """Of numbered tensors: each two whose ranges of bytes meet, and how many bytes later the second starts."""
    ranges = sorted((x.data_ptr(), x.data_ptr() + span(x) * x.itemsize, n) for n, x in tensors if x.numel())
    unfinished: list[tuple[int, int, int]] = []
    for start, end, n in ranges:
        unfinished = [each for each in unfinished if each[1] > start]
        yield from ((other, n, start - earlier) for earlier, _, other in unfinished)
        unfinished.append((start, end, n))


def refuse_shared(tensors: Sequence[tuple[str, torch.Tensor, bool]]) -> None:
    """Each comes with its name, and whether it is written. An artifact takes it that a write changes no other."""
    for a, b, _ in overlapping(enumerate(x for _, x, _ in tensors)):
        for (first, _, is_written), (second, _, _) in itertools.permutations([tensors[b], tensors[a]]):
            if is_written:
                raise ValueError(f"the model writes to {first}, which shares memory with {second}: clone one")


def with_own_storage(x: torch.Tensor) -> torch.Tensor:
    """A copy that has the same place in a copy of the whole storage."""
    return x.detach().new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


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
