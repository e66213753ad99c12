"""A scan with any associative function, in logarithmic depth and linear work, made of ordinary operators.

Going up, neighbours are combined in pairs. The scan of those pairs is the result at the odd positions, and coming
down, each even position combines the result before it with its own element.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from millihenry.compiler.frontend import torch_private

Step = Callable[..., Sequence[Tensor]]  # of the earlier leaves, the later leaves, and whatever else it needs


def tree_scan(step: Step, xs: Sequence[Tensor], traced: bool = False) -> list[Tensor]:
    """Along dimension 0. `step` takes single slices. In a `traced` graph, the compiler places the results."""
    combine = torch.vmap(step, randomness="different")
    if xs[0].shape[0] < 2:
        if xs[0].shape[0]:
            combine(*xs, *xs)  # so that a faulty function is reported
        return [x.clone() for x in xs]
    pairs = _paired(combine, xs)
    if traced or torch_private.active_transforms() or any(x.requires_grad for x in (*xs, *pairs)):
        return _interleaved(combine, xs, pairs)
    results = [torch.empty_like(x) for x in xs]
    _fill(combine, xs, pairs, results)
    return results


def _paired(combine: Step, xs: Sequence[Tensor]) -> Sequence[Tensor]:
    half = xs[0].shape[0] // 2
    return combine(*(_every_other(x, first, half) for first in (0, 1) for x in xs))


def _every_other(x: Tensor, first: int, count: int) -> Tensor:
    """A slice would guard on the parity of a dynamic length. Past the end, the last element is repeated."""
    if isinstance(count, int):
        return x[first : first + 2 * count : 2]
    return x[(first + 2 * torch.arange(count, device=x.device)).clamp(max=x.shape[0] - 1)]


def _fill(combine: Step, xs: Sequence[Tensor], pairs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Every level writes into a strided view of the final results, so each element is written once."""
    odds, count = [result[1::2] for result in results], (len(xs[0]) - 1) // 2
    if len(pairs[0]) > 1:
        _fill(combine, pairs, _paired(combine, pairs), odds)
    else:
        for odd, pair in zip(odds, pairs, strict=True):
            odd.copy_(pair)
    evens = combine(*(odd[:count] for odd in odds), *(x[2::2] for x in xs)) if count else [x[:0] for x in xs]
    for result, x, even in zip(results, xs, evens, strict=True):
        result[0], result[2::2] = x[0], even


def _interleaved(combine: Step, xs: Sequence[Tensor], pairs: Sequence[Tensor]) -> list[Tensor]:
    """Without mutation, which would make the gradient's work grow with the depth."""
    length, half = xs[0].shape[0], pairs[0].shape[0]
    odds = _interleaved(combine, pairs, _paired(combine, pairs)) if half > 1 else pairs
    if not isinstance(length, int):
        evens = combine(*odds, *(_every_other(x, 2, half) for x in xs))
        return [_woven(x, odd, even) for x, odd, even in zip(xs, odds, evens, strict=True)]
    count = (length - 1) // 2
    evens = combine(*(odd[:count] for odd in odds), *(x[2::2] for x in xs)) if count else [x[:0] for x in xs]
    return [
        torch.cat([x[:1], torch.stack([odd[:count], even], 1).flatten(0, 1), odd[count:]])
        for x, odd, even in zip(xs, odds, evens, strict=True)
    ]


def _woven(x: Tensor, odd: Tensor, even: Tensor) -> Tensor:
    """The first element of `x`, then `odd` and `even` in turn, with no guard on a dynamic length."""
    position = torch.arange(x.shape[0], device=x.device)
    source = ((position - 1).clamp(min=0) // 2).clamp(max=odd.shape[0] - 1)
    position = position.view(-1, *[1] * (x.ndim - 1))
    return torch.where(position % 2 == 1, odd[source], torch.where(position == 0, x[:1], even[source]))
