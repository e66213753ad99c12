"""Refuses what AOTAutograd would get wrong after a graph has run, when it updates inputs and makes views anew."""

from collections.abc import Sequence
from typing import Any

import torch

from millihenry.compiler.frontend.eager import UntraceableError
from millihenry.compiler.frontend.mutation import functional_private as functional
from millihenry.compiler.frontend.mutation.reach import is_whole


def check_restrided(inputs: Sequence[Any]) -> bool:
    """Whether an input gets both new values and new strides. It then takes the offset and the gaps of the result."""
    found = [x for x in inputs if functional.is_written(x) and functional.is_restrided(x)]
    with functional.unrecorded():
        if not all(map(is_whole, found)):
            what = "changes both the values and the shape of an input that is only a part of its storage"
            raise UntraceableError(what, "Take a view, in place of changing the shape")
    return bool(found)


def check_views(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """A returned view is made from its base with gradients on, and so gets the history of that base."""
    bases = {functional.storage_of(x): functional.base_of(x) for x in inputs if functional.is_written(x)}
    for x in (x for x in outputs if functional.is_functional(x) and x.requires_grad and torch.is_grad_enabled()):
        if functional.is_view_without_grad(x):
            what = "returns a view that was taken under no_grad, of a tensor that needs a gradient"
            raise UntraceableError(what, "Detach that view")
        base = functional.base_of(x)
        if bases.get(functional.storage_of(x), base) is not base:
            what = "returns a detached alias of an input, to which a write has given a gradient"
            raise UntraceableError(what, "Return a clone of it")
