"""Gives eager's strides to the results of pointwise operators, by trying each call on small tensors laid out alike.

Tracing only imitates eager's rules. It copies operands that eager does not, and gives other strides to dimensions of
size 1, from which a later operator may pick another memory format. Eager takes indexing for a pointwise operator on a
tensor and its indices, where tracing looks at the tensor alone.
"""

import contextvars
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from millihenry.compiler.frontend import ops, torch_private  # noqa: F401  (`ops` registers the lowerings)
from millihenry.compiler.frontend.decompositions.registry import Decomposition
from millihenry.compiler.frontend.lower.registry import LOWERINGS, lowering_for
from millihenry.compiler.frontend.torch_private import pytree

aten = torch.ops.aten

_UNTAGGED = (aten.complex, aten.floor_divide, aten.hardswish, aten.index, aten.masked_fill, aten.polar, aten.rsub)
_FROM_PARTS = (aten.complex.default, aten.polar.default)  # compiled without a lowering or a decomposition
_OWN_DTYPES = (aten.ldexp, aten.masked_fill, aten.where)  # their operands are not promoted together
_NUMBERS = {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}
_LARGEST_TRIAL = 2**20  # in elements: a tensor of very many dimensions does not shrink
_is_inside = contextvars.ContextVar("is_inside", default=False)  # only the outermost operator's result is seen


@dataclass(frozen=True)
class _Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def filled(self) -> Tensor:
        last = sum(stride * (size - 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return torch.ones(last + 1, dtype=self.dtype, device="cpu").as_strided(self.shape, self.strides)


def with_eager_strides(decompositions: Mapping[Any, Decomposition]) -> dict[Any, Decomposition]:
    rewritten = {*decompositions, *_FROM_PARTS}
    packets = {getattr(each, "overloadpacket", each) for each in (*LOWERINGS, *rewritten)}
    operators = (getattr(each, name) for each in packets if hasattr(each, "overloads") for name in each.overloads())
    return dict(decompositions) | {
        operator: functools.partial(_restrided, operator, decompositions.get(operator))
        for operator in operators
        if _is_pointwise(operator) and (operator in rewritten or lowering_for(operator))
    }


def _is_pointwise(operator: Any) -> bool:
    if operator.namespace != "aten" or operator._schema.is_mutable or operator is aten.clone.default:
        return False
    return torch.Tag.pointwise in operator.tags or operator.overloadpacket in _UNTAGGED


def _restrided(operator: Any, decomposition: Decomposition | None, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    if _is_inside.get() or all(map(_is_plain, tensors)):
        return decomposition(*args, **kwargs) if decomposition else NotImplemented
    outside = _is_inside.set(True)
    try:
        result = operator(*args, **kwargs)
    finally:
        _is_inside.reset(outside)
    traced, *operands = _shrunk([result, *tensors])
    if not all(0 < math.prod(x.shape) <= _LARGEST_TRIAL for x in (traced, *operands)):
        return result
    if operator is aten.index.Tensor:
        if any(each.dtype.itemsize == 1 for each in tensors[1:]):  # the size of the result depends on a mask's values
            return result
        copies_indices = not result.is_cpu and len({*map(_steps, tensors[1:])}) > 1
        operator, args = _index, (copies_indices, args[0], *args[1])
    elif not result.is_cpu and operator.overloadpacket not in _OWN_DTYPES:  # only a CPU copies to the common dtype
        common = functools.reduce(torch.promote_types, (x.dtype for x in tensors if x.ndim))
        operands = [replace(x, dtype=common) for x in operands]
    layouts = dict(zip(map(id, tensors), operands, strict=True))
    args, kwargs = pytree.tree_map(lambda x: layouts.get(id(x), _NUMBERS.get(type(x), x)), (args, kwargs))
    if (order := _eager_order(operator, traced, *args, **kwargs)) is None:
        return result
    # Not `in_order`, whose `contiguous` would leave the strides of dimensions of size 1 as they are.
    copy = result.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(dim) for dim in range(result.ndim)])


def _index(copies_indices: bool, x: Tensor, *indices: Tensor | None) -> Tensor:
    """A GPU makes the indices contiguous if their strides differ."""
    given = torch.broadcast_tensors(*(each.zero_() for each in indices if each is not None))
    pending = (each.contiguous() if copies_indices else each for each in given)
    return aten.index.Tensor(x, [None if each is None else next(pending) for each in indices])


def _steps(x: Tensor) -> frozenset[tuple[int, int]]:
    """The strides that outlast broadcasting, by their dimension from the end."""
    pairs = ((dim, torch_private.typical(x.stride()[dim])) for dim in range(-x.ndim, 0))
    return frozenset((dim, stride) for dim, stride in pairs if stride and torch_private.typical(x.size(dim)) > 1)


def _is_plain(x: Tensor) -> bool:
    """Contiguous, even by the strides of its dimensions of size 1."""
    if x.layout != torch.strided:
        return True
    shape = [*map(torch_private.typical, x.shape)]
    return all(torch_private.typical(stride) == math.prod(shape[dim + 1 :]) for dim, stride in enumerate(x.stride()))


def _shrunk(tensors: Sequence[Tensor]) -> list[_Layout]:
    """With sizes that compare as theirs do."""
    shapes = [[*map(torch_private.typical, x.shape)] for x in tensors]
    small = {size: min(size, most) for most, size in enumerate(sorted({1}.union(*shapes)), 2)}
    return [
        _Layout(tuple(small[size] for size in shape), _small_strides(x, shape, small), x.dtype)
        for x, shape in zip(tensors, shapes, strict=True)
    ]


def _small_strides(x: Tensor, shape: Sequence[int], small: dict[int, int]) -> tuple[int, ...]:
    """They keep their order, their ties and their gaps."""
    strides, steps = [*map(torch_private.typical, x.stride())], {0: 0, 1: 1}
    for stride, size in sorted(zip(strides, shape, strict=True)):
        steps.setdefault(stride, steps[max(each for each in steps if each <= stride)] + 1)
        steps.setdefault(stride * size, steps[stride] * small[size])
    return tuple(steps[stride] for stride in strides)


@functools.lru_cache(maxsize=1024, typed=True)
def _eager_order(operator: Any, traced: _Layout, /, *args: Any, **kwargs: Any) -> list[int] | None:
    """The dimensions of eager's result, outermost first. None if tracing's is as good, or if a CPU refuses the call."""
    with torch_private.real_tensors():
        args, kwargs = pytree.tree_map_only(_Layout, _Layout.filled, (args, kwargs))
        try:
            eager = operator(*args, **kwargs)
        except RuntimeError:
            return None
        return None if _visible(eager) == _visible(traced.filled()) else _order(eager)


def _order(x: Tensor) -> list[int]:
    return sorted(range(x.ndim), key=lambda dim: (-x.stride()[dim] * x.size(dim), x.size(dim)))


def _visible(x: Tensor) -> tuple[list[int], torch.memory_format]:
    return [dim for dim in _order(x) if x.size(dim) > 1], torch_private.suggested_format(x)
