"""Has Dynamo compile again when the inputs of a graph that writes to some of them overlap in another way.

Tracing goes by which inputs share memory, yet nothing in PyTorch checks that at a call.
"""

import collections
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from millihenry.compiler.frontend import dynamo_private, torch_private
from millihenry.compiler.frontend.eager import UntraceableError
from millihenry.compiler.frontend.mutation.writes import Writes
from millihenry.runtime.layouts import overlapping


def guard_overlaps(module: GraphModule, inputs: Sequence[Any], writes: Writes) -> None:
    placeholders, written, merged = module.graph.find_nodes(op="placeholder"), writes.written(), writes.merged()
    guarded = [n for n, node in enumerate(placeholders) if dynamo_private.can_be_guarded(node)]
    for n in {*merged, *(written if writes.reads_storage else ())}.intersection(guarded):
        dynamo_private.guard_offset(placeholders[n])  # the graph holds offsets into its storage
    if not written or len(guarded) < 2:
        return
    dynamic = [n for n in guarded if has_free_symbols(placeholders[n].meta["example_value"])]
    kinds = map(set, (written, merged, dynamic, writes.reaching()))
    slots = ({slot for slot, n in enumerate(guarded) if n in kind} for kind in kinds)
    overlaps = _Overlaps([inputs[n] for n in guarded], *slots)
    dynamo_private.guard_by([placeholders[n] for n in guarded], overlaps, "the written inputs overlap as they did")
    bases = (base for n in merged if (base := inputs[n]._base) is not None)
    if any(torch_private.hint(base.storage_offset()) for base in bases):  # torch 2.14 would add that offset twice
        what = "writes to inputs that overlap, in a tensor that is no view yet starts inside its storage"
        raise UntraceableError(what, "Clone that tensor")
    if overlaps.expected[2]:
        what = "calls as_strided on an input that shares its storage with one that is written"
        raise UntraceableError(what, "Pass the tensor that both are views of, or clone one")
    for first, second, _ in overlaps.expected[0]:
        storages = (torch_private.inner_tensors(inputs[guarded[slot]])[0].untyped_storage() for slot in (first, second))
        if len(set(storages)) > 1:
            advice = "Pass views of one tensor, or clone one"
            raise UntraceableError("writes to an input that shares its memory with another storage", advice)


class _Overlaps:
    """True for tensors that lie towards each other as the first ones did. The sets hold positions among them."""

    def __init__(
        self, tensors: Sequence[Any], written: set[int], merged: set[int], dynamic: set[int], reaching: set[int]
    ) -> None:
        self.written, self.merged, self.dynamic, self.reaching = written, merged, dynamic, reaching
        self.is_plain = all(
            torch_private.inner_tensors(x) and not torch_private.is_wrapper_subclass(x) for x in tensors
        )
        self.expected = self._describe(tensors)
        self.accepted: object = None

    def __call__(self, *tensors: Any) -> bool:
        places = None  # an optimiser's hundreds of tensors seldom move, and it is quick to see that they have not
        if self.is_plain and not self.merged and not self.reaching:
            places = (
                [*map(torch.Tensor.data_ptr, tensors)],
                [(tensors[n].shape, tensors[n].stride()) for n in self.dynamic],
            )
            if places == self.accepted:
                return True
        if holds := self._describe(tensors) == self.expected:
            self.accepted = places
        return holds

    def _describe(self, tensors: Sequence[Any]) -> tuple[Collection[tuple[int, int, int]], Hashable, bool]:
        """Each unmerged pair whose ranges of bytes meet, with their distance; the bases of the merged ones; and whether
        `as_strided` may read from one into another that is written.
        """
        inner = ((n, x) for n, each in enumerate(tensors) for x in torch_private.inner_tensors(each))
        pairs = {
            (a, b, distance)
            for a, b, distance in overlapping(inner)
            if a != b and not self.written.isdisjoint((a, b)) and not self.merged >= {a, b}
        }
        first: dict[Any, int] = {}
        bases = [(first.setdefault(tensors[n].untyped_storage(), n), self._base(tensors[n], n)) for n in self.merged]
        return pairs, tuple(bases), bool(self.reaching) and self._reaches_written(tensors)

    def _reaches_written(self, tensors: Sequence[Any]) -> bool:
        writers = collections.defaultdict(list)
        for b in self.written:
            for x in torch_private.inner_tensors(tensors[b]):
                writers[x.untyped_storage()].append(b)
        pairs = ((a, b) for a in self.reaching for b in writers[tensors[a].untyped_storage()])
        return any(a != b and not self.merged >= {a, b} for a, b in pairs)

    def _base(self, x: torch.Tensor, position: int) -> Hashable:
        """AOTAutograd passes a view's base if it has one, and else its whole storage."""
        if x._base is None:
            return x.untyped_storage().nbytes()
        return x._base.ndim if position in self.dynamic else (x._base.shape, x._base.stride(), x._base.storage_offset())
