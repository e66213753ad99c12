"""Computes what follows a `cat` of a large product piece by piece, so that each piece stays a whole product.

    cat([scores, sink], -1).exp().sum(-1)
becomes
    scores.exp().sum(-1) + sink.exp().sum(-1)
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from millihenry.compiler.frontend.autograd.recomputation import is_cheap
from millihenry.compiler.frontend.fx.editing import added, evaluated, joined_dim, traced
from millihenry.compiler.frontend.fx.storage import escaping, is_alias, storage_keepers
from millihenry.compiler.frontend.products.large import large_values
from millihenry.compiler.frontend.torch_private import arguments_of

aten = torch.ops.aten

PIECE = "millihenry_piece"  # marks a node that is part of a large value, however small it is itself
_COPIES = (aten._to_copy.default, aten.detach.default, aten.alias.default)


def split_joined_products(module: GraphModule) -> None:
    """Along the last dimension, which is the one that a softmax sums, and only if nothing needs the joined tensor."""
    graph = module.graph
    cats = [node for node in graph.find_nodes(op="call_function", target=aten.cat.default) if _is_along_rows(node)]
    large = large_values(graph.nodes) if cats else {}
    if not (cats := [cat for cat in cats if large.keys() & {*cat.all_input_nodes}]) or storage_keepers(graph):
        return
    graph.eliminate_dead_code()
    for cat in cats:
        for old, new in _Pieces(cat).replacements().items():
            _replace(old, new)
        graph.eliminate_dead_code()


class _Pieces:
    def __init__(self, cat: Any) -> None:
        self.cat, self.first = cat, cat.args[0]
        self.edges = [0, *itertools.accumulate(piece.meta["val"].shape[-1] for piece in self.first)]
        self.pieces: dict[Node, Sequence[Node]] = {cat: self.first}

    def replacements(self) -> dict[Node, Node]:
        found, shown, joined = dict[Node, Node](), escaping(self.cat.graph), {self.cat}
        node: Any
        for node in [node for node in self.cat.graph.nodes if node.op != "placeholder"]:
            if joined.isdisjoint(node.all_input_nodes):
                continue
            if _is_elementwise(node):
                joined.add(node)
            elif node.target in (aten.sum.dim_IntList, aten.amax.default, aten.max.dim) and _reduces_rows(node):
                total = traced(node, functools.partial(_reduced, node), *self.of(node.args[0]))
                found |= (
                    {user: total[user.args[1]] for user in node.users} if node.target is aten.max.dim else {node: total}
                )
            elif node.target is aten.slice.Tensor and node not in shown and (place := self.place(node.args[1:])) >= 0:
                found[node] = traced(node, Tensor.contiguous, self.of(node.args[0])[place])
            else:
                return {}
        return found

    def place(self, bounds: Any) -> int:
        """Of the piece that a slice takes, given its dimension, start, end and step. It is -1 if there is none."""
        given = [each.meta["val"] if isinstance(each, Node) else each for each in bounds]
        dim, start, end, step = given + [0, None, None, 1][len(bounds) :]
        width, rank = self.edges[-1], self.cat.meta["val"].ndim
        end = width if end is None or statically_known_true(end >= 2**62) else end
        ends = [at + width if statically_known_true(at < 0) else at for at in (start or 0, end)]
        fits = [
            all(map(statically_known_true, map(operator.eq, ends, each))) for each in itertools.pairwise(self.edges)
        ]
        return fits.index(True) if any(fits) and dim in (-1, rank - 1) and step == 1 else -1

    def of(self, node: Any) -> Sequence[Node]:
        if node not in self.pieces:
            self.pieces[node] = self._cut(node)
        return self.pieces[node]

    def _cut(self, node: Any) -> Sequence[Node]:
        places, shape = range(len(self.first)), getattr(node.meta["val"], "shape", ())
        if all(statically_known_true(size == 1) for size in shape[-1:]):
            return [node for _ in places]
        if _is_elementwise(node):
            given: Any = (map_arg((node.args, node.kwargs), lambda x, n=n: self.of(x)[n]) for n in places)  # type: ignore[misc]
            pieces = [added(node, node.target, *args, **kwargs) for args, kwargs in given]
            for piece in pieces:
                piece.meta[PIECE] = True
            for piece in pieces if node < self.cat else ():  # its operands are cut only at the cat
                self.cat.prepend(piece)
            return pieces
        if node.target is aten.slice_backward.default and (place := self.place(node.args[2:])) >= 0:
            return [node.args[0] if n == place else traced(node, torch.zeros_like, self.first[n]) for n in places]
        return traced(max(node, self.cat), _split, node, *self.first)


def _replace(old: Node, new: Node) -> None:
    """Its views get the strides that they now have."""
    views: list[Any] = list(filter(is_alias, old.replace_all_uses_with(new)))
    for view in views:
        view.meta["val"] = evaluated(view)
        views += filter(is_alias, view.users)


def _split(x: Tensor, *like: Tensor) -> list[Tensor]:
    edges = [0, *itertools.accumulate(each.shape[-1] for each in like)]
    return [x[..., start:end] for start, end in itertools.pairwise(edges)]


def _is_along_rows(cat: Any) -> bool:
    joined, parts = cat.meta["val"], [node.meta["val"] for node in cat.args[0]]
    are_alike = all((x.ndim, x.dtype) == (joined.ndim, joined.dtype) for x in parts)
    are_filled = all(statically_known_true(x.shape[-1] > 0) for x in parts)
    return are_alike and are_filled and joined_dim(cat) == joined.ndim - 1


def _is_elementwise(node: Any) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ()) and is_cheap(node)
    is_one = isinstance(node.meta.get("val"), Tensor)
    return is_one and (is_pointwise or node.target in (*_COPIES, torch.ops.prims.exp.default))


def _reduces_rows(node: Any) -> bool:
    x, dims = node.args[0], arguments_of(node)["dim"]
    last = (-1, x.meta["val"].ndim - 1)
    return x.meta["val"].is_floating_point() and not node.kwargs and any(dims in (dim, [dim]) for dim in last)


def _reduced(node: Any, *pieces: Tensor) -> Any:
    if node.target is aten.sum.dim_IntList:
        wide = torch.promote_types(pieces[0].dtype, torch.float32)
        return functools.reduce(torch.add, (node.target(x.to(wide), *node.args[1:]) for x in pieces)).to(
            pieces[0].dtype
        )
    parts = [node.target(x, *node.args[1:]) for x in pieces]
    if node.target is aten.amax.default:
        return functools.reduce(torch.maximum, parts)
    (best, position), starts = parts[0], itertools.accumulate(x.shape[-1] for x in pieces)
    for (value, within), start in zip(parts[1:], starts, strict=False):
        wins = (value > best) | (value.isnan() & ~best.isnan())
        best, position = torch.maximum(best, value), torch.where(wins, within + start, position)
    return best, position
