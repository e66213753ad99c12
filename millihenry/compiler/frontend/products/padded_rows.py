"""Keeps the padded queries of a jagged batch out of what the backward is given, so that the forward can skip them.

Their gradient is zero. So the backward can pad the jagged result again, and take any statistics for them that are safe.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from millihenry.compiler.frontend.fx.editing import added, is_backward, only_moves, traced
from millihenry.compiler.frontend.fx.origins import origin_of

aten, jagged = torch.ops.aten, torch.ops.millihenry

_FOR_PADDING = {aten.amax.default: math.inf, aten.reciprocal.default: 0.0}  # of a softmax, whose weights are then zero


def without_padding(result: Node, grad: Any, large: dict[Node, int]) -> Node:
    """What the backward can have in place of `result`, which is weights times values and has the gradient `grad`."""
    moves, unpadded = list[Any](), _destination(result)
    while only_moves(grad):
        moves, grad = [grad, *moves], grad.args[0]
    if (grad.target, unpadded.target) != (jagged.to_padded.default, jagged.from_padded.default) or grad.args[3] != 0:
        return result
    if not is_backward(grad):  # padding that the forward did itself need not match
        return result
    first = [grad, *moves][-1].next

    def padded(x: Node) -> Node:
        for move in (grad, *moves):
            x = added(first, move.target, x, *move.args[1:], **move.kwargs)
        return x

    steps = _from_statistics(result, large)
    if steps and not any(user < first for node in steps for user in node.users if is_backward(user) and node in large):
        _copy_for_backward(steps, padded(added(first, aten.ones_like.default, unpadded)), first, large)
    return padded(unpadded)


def _destination(node: Node) -> Node:
    """The first that does more than move its elements, if no other in the forward uses them."""
    users = [
        user for user in node.users if not is_backward(user) and not isinstance(user.meta.get("val"), torch.SymInt)
    ]
    return node if len(users) != 1 else _destination(users[0]) if only_moves(users[0]) else users[0]


def _from_statistics(result: Node, large: dict[Node, int]) -> list[Node]:
    """The statistics of the softmax behind it, and the large values that follow from them, if only it uses those."""
    behind = list(result.all_input_nodes)
    for node in behind:
        behind += (each for each in node.all_input_nodes if node in large and each not in behind)
    steps = {node for node in behind if node.target in _FOR_PADDING and "softmax" in origin_of(node).op}
    rows = result.meta["val"].shape[:-1]
    if len({node.target for node in steps}) < len(steps) or not all(_is_by_row(node, rows) for node in steps):
        return []  # another softmax may mix the padded rows with the others
    for node in large:
        steps.update([node] * (not steps.isdisjoint(node.all_input_nodes)))
    users = (user for node in steps for user in node.users if node in large and user not in {*steps, result})
    return sorted(steps) if all(is_backward(user) or "softmax" in origin_of(user).op for user in users) else []


def _is_by_row(statistic: Node, rows: torch.Size) -> bool:
    shape = statistic.meta["val"].shape
    return statically_known_true(sym_eq([math.prod(shape), shape[-1]], [math.prod(rows), 1]))


def _copy_for_backward(steps: list[Any], ones: Node, first: Node, large: dict[Node, int]) -> None:
    copies: dict[Node, Node] = {}
    for node in steps:
        if node in large:
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: copies.get(source, source))
            copies[node] = added(first, node.target, *args, **kwargs)  # type: ignore[misc]
            large[copies[node]] = large[node]
            node.replace_all_uses_with(copies[node], is_backward)
        else:
            copies[node] = traced(first, functools.partial(_masked, _FOR_PADDING[node.target]), node, ones)
        copies[node].meta = node.meta | {"val": copies[node].meta["val"]}
        copies[node].meta |= {} if node in large else {"recompute": CheckpointPolicy.MUST_SAVE}


def _masked(filler: float, statistic: Tensor, ones: Tensor) -> Tensor:
    return torch.where(ones[..., 0].reshape(statistic.shape) != 0, statistic, filler)
