"""Reading a stored element back as the expression that computes it. Inlining and fusion both rest on this."""

from collections.abc import Mapping, Sequence

from millihenry.ir.access import inverse
from millihenry.ir.index.arithmetic import Guard
from millihenry.ir.index.atoms import Index
from millihenry.ir.program import Origin, Store
from millihenry.ir.rewrite import Rewriter, substitute
from millihenry.ir.values import Buffer, Value, holds, load, where

MOST_ORIGINS = 64  # of one nest; they only name it and point at the user's lines


class Inliner(Rewriter):
    """Replaces loads of the buffers of `stores` with the stored expressions."""

    def __init__(self, stores: Mapping[Buffer, Store]) -> None:
        super().__init__()
        self.stores = stores

    def load(self, buffer: Buffer, index: tuple[Index, ...], conditions: Guard) -> Value:
        if buffer not in self.stores:
            return load(buffer, index, conditions)
        store = self.stores[buffer]
        point = {} if index == store.index else inverse(store, index)
        assert point is not None
        return where(holds(conditions), substitute(store.value, point, conditions), 0)


def joined(*origins: Sequence[Origin]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for group in origins for origin in group))[-MOST_ORIGINS:]
