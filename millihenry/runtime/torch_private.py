"""The private PyTorch names that running an artifact needs. Most are here because the public form is slower."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

_C: Any = torch._C

pytree = _pytree

# Each takes (shape, strides, dtype), the first two as tuples. CUDA's allocates on the current device.
ALLOCATORS: dict[str, Callable[..., torch.Tensor]] = {
    "cpu": _C._dynamo.guards._empty_strided_cpu,
    "cuda": _C._dynamo.guards._empty_strided_cuda,
}

# (tensor, shape, strides, offset from the tensor's own): an alias that autograd does not track.
reinterpret: Callable[..., torch.Tensor] = _C._dynamo.guards._reinterpret_tensor

set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
is_autocasting: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast: Callable[[], Any] = _C._DisableAutocast

# Operators whose Python binding takes just the arguments of their schema, and parses them faster than torch.ops.
_BOUND = {
    *(f"aten.{name}.{overload}" for name in ("mm", "addmm", "bmm", "baddbmm") for overload in ("default", "out")),
    *(f"aten._scaled_dot_product_{kind}_attention.default" for kind in ("flash", "efficient", "cudnn")),
    "aten.convolution.default",
}


def cuda_queries() -> tuple[Callable[[], int], Callable[[int], int]]:
    """Functions that give the current device's index, and a device's current stream as a raw handle."""
    return _C._cuda_getDevice, _C._cuda_getCurrentRawStream


def find_operator(namespace: str, name: str, overload: str) -> Callable[..., Any] | None:
    """The quickest callable for a registered operator."""
    if f"{namespace}.{name}.{overload}" in _BOUND:
        return getattr(torch, name)
    found = getattr(getattr(getattr(torch.ops, namespace, None), name, None), overload, None)
    if type(found) is torch._ops.OpOverload:
        return found._op
    return found if isinstance(found, torch._ops.OpOverload) else None  # a subclass has its own __call__


copy_each: Callable[[list[torch.Tensor], list[torch.Tensor]], Any] = torch._foreach_copy_


def storage_uses(storage: torch.UntypedStorage) -> int:
    """Grows by one with each tensor that shares the storage."""
    return _C._storage_Use_Count(storage._cdata)


def is_marked_static(x: torch.Tensor) -> bool:
    """By `mark_static_address`, as KV caches and optimiser states are."""
    return hasattr(x, "_dynamo_static_input_type")


def has_saved_tensor_hooks() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def begin_allocating(device: int, pool: tuple[int, int]) -> None:
    """From this pool, for the current stream. It takes a reference to the pool, which `release_pool` gives back."""
    _C._cuda_beginAllocateCurrentStreamToPool(device, pool)


def end_allocating(device: int, pool: tuple[int, int]) -> None:
    _C._cuda_endAllocateToPool(device, pool)


def release_pool(device: int, pool: tuple[int, int]) -> None:
    _C._cuda_releasePool(device, pool)


def drop_cublas_workspaces() -> None:
    _C._cuda_clearCublasWorkspaces()
