"""Puts our early decompositions in the place of PyTorch's, in the Python dispatcher, which only tracing uses."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from millihenry.compiler.frontend.decompositions.registry import Decomposition

_COMPOSITE, _AUTOGRAD = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd


def _ours_or_stock(ours: Decomposition, stock: Decomposition, *args: Any, **kwargs: Any) -> Any:
    result = ours(*args, **kwargs)
    return stock(*args, **kwargs) if result is NotImplemented else result


def untraced(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """What PyTorch's own decomposition gives, or raises. Nothing of it goes into the graph."""
    with disable_proxy_modes_tracing():
        return operator._op_dk(_COMPOSITE, *args, **kwargs)


@contextlib.contextmanager
def replacing(decompositions: Mapping[Any, Decomposition]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for operator, ours in decompositions.items():
            stock = {key: operator.py_kernels[key] for key in (_COMPOSITE, _AUTOGRAD) if key in operator.py_kernels}
            if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
                stock.setdefault(_COMPOSITE, functools.partial(operator._op_dk, _COMPOSITE))
            kernels = {key: functools.partial(_ours_or_stock, ours, each) for key, each in stock.items()}
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, kernels))
            operator._dispatch_cache.clear()
        yield
