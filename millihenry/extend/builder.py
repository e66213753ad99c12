"""What a user's lowering gets as `build`: the things that need a statement of their own, and not just a value."""

from collections.abc import Callable, Sequence
from typing import Any

from millihenry.compiler.frontend.lower import builder, tensor
from millihenry.compiler.frontend.lower.scatter import store_at
from millihenry.compiler.frontend.ops.scans import scanned
from millihenry.extend import symbolic
from millihenry.extend.symbolic import Axis, Index, Tensor
from millihenry.ir.index import atoms
from millihenry.ir.ops import kind
from millihenry.ir.program import STORE_COMBINES
from millihenry.ir.values import indirect


class UnorderedError(Exception):
    """Deterministic mode is on, and no kernel would make a scatter's updates in a fixed order."""


class Indices:
    """A tensor of integers, whose elements are indices in `range(below)`."""

    def __init__(self, source: Tensor, below: atoms.Index) -> None:
        self.shape, self._source, self._below = source.shape, source, below

    def __getitem__(self, at: Any) -> Index:
        return Index(indirect(symbolic.unwrap(self._source[at]), self._below))

    __iter__ = Tensor.__iter__


class Builder:
    def __init__(self, build: builder.Builder) -> None:
        self.result, self._build = symbolic.wrap(build.result), build

    def checked(self, indices: Tensor, below: Any) -> Indices:
        """The call fails unless every element is in `range(below)`."""
        inner, limit = _finished(indices, "checked"), symbolic.as_index(below)
        if kind(inner.dtype) != "i" or atoms.varies(limit):
            raise TypeError(f"checked takes a tensor of integers and a size, not one of {inner.dtype} and {below}")
        self._build.checked(inner, limit)
        return Indices(indices, limit)

    def scatter(
        self, base: Tensor, updates: Tensor, position: Callable[[tuple[Any, ...]], Any], combine: str | None = None
    ) -> Tensor:
        """A copy of `base` with each `updates[at]` put at `position(at)`, unless that is outside it."""
        start, values = _finished(base, "scatter"), _finished(updates, "scatter")
        if combine not in (None, *STORE_COMBINES):
            raise ValueError(f"a scatter combines by None or by one of {', '.join(STORE_COMBINES)}, not {combine!r}")
        at = tuple(Axis("at", size) for size in updates.shape)
        index, inside = base.locate(position(at))
        axes = [axis.inner for axis in at]
        symbolic.refuse_loose(atoms.axes_of(*index) - {*axes})
        result = store_at(self._build, start, axes, index, values[axes], inside, combine, repeats=True)
        if result is NotImplemented:
            raise UnorderedError
        return symbolic.wrap(result)

    def scan(self, op: Any, x: Tensor | Sequence[Tensor], dim: int, reverse: bool = False) -> Any:
        """The running results along a dimension, of one tensor or of a tuple of them."""
        is_tuple = isinstance(x, list | tuple)
        leaves = [_finished(each, "scan") for each in (x if isinstance(x, list | tuple) else [x])]
        if len({leaf.shape for leaf in leaves}) != 1:
            raise ValueError(f"scan takes tensors of one shape, not {[leaf.shape for leaf in leaves]}")
        if not -leaves[0].ndim <= dim < leaves[0].ndim:
            raise IndexError(f"a tensor of {leaves[0].ndim} dimensions has no dimension {dim} to scan")
        combine = symbolic.as_combiner(op, [leaf.dtype for leaf in leaves], is_tuple)
        stored = self._build.store_all(scanned(combine, leaves, dim, reverse))
        return symbolic.wrap(tuple(stored) if is_tuple else stored[0])


def _finished(x: Any, method: str) -> tensor.Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{method} takes a millihenry.extend.Tensor, not {x!r:.80}")
    return symbolic.finish(x)
