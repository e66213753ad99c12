"""The `_foreach_` operators of optimisers, tensor by tensor. Fusion puts the tensors in one kernel again."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Those whose function for one tensor has another name or signature.
_EACH: dict[str, Callable[..., Tensor]] = {
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
    "copy": aten.copy.default,
    "zero": torch.zeros_like,
}
_EACH_ALIKE = """abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp lgamma
    log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan tanh trunc"""


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    count = next(len(arg) for arg in args if isinstance(arg, list | tuple))
    columns = [arg if isinstance(arg, list | tuple) else [arg] * count for arg in args]
    return [function(*row, **kwargs) for row in zip(*columns, strict=True)]


def table() -> dict[Any, Callable[..., Any]]:
    entries: dict[Any, Callable[..., Any]] = {}
    for name, function in ({name: getattr(torch, name) for name in _EACH_ALIKE.split()} | _EACH).items():
        packet = getattr(aten, f"_foreach_{name}")
        for overload in packet.overloads():
            packs_scalars = name in ("addcmul", "addcdiv") and overload == "Tensor"
            if not (overload.endswith("out") or packs_scalars):
                entries[getattr(packet, overload)] = functools.partial(_for_each, function)
    return entries
