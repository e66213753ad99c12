"""Operators that are rewritten into simpler ones while a graph is traced, before it is split for the backward.

Some are here to save a lowering. The softmaxes and norms are here so that the backward can recompute their results
from the input and a few statistics, rather than keep them.
"""

import functools
from typing import Any

from millihenry.compiler.frontend.decompositions import (  # noqa: F401  (importing a module registers it)
    activations,
    custom,
    foreach,
    interpolation,
    losses,
    norms,
    pointwise_strides,
    pytorch,
    scatters,
    strides,
)
from millihenry.compiler.frontend.decompositions.registry import OWN, Decomposition
from millihenry.compiler.frontend.lower import refusals
from millihenry.compiler.frontend.lower.registry import is_users


def table() -> dict[Any, Decomposition]:
    """Without the operators that a user has lowered."""
    return {operator: function for operator, function in _all().items() if not is_users(operator)}


@functools.cache
def _all() -> dict[Any, Decomposition]:
    entries = strides.with_eager_strides(pytorch.table() | foreach.table() | scatters.table() | OWN)
    checked = {operator: functools.partial(_unless_refused, operator, each) for operator, each in entries.items()}
    return pointwise_strides.with_eager_strides(checked)


def _unless_refused(operator: Any, decomposition: Decomposition, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if refusals.is_refused(operator, args, kwargs) else decomposition(*args, **kwargs)
