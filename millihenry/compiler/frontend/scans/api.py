"""`millihenry.associative_scan`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.scans import closures
from millihenry.compiler.frontend.torch_private import pytree

MODES = ("auto", "pointwise", "generic")


def associative_scan(
    combine_fn: Callable[[Any, Any], Any], xs: Any, dim: int, reverse: bool = False, combine_mode: str = "auto"
) -> Any:
    """The inclusive scan of a tensor, or a pytree of tensors, along `dim`. The results are contiguous.

    `combine_fn(earlier, later)` must be associative. It gets two pytrees of slices, without `dim`, and returns one
    more. With `reverse`, the scan starts from the end, and `earlier` is what it has gathered from there.

    `combine_mode` is "pointwise" for an elementwise function, which compiles to one kernel; "generic" for any other,
    such as `torch.matmul`; or "auto" to find out which.
    """
    if combine_mode not in MODES:
        raise ValueError(f"combine_mode must be one of {MODES}, not {combine_mode!r}")
    if not callable(combine_fn):
        raise TypeError("combine_fn must be a function of two arguments: associative_scan(combine_fn, xs, dim)")
    if not isinstance(dim, int):
        raise TypeError(f"dim must be an int, not {type(dim).__name__}")
    leaves, structure = pytree.tree_flatten(xs)
    names = _names(xs, "xs")
    _check_leaves(leaves, names, dim)

    def step(*slices: Tensor) -> list[Tensor]:
        earlier, later = list(slices[: len(leaves)]), list(slices[len(leaves) :])
        result = combine_fn(pytree.tree_unflatten(earlier, structure), pytree.tree_unflatten(later, structure))
        return _checked_result(result, later, names)

    ys = [leaf.movedim(dim, 0).flip(0) if reverse else leaf.movedim(dim, 0) for leaf in leaves]
    if torch.compiler.is_dynamo_compiling():
        ys = closures.traced_scan(step, ys, combine_mode)
    elif torch.compiler.is_exporting():
        ys = torch_private.call_through_dynamo(closures.traced_scan, step, ys, combine_mode)
    else:
        ys = closures.eager_scan(step, ys, combine_mode)
    return pytree.tree_unflatten([(y.flip(0) if reverse else y).movedim(0, dim).contiguous() for y in ys], structure)


def _names(tree: Any, name: str) -> list[str]:
    """How the user would spell each leaf."""
    if isinstance(tree, dict):
        return [each for key, member in tree.items() for each in _names(member, f"{name}[{key!r}]")]
    if isinstance(tree, list | tuple):
        return [each for slot, member in enumerate(tree) for each in _names(member, f"{name}[{slot}]")]
    count = len(pytree.tree_leaves(tree))
    return [name] if count == 1 else [f"leaf {slot} of {name}" for slot in range(count)]


def _check_leaves(leaves: list[Any], names: list[str], dim: int) -> None:
    if not leaves:
        raise ValueError("xs holds no tensor to scan")
    for leaf, name in zip(leaves, names, strict=True):
        if not isinstance(leaf, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(leaf).__name__}")
        if not -leaf.ndim <= dim < leaf.ndim:
            raise ValueError(f"dim={dim} is out of range for {name}, which has {leaf.ndim} dimensions")
        length, wanted = leaf.shape[dim], leaves[0].shape[dim]
        if guard_or_false(length != wanted):
            raise ValueError(f"{name} has length {length} along dim={dim}, but {names[0]} has length {wanted}")
        torch._check(length == wanted)  # at run time, if the data decides them


def _checked_result(result: Any, slices: list[Tensor], names: list[str]) -> list[Tensor]:
    found = dict(zip(_names(result, "xs"), pytree.tree_leaves(result), strict=True))
    if len(found) != len(names) or any(name not in found for name in names):
        raise ValueError(
            f"combine_fn must keep the structure of xs, whose leaves are {', '.join(names)}, "
            f"but its result has {', '.join(found) or 'none'}"
        )
    for name, given in zip(names, slices, strict=True):
        leaf = found[name]
        if not isinstance(leaf, Tensor):
            raise TypeError(f"combine_fn must return a tensor for {name}, not {type(leaf).__name__}")
        if leaf.dtype != given.dtype:
            raise ValueError(f"combine_fn must keep the dtype of {name}, but turns {given.dtype} into {leaf.dtype}")
        if leaf.shape != given.shape:
            raise ValueError(
                f"combine_fn must keep the shape of a slice of {name}, "
                f"but turns {list(given.shape)} into {list(leaf.shape)}"
            )
    return [found[name] for name in names]
