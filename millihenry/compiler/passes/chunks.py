"""How a long reduction is cut into chunks, for `split_reductions` to make and `share_sweeps` to recognise."""

from __future__ import annotations

from dataclasses import dataclass

from millihenry.ir.atoms import Axis, Index
from millihenry.ir.index import ceildiv, floordiv, minimum, normal
from millihenry.ir.program import Nest
from millihenry.ir.ranges import interval


@dataclass(frozen=True)
class Chunks:
    """Each chunk takes up to `length` positions, `phases` apart. `phases` divides the extent that is cut."""

    length: int
    phases: int = 1

    def axes(self, extent: Index) -> tuple[Axis, ...]:
        """Those that pick a chunk."""
        chunk = Axis("chunk", ceildiv(extent, self.length * self.phases))
        return (chunk,) if self.phases == 1 else (chunk, Axis("phase", self.phases))

    def within(self, extent: Index, name: str) -> tuple[Axis, Index]:
        """An axis through one chunk, and the position that it stands for. The last chunks may be short."""
        chunk, *phase = self.axes(extent)
        inner = Axis(name, minimum(self.length, floordiv(extent, self.phases) - chunk * self.length))
        return inner, normal((chunk * self.length + inner) * self.phases + sum(phase))


def chunk_axes(nest: Nest) -> tuple[Axis, ...]:
    return tuple(axis for name in ("chunk", "phase") for axis in nest.axes if axis.name == name)


def column_chunks(nest: Nest) -> Chunks | None:
    """The chunks over which the nest computes partial results for each column, if it does."""
    picking = chunk_axes(nest)
    if not picking or any(fold.at is not None for fold in nest.folds):
        return None
    for fold in nest.folds:
        if set(picking) < fold.axes <= set(nest.axes) and any(fold in store.value.inputs for store in nest.stores):
            return Chunks(int(interval(fold.axis.extent)[1]), *(int(phase.extent) for phase in picking[1:]))
    return None
