"""Marks the roundings between a large product and the sums that consume it, which its kernels can do without.

It is decided here, before the backward is split off, so that a score and its recomputation are the same number.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node

from millihenry.compiler.frontend.fx.editing import is_backward, only_moves
from millihenry.compiler.frontend.fx.storage import is_alias
from millihenry.compiler.frontend.lower.unrounded import UNROUNDED
from millihenry.compiler.frontend.products.large import PRODUCTS, count, large_values
from millihenry.compiler.frontend.products.pieces import PIECE
from millihenry.compiler.frontend.rewrites import rng
from millihenry.ir.ops import HALVES

aten = torch.ops.aten

# A small change to an operand of these makes a small change to the result. Any other might compare it, or quantise it.
_CONTINUOUS = """abs add addcmul clone exp expm1 gelu gelu_backward getitem log log1p masked_fill mean mul
    native_dropout native_dropout_backward neg nll_loss_backward nll_loss_forward pow reciprocal relu rsqrt rsub sigmoid
    sigmoid_backward silu silu_backward softplus sqrt sub sum tanh tanh_backward tril triu where"""
_SUMS = ("amax", "mean", "nll_loss_forward", "sum")
_COPIES = ("_to_copy", "clone", "tril", "triu")


def mark_needless_roundings(module: GraphModule) -> None:
    large, exact = large_values(module.graph.nodes), set[Node]()  # those that must be just what they are in eager
    products = dict.fromkeys(user for node in large for user in node.users if user.target in PRODUCTS)
    for node in (summed := list(filter(_is_only_summed, products))):  # as the gradient of grouped heads is
        summed += filter(only_moves, node.users)
        node.meta = node.meta | ({} if is_alias(node) else {UNROUNDED: True})
    large |= {node: count(node) for node in module.graph.nodes if PIECE in node.meta}
    for node in reversed(_before_sums(module, large)):
        if _absorbs(node) or not all(user.target in PRODUCTS or _tolerates(user, exact) for user in node.users):
            exact.add(node)
        elif node in large and not _is_users_cast(node) and not is_alias(node):
            node.meta = node.meta | {UNROUNDED: True}
    for node in _row_sums(module, large.keys() - exact):
        node.meta = node.meta | ({} if is_alias(node) or _is_users_cast(node) else {UNROUNDED: True})


def _row_sums(module: GraphModule, unrounded: Collection[Node]) -> set[Node]:
    """The backward's sums of such values that only flow back into them. Rounded, one would not cancel its own terms."""
    after, found = dict[Node, None](), set[Node]()
    for node in filter(is_backward, module.graph.nodes) if unrounded else ():
        follows = any(x in after or (x in unrounded and _name(node) == "sum") for x in node.all_input_nodes)
        if follows and node not in unrounded and _tolerates(node, set()):
            after[node] = None
    for node in reversed(after):
        if all(user in found or user in unrounded for user in node.users):
            found.add(node)
    return found


def _before_sums(module: GraphModule, large: Collection[Node]) -> list[Node]:
    """The large values, and the others that have their elements one by one, as a slice or a residual stream does."""
    found = dict[Node, None]()
    for node in module.graph.nodes if large else ():
        follows = any(source in found for source in node.all_input_nodes) and _tolerates(node, set())
        if node in large or (follows and _name(node) not in _SUMS):
            found[node] = None
    return list(found)


def _is_only_summed(node: Node) -> bool:
    return all(_name(user) == "sum" or (only_moves(user) and _is_only_summed(user)) for user in node.users)


def _name(node: Any) -> str:
    target = node.args[2] if node.target is rng.seeded else node.target
    return str(getattr(target, "__name__", "")).partition(".")[0]


def _tolerates(user: Any, exact: set[Node]) -> bool:
    """Whether it would do as well with an operand that had not been rounded."""
    name, dtype = _name(user), getattr(user.meta.get("val"), "dtype", None)
    if user in exact or user.target is aten.view.dtype:
        return False
    if name in ("_to_copy", "amax"):  # a maximum in half precision would no longer be one of the elements
        return dtype in (torch.float32, *HALVES * (name != "amax"))
    return is_alias(user) or name in _CONTINUOUS.split() or (name == "div" and not user.kwargs.get("rounding_mode"))


def _is_users_cast(node: Any) -> bool:
    """Any but one that ends the decomposition of an operator."""
    if node.target is not aten._to_copy.default:
        return False
    own, earlier = (str(each.meta.get("original_aten", "")) for each in (node, node.args[0]))
    return not own or own != earlier or node.args[0].target is aten._to_copy.default


def _absorbs(node: Any) -> bool:
    """Whether it may add a finite mask. In a row that is wholly masked, eager's answer then comes from the rounding."""
    if _name(node) not in ("add", "sub", "rsub") or is_backward(node) or node.meta["val"].dtype not in HALVES:
        return False
    return not any(map(_hides_or_is_zero, node.args[:2]))


def _hides_or_is_zero(x: Any) -> bool:
    """Whether each element is zero, or so low that it absorbs a score in float32 too."""
    if not isinstance(x, Node):
        return bool(x == 0 or x <= torch.finfo(torch.bfloat16).min)
    name = _name(x)
    if name in _COPIES or (is_alias(x) and x.target is not aten.view.dtype):
        return _hides_or_is_zero(x.args[0])
    places = {
        "where": (1, 2),
        "masked_fill": (0, 2),
        "scalar_tensor": (0,),
        "full": (1,),
        "full_like": (1,),
        "new_full": (2,),
    }
    return "zeros" in name or (name in places and all(_hides_or_is_zero(x.args[n]) for n in places[name]))
