"""Operators that are rewritten into simpler ones while a graph is traced, before it is split for the backward.

Some are here to save a lowering. The softmaxes and norms are here so that the backward can recompute their results
from the input and a few statistics, rather than keep them.
"""

import functools
from collections.abc import Callable
from typing import Any

from millihenry.compiler.frontend.decompositions import foreach, own, scatters, stock, strides
from millihenry.compiler.frontend.lowerings.registry import is_users


def table() -> dict[Any, Callable[..., Any]]:
    """Without the operators that a user has lowered."""
    return {operator: function for operator, function in _all().items() if not is_users(operator)}


@functools.cache
def _all() -> dict[Any, Callable[..., Any]]:
    return strides.with_eager_strides(stock.table() | foreach.table() | scatters.table() | own.OWN)
