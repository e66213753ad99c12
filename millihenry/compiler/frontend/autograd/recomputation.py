"""What the backward computes again, rather than have it saved. Only memory and time change here, never a value."""

import math
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

import millihenry.jagged  # noqa: F401  (defines the operators)
from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.editing import is_backward, recompute
from millihenry.compiler.frontend.products.convolutions import MOST_CHEAP_TERMS, TERMS

aten = torch.ops.aten

# Beside views and pointwise operators, these fuse into a kernel at little or no cost.
_CHEAP = """_to_copy _unsafe_view all amax amin any arange argmax constant_pad_nd empty empty_like empty_strided eye
    fill flip floor_divide full full_like gather gelu index lift_fresh_copy linspace logspace masked_fill max
    max_pool3d_with_indices_backward mean min new_full new_ones new_zeros nll_loss2d_backward nll_loss2d_forward
    nll_loss_backward nll_loss_forward ones ones_like repeat roll rsub scalar_tensor std sum tril triu var var_mean
    zeros zeros_like"""
_CHEAP_OPERATORS = {getattr(aten, name) for name in _CHEAP.split()}
_BUILT_IN = ("aten", "prims", "millihenry")
_FUSED_DRAWS = (aten.native_dropout, aten.rand_like, aten.randn_like)
_PADS = (aten._jagged_to_padded_dense_forward.default, torch.ops.millihenry.to_padded.default)


def is_built_in(node: Node) -> bool:
    """Whether it is an operator of PyTorch's or of ours, and so does only what its schema says."""
    return isinstance(node.target, torch_private.OpOverload) and node.target.namespace in _BUILT_IN


def is_random(node: Node) -> bool:
    """Whether it takes numbers from a generator. Attention does so only for its dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return bool(torch_private.arguments_of(node).get("dropout_p", 1) != 0)


def is_cheap(node: Node) -> bool:
    """Whether a kernel can compute it again for next to nothing."""
    target: Any = node.target
    if not isinstance(target, torch_private.OpOverload):  # Python's arithmetic on sizes, or a member of a tuple
        return getattr(target, "__module__", None) in ("_operator", "math", "torch")
    is_elementwise = torch.Tag.pointwise in target.tags or target.namespace == "prims"
    is_elementwise |= node.meta.get(TERMS, math.inf) <= MOST_CHEAP_TERMS
    return (is_elementwise or target.is_view or target.overloadpacket in _CHEAP_OPERATORS) and not is_random(node)


def is_fusible(node: Node) -> bool:
    return is_cheap(node) or getattr(node.target, "overloadpacket", None) in _FUSED_DRAWS


def recompute_padded(joint: GraphModule) -> None:
    """The partitioner weighs a tensor by its shape, so it would store the padding of jagged rows, which the passes
    otherwise never visit.
    """
    lengths: dict[Node, list[Any]] = {}  # the padded sizes that a node's result still has
    for node in joint.graph.nodes:
        if node.target in _PADS:
            lengths[node] = list(node.meta["val"].shape[1 : 1 + len(node.args[1])])
        elif is_cheap(node) and isinstance(node.meta.get("val"), torch.Tensor) and node.target is not operator.getitem:
            inherited = [length for source in node.all_input_nodes for length in lengths.get(source, ())]
            kept = [size for size in node.meta["val"].shape if any(statically_known_true(size == n) for n in inherited)]
            if kept:
                lengths[node] = kept
    for node in lengths:
        if not is_backward(node):
            recompute(node)
