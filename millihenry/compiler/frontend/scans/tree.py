"""A scan with any associative function, in logarithmic depth and linear work, made of ordinary operators.

Going up, neighbours are combined in pairs. The scan of those pairs is the result at the odd positions, and coming
down, each even position combines the result before it with its own element.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from millihenry.compiler.frontend import torch_private

aten = torch.ops.aten
Step = Callable[..., Sequence[Tensor]]  # of the earlier leaves, the later leaves, and whatever else it needs
Weave = Callable[[Tensor, Tensor, Tensor], Tensor]

# Below this length a level may have one element or none. PyTorch would compile a dynamic length anew for each case.
SHORT = 7


def tree_scan(step: Step, xs: Sequence[Tensor], traced: bool = False) -> list[Tensor]:
    """Along dimension 0. `step` takes single slices. In a `traced` graph, the compiler places the results."""
    combine = torch.vmap(step, randomness="different")
    if xs[0].shape[0] < 2:
        if xs[0].shape[0]:
            combine(*xs, *xs)  # so that a faulty function is reported
        return [x.clone() for x in xs]
    if traced or torch_private.active_transforms():
        return _scanned(combine, xs, interleave)
    pairs = _paired(combine, xs)
    if any(x.requires_grad for x in (*xs, *pairs)):  # mutation would make the gradient's work grow with the depth
        return _joined(combine, xs, _scanned(combine, pairs, _woven), _woven)
    results = [torch.empty_like(x) for x in xs]
    _fill(combine, xs, pairs, results)
    return results


def _paired(combine: Step, xs: Sequence[Tensor]) -> Sequence[Tensor]:
    return combine(*(x[:-1:2] for x in xs), *(x[1::2] for x in xs))


def _evens(combine: Step, xs: Sequence[Tensor], odds: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results at positions 2, 4 and so on."""
    own = [x[2::2] for x in xs]
    count = own[0].shape[0]
    return combine(*(aten.slice(odd, 0, 0, count) for odd in odds), *own) if count else own


def _fill(combine: Step, xs: Sequence[Tensor], pairs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Every level writes into a strided view of the final results, so each element is written once."""
    odds = [result[1::2] for result in results]
    if len(pairs[0]) > 1:
        _fill(combine, pairs, _paired(combine, pairs), odds)
    else:
        for odd, pair in zip(odds, pairs, strict=True):
            odd.copy_(pair)
    for result, x, even in zip(results, xs, _evens(combine, xs, odds), strict=True):
        result[0], result[2::2] = x[0], even


def _scanned(combine: Step, xs: Sequence[Tensor], weave: Weave) -> list[Tensor]:
    length = xs[0].shape[0]
    if not isinstance(length, int) and length <= SHORT:
        steps = torch.arange(SHORT, device=xs[0].device).clamp(max=length - 1)
        return [aten.slice(y, 0, 0, length) for y in _scanned(combine, [x[steps] for x in xs], weave)]
    return _joined(combine, xs, _scanned(combine, _paired(combine, xs), weave), weave) if length > 1 else list(xs)


def _joined(combine: Step, xs: Sequence[Tensor], odds: Sequence[Tensor], weave: Weave) -> list[Tensor]:
    return list(map(weave, xs, odds, _evens(combine, xs, odds)))


def _woven(x: Tensor, odds: Tensor, evens: Tensor) -> Tensor:
    """The first element of `x`, then those of `odds` and `evens` in turn."""
    result = odds.new_empty(x.shape)
    result[0], result[1::2], result[2::2] = x[0], odds, evens
    return result


def _unwoven(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    first = torch.arange(grad.shape[0], device=grad.device).view(-1, *[1] * (grad.ndim - 1)) == 0
    return torch.where(first, grad, 0), grad[1::2], grad[2::2]


_operator = torch.library.custom_op("millihenry::interleave", _woven, mutates_args=())
_operator.register_fake(lambda x, odds, evens: odds.new_empty(x.shape))
_operator.register_autograd(_unwoven)


def interleave(x: Tensor, odds: Tensor, evens: Tensor) -> Tensor:
    """`_woven` as one operator, for the compiler to see, unless that would need rules that it lacks."""
    is_plain = not torch_private.active_transforms() and not torch_private.is_wrapper_subclass(x)
    return (_operator if is_plain else _woven)(x, odds, evens)
