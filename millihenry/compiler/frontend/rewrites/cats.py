"""Joins the pieces of a `cat` that grows in a loop at once, so that each is copied once.

    cat([cat([cat([a, b]), c]), d])
becomes
    cat([a, b, c, d])
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from millihenry.compiler.frontend.fx.editing import is_backward, joined_dim

aten = torch.ops.aten


def flatten_cats(module: GraphModule) -> None:
    graph = module.graph
    cats: list[Any] = graph.find_nodes(op="call_function", target=aten.cat.default)
    absorbed = set[Node]()
    for cat in (cat for cat in reversed(cats) if cat not in absorbed):
        pending, pieces = [(piece, cat) for piece in cat.args[0]], []
        while pending:
            piece, user = pending.pop()
            if _grows(piece, user):
                absorbed.add(piece)
                pending += [(each, piece) for each in piece.args[0]]
            else:
                pieces.append(piece)
        cat.update_arg(0, pieces[::-1])
    for cat in (cat for cat in reversed(cats) if cat in absorbed and not cat.users):
        graph.erase_node(cat)


def _grows(piece: Any, cat: Any) -> bool:
    """Whether the piece is a `cat` that only serves as a part of this one."""
    if piece.target is not aten.cat.default or cat.args[0].count(piece) != 1:
        return False
    if any(user is not cat and user.target is not aten.sym_size.int for user in piece.users):
        return False
    part, whole = piece.meta["val"], cat.meta["val"]
    is_alike = (part.dtype, part.ndim, is_backward(piece)) == (whole.dtype, whole.ndim, is_backward(cat))
    return (
        is_alike and joined_dim(piece) == joined_dim(cat) and piece.meta.get("recompute") == cat.meta.get("recompute")
    )
