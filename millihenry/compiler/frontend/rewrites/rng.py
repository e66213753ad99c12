"""Gives a seed to each random draw that a checkpoint repeats in the backward.

With its seed as an argument a draw is an ordinary function, which the partitioner may compute twice and a kernel may
fuse. Otherwise PyTorch would run it both times, saving and restoring the generator's state around it.
"""

from typing import Any, NoReturn

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from millihenry.compiler.frontend.fx.storage import device_of, tensors_in
from millihenry.ir.ops import DTYPES

aten = torch.ops.aten

_ONE_SEED = (aten.native_dropout, aten.bernoulli, aten.rand, aten.rand_like, aten.randn, aten.randn_like)
_REPEATED = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


def seeded(seeds: torch.Tensor, number: int, operator: Any, /, *args: Any, **kwargs: Any) -> NoReturn:
    """Stands in a graph for `operator`, drawing from `seeds[number]`."""
    raise NotImplementedError("only a lowering can draw from a seed")


def seed_recomputed_rng(joint: GraphModule) -> None:
    device = device_of(joint.graph)
    draws = [node for node in joint.graph.nodes if node.meta.get("recompute") in _REPEATED and _is_ours(node, device)]
    if not draws:
        return
    with joint.graph.inserting_before(draws[0]):
        seeds = joint.graph.call_function(aten.randint.default, (2**56, [len(draws)]), {"device": device})
    seeds.meta = {"val": next(tensors_in(draws[0].meta["val"])).new_empty(len(draws), dtype=torch.int64)}
    for number, node in enumerate(draws):
        node.meta.setdefault("original_aten", node.target)
        node.args, node.target = (seeds, number, node.target, *node.args), seeded


def _is_ours(node: Node, device: torch.device) -> bool:
    """Whether it is sure to be lowered."""
    if getattr(node.target, "overloadpacket", None) not in _ONE_SEED or node.kwargs.get("generator") is not None:
        return False
    tensors = tensors_in([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return all(x.device == device and x.dtype in DTYPES.values() for x in tensors)
