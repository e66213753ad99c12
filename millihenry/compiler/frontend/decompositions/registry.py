"""The tables of our own decompositions."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Decomposition: TypeAlias = Callable[..., Any]

OWN: dict[Any, Decomposition] = {}
EARLY: dict[Any, Decomposition] = {}


def decomposes(*operators: Any, early: bool = False) -> Callable[[Decomposition], Decomposition]:
    """One that returns NotImplemented leaves its operator in the graph.

    An `early` one is for an operator that PyTorch takes apart before it is differentiated, and so before a table of
    decompositions sees it. It takes the place of PyTorch's, to which NotImplemented leaves the operator.
    """

    def register(function: Decomposition) -> Decomposition:
        (EARLY if early else OWN).update(dict.fromkeys(operators, function))
        return function

    return register


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
