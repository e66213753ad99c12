"""The private PyTorch names that splitting a joint graph needs: its tags, and the two modules for a given cut."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._functorch import partitioners
from torch._library.fake_class_registry import FakeScriptObject
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental._backward_state import BackwardState

is_tangent = partitioners._is_tangent
is_checkpointed = partitioners.must_recompute
must_be_in_backward = partitioners._must_be_in_backward


def is_object(node: Node) -> bool:
    """Whether it holds an object, such as a device mesh, that the backward can be handed as it is."""
    return isinstance(node.meta.get("val"), BackwardState | FakeScriptObject | torch.ScriptObject)


def settle_tags(joint: GraphModule) -> None:
    """Tags for saving the ends of checkpoints, and the new value of an input that the backward writes again."""
    partitioners.cleanup_recompute_tags(joint, is_default_partition=False)
    partitioners.force_save_bw_mutation_src(joint)


def memory_budget(graph: Graph) -> float:
    """From 0, to save as little as can be, to 1, to save whatever is quickest."""
    notes = (each for node in graph.nodes for each in (node.meta, node.meta.get("custom", {})))
    given = (value for note in notes for key, value in note.items() if key.endswith("memory_budget"))
    return next(given, default_memory_budget())


def default_memory_budget() -> float:
    return torch._functorch.config.activation_memory_budget


def extract(joint: GraphModule, saved: Sequence[Node], outputs: int) -> tuple[GraphModule, GraphModule]:
    """The forward, which returns its `outputs` and then `saved`, and the backward, which takes those."""
    is_number = {
        node: isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool) for node in saved
    }
    numbers, others = ([node for node in saved if is_number[node] == wanted] for wanted in (True, False))
    forward, backward = partitioners._extract_fwd_bwd_modules(joint, others, numbers, num_fwd_outputs=outputs)
    if partitioners.has_recomputable_rng_ops(joint):
        forward, backward = partitioners.functionalize_rng_ops(joint, forward, backward, len(numbers))
    late: Any = partitioners.reordering_to_mimic_autograd_engine(backward)  # recomputes each value when it is needed
    return forward, late
