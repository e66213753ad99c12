"""Keeps images channels-last from the forward's convolutions to the backward's, by saving them in that layout."""

import torch
from torch.fx import GraphModule, Node

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.storage import is_alias, storage_keepers, tensors_in
from millihenry.compiler.frontend.products.convolutions import TERMS
from millihenry.ir.ops import HALVES

# Marks a forward's output, and the backward's input for it, that is channels-last in memory whatever its `meta["val"]`.
SAVED_CHANNELS_LAST = "millihenry_saved_channels_last"
CHANNELS_LAST = (0, 2, 3, 1)


def is_gpu(device: torch.device) -> bool:
    """The one switch for the layouts and library calls that pay only there."""
    return device.type == "cuda"


def save_channels_last(forward: GraphModule, backward: GraphModule, private: set[str]) -> None:
    """Marks those `private` saved tensors that are operands or results of cuDNN's convolutions, or come from them."""
    images: set[Node] = set()
    for node in forward.graph.nodes:
        results = [x for x in tensors_in(node.meta.get("val")) if x.ndim == 4]
        if results and node.target is torch.ops.aten.convolution.default and TERMS not in node.meta:
            if results[0].dtype in HALVES and is_gpu(results[0].device):
                images.update((node, *node.all_input_nodes[:2]))
        elif results and not is_alias(node) and not images.isdisjoint(node.all_input_nodes):
            images.add(node)
    if not images:
        return
    keepers = storage_keepers(forward.graph)
    turned = {node.name for node in images if node.name in private and node not in keepers and _is_plain(node)}
    for node in (*images, *backward.graph.find_nodes(op="placeholder")):
        node.meta = node.meta | ({SAVED_CHANNELS_LAST: True} if node.name in turned else {})


def _is_plain(node: Node) -> bool:
    """Whether eager has it contiguous, and filling its storage. By hints: a convolution's sizes defeat a proof."""
    x = node.meta["val"]
    is_whole = torch_private.hint(x.untyped_storage().nbytes()) == torch_private.hint(x.numel()) * x.element_size()
    return x.ndim == 4 and not is_alias(node) and is_whole and torch_private.is_known_contiguous(x)
