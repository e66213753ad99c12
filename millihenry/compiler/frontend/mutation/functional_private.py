"""The private PyTorch names for the tensors that AOTAutograd traces with.

Each wraps a value, which a write replaces, and remembers the views that lead to it from its base.
"""

import functools
import operator
from typing import Any

import torch
from torch._C import _functionalization  # type: ignore[attr-defined]
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, get_proxy_mode
from torch.utils._pytree import tree_leaves

_torch: Any = torch

unrecorded = disable_proxy_modes_tracing  # for arithmetic on sizes that only decides something
_SPELLINGS: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
}


def is_functional(x: Any) -> bool:
    return isinstance(x, FunctionalTensor) and x.layout == torch.strided


def is_recording() -> bool:
    """False in the first of AOTAutograd's runs, which only finds out what the function writes and returns."""
    return get_proxy_mode() is not None


def storage_of(x: Any) -> int:
    """Equal for views of one tensor, while any of them lives."""
    return x.elem.untyped_storage()._cdata


def storages_in(tree: Any) -> set[int]:
    return {storage_of(x) for x in tree_leaves(tree) if is_functional(x)}


def base_of(x: Any) -> Any:
    """What `x` is a view of, or else `x`."""
    return next(each for each in (x._base, x._inference_mode_base, x) if each is not None)


def views_behind(x: Any) -> set[str]:
    """The names of the view operators between `x` and its base."""
    names = (type(view).__name__ for view in _functionalization.get_view_meta_sequence(x.elem))
    return {name.removesuffix("_ViewMeta") for name in names}


def value_of(x: Any) -> torch.Tensor:
    return x.from_functional()


def apart(x: Any) -> Any:
    """A tensor with the same value and layout that is a view of nothing."""
    return FunctionalTensor.to_functional(value_of(x))


def assign(x: Any, new: Any) -> None:
    """Counts as a write to all of `x`, which takes over the value of `new` with its layout."""
    x.replace_(value_of(new))
    x.commit_update()
    x.sync()


def is_written(x: Any) -> bool:
    return is_functional(x) and _torch._functionalize_has_data_mutation(x.elem)


def is_written_without_grad(x: Any) -> bool:
    return is_written(x) and _torch._functionalize_are_all_mutations_under_no_grad_or_inference_mode(x.elem)


def is_restrided(x: Any) -> bool:
    """Whether its own shape or strides have been changed in place."""
    return is_functional(x) and _torch._functionalize_has_metadata_mutation(x.elem)


def is_view_without_grad(x: torch.Tensor) -> bool:
    """Such a view says that it requires a gradient if its base does, but passes none on."""
    autograd = _torch._C._autograd
    return x._base is not None and autograd._get_creation_meta(x) == autograd.CreationMeta.NO_GRAD_MODE


def spelled_out(number: Any) -> Any:
    """Computed anew, two operands at a time. Tracing cannot rebuild a longer sum or product that it has not met."""
    if not isinstance(number, torch.SymInt) or (function := _SPELLINGS.get(type(number.node.expr).__name__)) is None:
        return number
    node: Any = number.node
    operands = (spelled_out(node.shape_env.create_symintnode(each, hint=None)) for each in node.expr.args)
    return functools.reduce(function, operands)
