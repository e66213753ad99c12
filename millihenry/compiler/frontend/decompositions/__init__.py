"""Operators that are rewritten into simpler ones while a graph is traced, before it is split for the backward.

Some are here to save a lowering. The softmaxes and norms are here so that the backward can recompute their results
from the input and a few statistics, rather than keep them.
"""

import functools
from collections.abc import Callable
from typing import Any

from millihenry.compiler.frontend.decompositions import foreach, own, scatters, stock, strides


@functools.cache
def table() -> dict[Any, Callable[..., Any]]:
    return strides.with_eager_strides(stock.table() | foreach.table() | scatters.table() | own.OWN)
