"""Chooses what a forward saves for its backward, as a minimum cut between the inputs and the gradients.

Saving a tensor costs its memory traffic. Computing it again costs nothing if the operator fuses into a kernel that the
backward runs anyway, and is otherwise ruled out, unless the user's memory budget asks for it.
"""

import bisect
import heapq
import operator
from collections.abc import Collection, Iterable
from typing import Any

import networkx as nx
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import flop_registry

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.autograd import partition_private
from millihenry.compiler.frontend.autograd.partition_private import is_checkpointed
from millihenry.compiler.frontend.autograd.recomputation import is_built_in, is_cheap, is_fusible, is_random
from millihenry.compiler.frontend.fx.storage import is_alias, tensors_in

LONGEST_CHAIN = 100  # of operators that the backward computes again
STATISTIC = 64  # a result this much smaller than its operands is saved under any budget: it spares a pass over them
DISTANCE_PENALTY = 1.1  # for each operator between a saved tensor and the backward, to favour the later of two equals


def choose_saved(graph: Graph, outputs: int, parameters: Collection[Node]) -> list[Node]:
    """`outputs` counts the forward's own. `parameters` are the inputs that stay in memory anyway."""
    joint, budget = _Joint(graph, outputs, parameters), partition_private.memory_budget(graph)
    if not 0 <= budget <= 1:
        raise ValueError(f"activation_memory_budget must lie between 0 and 1, not at {budget}")
    fastest = joint.cut(joint.unprofitable())
    if budget == 1:
        return fastest
    allowed = budget * _activation_bytes(fastest)
    costly = sorted(filter(_flops, joint.forward), key=lambda n: (_flops(n) / max(_bytes(n), 1), -_bytes(n)))
    steps = [joint.unprofitable(), {node for node in joint.forward if not is_cheap(node)}]
    steps += (set(costly[count:]) for count in range(len(costly) + 1))
    statistics = {node for node in joint.forward if is_cheap(node) and _shrinks(node, STATISTIC)}
    steps = [kept | statistics for kept in steps]
    step = bisect.bisect_left(steps, True, key=lambda kept: _activation_bytes(joint.cut(kept)) <= allowed)
    return joint.cut(steps[min(step, len(steps) - 1)])


class _Joint:
    """`forward` is what the forward computes anyway, and `backward` what only the backward can."""

    def __init__(self, graph: Graph, outputs: int, parameters: Collection[Node]) -> None:
        self.parameters, self.order = parameters, {node: number for number, node in enumerate(graph.nodes)}
        results: Any = graph.output_node().args[0]
        self.backward: set[Node] = set()
        for node in graph.nodes:
            is_late = (
                node.meta.get("partitioner_tag") == "is_backward" and node.op != "placeholder" and _runs_once(node)
            )
            is_root = is_late or partition_private.is_tangent(node) or partition_private.must_be_in_backward(node)
            if is_root or node.op == "output" or not self.backward.isdisjoint(node.all_input_nodes):
                self.backward.add(node)
        effects = [node for node in graph.nodes if node.op == "placeholder" or not node.users]
        self.forward = self._with_inputs(node for node in (*results[:outputs], *effects) if node not in self.backward)
        readers = (node for node in self.backward if node.op != "output")
        read = [*results[outputs:], *(source for node in readers for source in node.all_input_nodes)]
        self.wanted = {node for node in read if isinstance(node, Node)} - self.backward
        self.distance: dict[Node, int] = {}
        for node in reversed(self.forward):
            ahead = (self.distance.get(user, 0) + 1 for user in node.users if user.op != "output")
            self.distance[node] = min(ahead, default=LONGEST_CHAIN)

    def _with_inputs(self, roots: Iterable[Any]) -> dict[Node, None]:
        """In the graph's order."""
        found = {node for node in roots if isinstance(node, Node)}
        for node in reversed(self.order):
            found.update(node.all_input_nodes if node in found else ())
        return dict.fromkeys(node for node in self.order if node in found)

    def cut(self, kept: Collection[Node]) -> list[Node]:
        """The cheapest set to save if those in `kept` are not computed again. An edge with no capacity is never cut."""
        network = nx.DiGraph()
        network.add_nodes_from(["inputs", "gradients"])
        for node in (candidates := self._with_inputs(self.wanted)):
            made, used = (node, "made"), (node, "used")
            network.add_edges_from(((source, "used"), made) for source in node.all_input_nodes)
            network.add_edge(made, used, **({} if (cost := self._cost(node)) is None else {"capacity": cost}))
            if node in self.wanted:
                network.add_edge(used, "gradients")
            if _runs_once(node) or (node in kept and _may_be_kept(node)):
                network.add_edge("inputs", made)
        early, late = nx.minimum_cut(network, "inputs", "gradients")[1]
        return [node for node in candidates if (node, "made") in early and (node, "used") in late]

    def _cost(self, node: Node) -> int | None:
        """The bytes that saving it moves. None if it cannot be saved."""
        value = node.meta.get("val")
        if partition_private.is_object(node) or node in self.parameters:
            return 0
        if isinstance(value, torch.SymInt | torch.SymBool | torch.SymFloat):
            return 2**20 if isinstance(value, torch.SymFloat) else 1  # a float is better read again from its tensor
        if not isinstance(value, torch.Tensor) or (is_checkpointed(node) and not _runs_once(node)):
            return None
        is_stored = not all(_fuse(node, user) for user in node.users) or node.op == "placeholder"
        penalty = DISTANCE_PENALTY ** max(min(self.distance.get(node, 0), LONGEST_CHAIN), 1)
        return int(_bytes(node) * penalty) * (1 if is_stored else 2)

    def unprofitable(self) -> set[Node]:
        """The nodes that the backward could not compute again for nothing."""
        kept = {node for node in self.forward if not is_cheap(node) or _shrinks(node) or self._is_stored_late(node)}
        for node in self.forward:
            kept.update(self._distant_users(node))
        depths: dict[Node, int] = {}
        for node in self.forward:
            depth = 0 if node in kept else 1 + max(map(depths.__getitem__, node.all_input_nodes), default=0)
            depths[node] = depth % LONGEST_CHAIN
            kept.update([node] * (depth == LONGEST_CHAIN))
        return {node for node in kept if not _is_cheap_output(node)}

    def _is_stored_late(self, node: Node) -> bool:
        """Whether the backward hands it to a library, so that it would have to be written again."""
        return any(
            (user not in self.forward and not _fuse(node, user)) or (is_alias(user) and self._is_stored_late(user))
            for user in node.users
        )

    def _distant_users(self, node: Node) -> list[Node]:
        """Those that read it past a library call, as a residual addition does. They are in another kernel."""
        users = [user for user in node.users if user in self.forward]
        pending = sorted((self.order[user], True, user) for user in users)
        last, seen = pending[-1][0] if pending else 0, set(pending)
        while pending:
            position, is_fused, reached = heapq.heappop(pending)
            if not is_fused:
                return [user for user in users if self.order[user] > position and _fuse(node, user)]
            for user in reached.users:
                step = self.order[user], _fuse(reached, user), user
                if user in self.forward and step[0] < last and step not in seen:
                    seen.add(step)
                    heapq.heappush(pending, step)
        return []


def _fuse(producer: Node, consumer: Node) -> bool:
    return consumer.target is torch.ops.aten.cat.default or (is_fusible(producer) and is_fusible(consumer))


def _runs_once(node: Node) -> bool:
    """Whether a second run could give another result, or must not happen at all."""
    if node.op != "call_function" or is_checkpointed(node):
        return node.op == "placeholder"
    if node.meta.get("recompute") is CheckpointPolicy.MUST_SAVE:
        return _may_be_kept(node)
    is_operator = isinstance(node.target, torch_private.HigherOrderOperator | torch_private.OpOverload)
    is_foreign = is_operator and not is_built_in(node)
    gives_a_size = node.meta.get("unbacked_bindings") and not isinstance(node.meta.get("val"), torch.SymFloat)
    return bool(is_foreign or gives_a_size or is_random(node) or node.is_impure(impure_random=False))


def _may_be_kept(node: Node) -> bool:
    """A view, or a member of a tuple, costs nothing to take again. A checkpoint's nodes are the user's choice."""
    is_free = is_alias(node) or isinstance(node.meta.get("val"), torch.SymFloat)
    is_member = node.target is operator.getitem and node.meta.get("recompute") is not CheckpointPolicy.MUST_SAVE
    return node.op == "call_function" and not (is_free or is_member or is_checkpointed(node))


def _is_cheap_output(node: Node) -> bool:
    """An output is in memory anyway, but reading it back may cost more than computing it again."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and is_cheap(node)
    others = [user for user in node.users if user.op != "output"]
    return is_pointwise and len(others) < len(node.users) and all(map(is_fusible, others))


def _shrinks(node: Node, factor: int = 4) -> bool:
    """Whether its result is far smaller than what it reads, as a reduction's is."""
    return factor * _bytes(node) < sum(_bytes(source) for source in node.args if isinstance(source, Node))


def _bytes(node: Node) -> int:
    return sum(torch_private.hint(x.numel()) * x.element_size() for x in tensors_in(node.meta.get("val")))


def _activation_bytes(saved: Iterable[Node]) -> int:
    return sum(_bytes(node) for node in saved if node.op != "placeholder")


def _flops(node: Node) -> int:
    """Of a matmul, a convolution or attention. Anything else counts as free beside those."""
    formula = flop_registry.get(getattr(node.target, "overloadpacket", None))
    if formula is None:
        return 0
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
    return torch_private.hint(formula(*args, **kwargs, out_val=node.meta["val"]))
