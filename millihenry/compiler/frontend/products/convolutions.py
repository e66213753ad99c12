"""Which convolutions have sums short enough to spell out. The others stay with cuDNN."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

MOST_TERMS = 27  # of a result, in either direction: a thread holds their weights in registers
TERMS = "millihenry_terms"  # marks such a node with how many each of its results has
MOST_CHEAP_TERMS = 4  # of one that the backward may compute again


def is_small(weight: Sequence[Any], groups: Any, *settings: Sequence[Any]) -> bool:
    """For the weights' shape, and the stride, padding and dilation. A dense one has one group of several channels."""
    if not all(type(n) is int for each in (weight, [groups], *settings) for n in each) or 0 in weight:
        return False
    filters, channels, *window = weight
    return (groups > 1 or channels == 1) and max(channels, filters // groups) * math.prod(window) <= MOST_TERMS


def mark_small_convolutions(joint: GraphModule) -> None:
    """For the choice of what the forward saves, and in which layout."""
    for node in joint.graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default):
        arguments: Any = node.args
        _, weight, _, *settings, transposed, _, groups = arguments
        if is_small(shape := weight.meta["val"].shape, groups, *settings):
            node.meta[TERMS] = math.prod(shape) // (groups * shape[1] if transposed else shape[0])
