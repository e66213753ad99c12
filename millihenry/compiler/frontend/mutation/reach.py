"""Finds where `as_strided` reaches outside its argument. Tracing assumes that it does not, which a write can expose."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from millihenry.compiler.frontend.eager import UntraceableError
from millihenry.compiler.frontend.fx.extents import is_dense, overlaps_itself, shows
from millihenry.compiler.frontend.fx.storage import fills_storage
from millihenry.compiler.frontend.mutation import functional_private as functional


@dataclass
class _Read:
    x: torch.Tensor
    view: torch.Tensor | None  # None if the operator copies
    is_absolute: bool  # its offset counts from the start of the storage, wherever `x` lies
    is_differentiable: bool
    node: Node | None
    may_change: bool = False  # a write to the storage may follow

    def stays_inside(self) -> bool:
        """It may add guards, so it is asked only where the answer matters."""
        with functional.unrecorded():
            return is_whole(self.x) or (self.view is not None and shows(self.x, self.view))


class Reach:
    def __init__(self) -> None:
        self.reads: dict[int, list[_Read]] = {}  # by storage

    def note_read(self, operator: Any, args: Any, kwargs: Any, result: Any, node: Node | None) -> None:
        if functional.is_functional(x := args[0]):
            view = result if operator.is_view else None
            is_absolute = view is None or (args[3] if len(args) > 3 else kwargs.get("storage_offset")) is not None
            read = _Read(x, view, is_absolute, view is not None and torch.is_grad_enabled(), node)
            self.reads.setdefault(functional.storage_of(x), []).append(read)

    def note_writes(self, storages: Iterable[int]) -> None:
        for read in (read for storage in storages for read in self.reads.get(storage, ())):
            read.may_change = True

    def check_gradients(self, replayed: set[int], outputs: Sequence[Any]) -> None:
        """After a write, eager sends a view's gradient straight to its base.

        Tracing sends it through each view between them, which drops the elements that those do not show. The caller
        may write to a view that is returned, unless it is in one of the storages whose views are `replayed` by eager.
        """
        views = [x for x in filter(functional.is_functional, outputs) if "as_strided" in functional.views_behind(x)]
        self.note_writes(functional.storages_in(views) - replayed)
        for read in (read for reads in self.reads.values() for read in reads):
            has_gradient = read.is_differentiable and functional.base_of(read.x).requires_grad
            if has_gradient and read.may_change and not read.stays_inside():
                what = "differentiates an as_strided that reaches outside its argument, and may be written afterwards"
                raise UntraceableError(what, "Call as_strided on a tensor that shows all of those elements", read.node)

    def check_clones(self, cloned: Sequence[Any]) -> None:
        """Tracing puts a clone in the place of a written input that needs a gradient, and a clone is compact."""
        for x in (x for x in cloned if not functional.views_behind(x)):  # merged inputs were checked in the first run
            if reads := self.reads.get(functional.storage_of(x)):
                with functional.unrecorded():
                    is_kept = is_whole(x) or (is_dense(x) and not self.leaves(x))
                if not is_kept:
                    what = "calls as_strided on a part of a storage that is written and needs a gradient"
                    raise UntraceableError(what, "Pass the whole tensor, or clone that input", reads[0].node)

    def leaves(self, x: Any) -> bool:
        """Whether anything may read memory around this input, in this call or a later one."""
        reads = (read for storage in functional.storages_in(x) for read in self.reads.get(storage, ()))
        return any(read.is_absolute or not read.stays_inside() for read in reads)


def is_whole(x: torch.Tensor) -> bool:
    """Whether it shows all of its storage. Tracing may not know the storage of an empty input."""
    return fills_storage(functional.value_of(x)) and not overlaps_itself(x) and not guard_or_false(x.numel() == 0)
