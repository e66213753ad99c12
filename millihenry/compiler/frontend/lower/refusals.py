"""Finds the calls that eager refuses for a dtype, or for a number that a dtype cannot hold.

Tracing accepts them, since eager's kernels make those checks, each in its own way. So a doubtful call is tried on small
tensors, and one that fails is left to ATen, which raises eager's own error if the program gets that far.
"""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.node import map_aggregate

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.torch_private import pytree

aten = torch.ops.aten

_REFUSAL = re.compile(
    "without overflow|not implemented for|only support floating|(?i:bool(ean)? (input|mask|tensor))|negative integer"
)
_FILLS = (aten.full.default, aten.scalar_tensor.default)  # the factories whose size a trial can limit
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_SMALL = 8


def is_refused(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """For arguments as they are traced, with fake tensors."""
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if operator.namespace != "aten" or operator.is_view or is_random or not (tensors or operator in _FILLS):
        return False
    parameters = operator._schema.arguments
    given = {parameter.name: x for parameter, x in zip(parameters, args, strict=False)} | dict(kwargs)
    types = {parameter.name: str(parameter.real_type) for parameter in parameters}
    dtypes = {x.dtype for x in tensors} | {given.get("dtype") or torch.get_default_dtype()}
    numbers = [x for name, x in given.items() if "number" in types[name] and isinstance(x, int | float)]
    if not all(_fits(number, dtype) for number in numbers for dtype in dtypes):
        device = tensors[0].device if tensors else torch.device(given.get("device") or "cpu")
    elif operator is aten.histc.default:  # CUDA takes integers, and tracing refuses them on a CPU
        return False
    elif tensors and not tensors[0].is_floating_point() and "backward" not in operator.name():
        device = torch.device("cpu")  # it has no device asserts to trip; at worst, ATen runs what CUDA accepts
    else:
        return False
    is_here = device.type == "cuda" and torch.cuda.is_available() and all(0 not in map(_size, x.shape) for x in tensors)
    with torch_private.real_tensors(), warnings.catch_warnings(action="ignore"):
        try:
            operator(**{name: _small(x, types[name], device if is_here else "cpu") for name, x in given.items()})
        except Exception as error:
            return bool(_REFUSAL.search(str(error)))
    return False


def _fits(number: float, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(number) or abs(number) <= torch.finfo(dtype).max
    return dtype not in _INTEGERS or torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _size(size: int | torch.SymInt) -> int:
    return min(torch_private.hint(size), _SMALL)


def _small(argument: Any, schema_type: str, device: torch.device | str) -> Any:
    def shrunk(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            shape = [_size(size) if x.ndim <= 5 else min(_size(size), 1) for size in x.shape]
            return torch.zeros(shape, dtype=x.dtype, device="cpu" if x.is_cpu else device)
        if isinstance(x, torch.SymInt) or (type(x) is int and "int" in schema_type.lower()):
            return _size(x)
        return device if isinstance(x, torch.device) else 1.0 if isinstance(x, torch.SymFloat) else x

    return map_aggregate(argument, shrunk)
