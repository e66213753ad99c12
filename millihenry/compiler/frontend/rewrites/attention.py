"""Takes away the attention masks that the fused kernels can do without.

Models that are being traced cannot look at a mask, so they pass one where eager would say `is_causal=True` or nothing.
With a mask, a kernel visits every pair of positions and reads the mask for each.
"""

import functools
import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_aggregate, map_arg

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.storage import modules_in, tensors_in
from millihenry.compiler.frontend.torch_private import arguments_of

LARGEST_CONSTANT = 2**28  # elements
CUDNN_FALSE = -65504.0  # the bias that some versions of PyTorch make of a False for cuDNN; for the others it is -inf
FUSED = {
    f"aten._scaled_dot_product_{kind}{direction}.default": mask
    for kind, mask in [
        ("cudnn_attention", "attn_bias"),
        ("efficient_attention", "attn_bias"),
        ("flash_attention_for_cpu", "attn_mask"),
    ]
    for direction in ("", "_backward")
} | {"millihenry.attention.default": "attn_mask"}  # as an export keeps it


def move_row_masks(module: GraphModule) -> None:
    """In Dynamo's graph. A mask that is broadcast along the keys would rule out every fused kernel on a GPU.

    So eager never gives it to cuDNN, and a row that sees no key is zeros.
    """
    for each in modules_in(module):
        for node in each.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
            given: Any = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
            mask, result = (getattr(x, "meta", {}).get("example_value") for x in (given, node))
            if mask is None or result is None or torch_private.is_wrapper_subclass(result) or not mask.ndim:
                continue
            if (
                torch_private.is_known_contiguous(result)
                and mask.dtype == torch.bool
                and statically_known_true(mask.stride(-1) == 0)
            ):
                node.target = attention_then_row_mask
                each.recompile()


def attention_then_row_mask(query: Any, key: Any, value: Any, attn_mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Each query sees all of the keys or none, and one that sees none gives zeros."""
    attended = F.scaled_dot_product_attention(query, key, value, None, *args, **kwargs)
    return torch.where(attn_mask[..., :1], attended, 0).contiguous()


def drop_plain_masks(module: GraphModule) -> None:
    """In the ATen graph. A mask that depends on no input is computed now, to see if it is empty or causal."""
    calls = [node for node in module.graph.nodes if str(node.target) in FUSED]
    if not calls:
        return
    constants = _constants(module)

    @functools.cache
    def is_causal(mask: Node, for_cudnn: bool, queries: int, keys: int) -> bool | None:
        """None if the mask is needed."""
        with torch_private.real_tensors():
            bias = _evaluated(mask)
            bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride())]
            shown, hidden = (bias, ~bias) if bias.dtype == torch.bool else (bias == 0, _hides(bias, for_cudnn))
            if shown.all():
                return False
            if queries != keys:
                return None
            seen = torch.ones(keys, keys, dtype=torch.bool, device="cpu").tril()
            return True if torch.where(seen, shown, hidden).all() else None

    for call in calls:
        given, name = arguments_of(call), FUSED[str(call.target)]
        mask, lengths = given.get(name), [given[x].meta["val"].shape[-2] for x in ("query", "key")]
        if mask not in constants or {*map(type, lengths)} != {int}:
            continue
        if (causal := is_causal(constants[mask], "cudnn" in str(call.target), *lengths)) is not None:
            given |= {name: None, "is_causal": causal or given["is_causal"]}
            call.args, call.kwargs = tuple(map(given.pop, list(given)[: len(call.args)])), given
    module.graph.eliminate_dead_code(lambda node: node not in constants)


def _hides(bias: torch.Tensor, for_cudnn: bool) -> torch.Tensor:
    """Where no score can outweigh the bias. Scores are in float32 at least, so float16's least value does not do."""
    lowest = bias.double() <= min(torch.finfo(bias.dtype).min, torch.finfo(torch.bfloat16).min)
    return lowest | (bias == bias.new_tensor(CUDNN_FALSE)) if for_cudnn else lowest


def _constants(module: GraphModule) -> dict[Node, Node]:
    """The nodes that depend on no input, each with the first node that is computed in just the same way."""
    found: dict[Node, Node] = {}
    first: dict[str, Node] = {}
    for node in module.graph.nodes:
        if _is_repeatable(node) and all(source in found for source in node.all_input_nodes):
            found[node] = first.setdefault(f"{node.target}{map_arg((node.args, node.kwargs), found.get)}", node)
    return found


def _evaluated(wanted: Node) -> torch.Tensor:
    """A constant's value, on the CPU."""
    needed, values = {wanted}, dict[Node, Any]()
    for node in reversed(wanted.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())

    def argument(x: Any) -> Any:
        return values[x] if isinstance(x, Node) else torch.device("cpu") if isinstance(x, torch.device) else x

    for node in filter(needed.__contains__, wanted.graph.nodes):
        args, kwargs = map_aggregate((node.args, node.kwargs), argument)
        values[node] = node.target(*args, **kwargs)
    return values[wanted]


def _is_repeatable(node: Node) -> bool:
    target, results = node.target, list(tensors_in(node.meta.get("val")))
    if not results or not all(x.layout == torch.strided and type(x.numel()) is int for x in results):
        return False
    if any(_stored(x) > LARGEST_CONSTANT for x in results):
        return False
    if not isinstance(target, torch_private.OpOverload):
        return target is operator.getitem
    is_arbitrary = "empty" in target.__name__ or torch.Tag.nondeterministic_seeded in target.tags
    return target.namespace in ("aten", "prims") and not (is_arbitrary or target._schema.is_mutable)


def _stored(x: torch.Tensor) -> int:
    return math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if torch_private.hint(stride))
