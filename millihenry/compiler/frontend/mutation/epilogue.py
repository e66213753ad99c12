"""Refuses what AOTAutograd would get wrong after a graph has run, when it updates inputs and makes views anew."""

import collections
from collections.abc import Sequence
from typing import Any

import torch

from millihenry.compiler.frontend import aot_private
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


def check_merged(merged: Sequence[Any]) -> None:
    """The common base of inputs that overlap gets its new value with gradients on, and would lose its history."""
    if torch.is_grad_enabled() and any(x.requires_grad and functional.is_written_without_grad(x) for x in merged):
        raise UntraceableError("writes under no_grad to inputs that overlap and need a gradient", "Clone one of them")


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


def check_replays(inputs: Sequence[Any], outputs: Sequence[Any], restrided: set[int]) -> None:
    """Replaying a returned view repeats or misses a change of shape made in place, in one of these storages."""
    tensors, given = [x for x in outputs if functional.is_functional(x)], functional.storages_in(inputs)
    holders = collections.Counter(map(functional.storage_of, tensors))
    for x in (x for x in tensors if functional.storage_of(x) in restrided and x._base is not None):
        if functional.storage_of(x) in given or (x.requires_grad and holders[functional.storage_of(x)] > 1):
            what = "returns a view of a tensor whose shape it has changed in place"
            raise UntraceableError(what, "Take a view, in place of changing the shape")


def check_outputs(metadata: Any, has_merged: bool) -> None:
    """Once the graph is traced, and AOTAutograd has said which outputs it makes itself."""
    # Merging renumbers a result as if it were an input, and torch 2.11 returns the common base in an input's place.
    if has_merged and aot_private.returns_input_or_shared_view(metadata):
        what = "writes to inputs that overlap, and returns an input or several views of one result"
        raise UntraceableError(what, "Clone one of those inputs")
    if aot_private.misplaces_returned_input(metadata):
        what = "returns an input that it writes without a gradient, and writes another with one"
        raise UntraceableError(what, "Leave that input out of the results")
