"""Which nests can run side by side in one launch, each on its own range of programs."""

from __future__ import annotations

from typing import Any

import networkx as nx

from millihenry.ir.program import Nest


def can_batch(nest: Nest) -> bool:
    """Checks and scans may need memory of their own for each launch."""
    return len(nest.stores) == len(nest.effects) and all(fold.at is None for fold in nest.folds)


def independent_parts(nest: Nest) -> list[Nest]:
    """Groups of stores that have no axis, fold or written buffer in common."""
    if len(nest.effects) == 1 or not can_batch(nest):
        return [nest]
    groups = nx.utils.UnionFind()
    for store in nest.stores:
        groups.union(store.buffer, *(store.axes or [None]), *Nest((store,)).folds)
    parts: dict[object, list[Any]] = {}
    for store in nest.stores:
        parts.setdefault(groups[store.buffer], []).append(store)
    return [Nest(tuple(stores), nest.origins) for stores in parts.values()]
