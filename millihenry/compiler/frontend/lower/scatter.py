"""Stores at computed indices. In deterministic mode, one whose result depends on the order of its stores is replaced.

As in eager, `warn_only` changes nothing for an operator that has a deterministic form.
"""

from collections.abc import Sequence

import torch

from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.calls import refuse_fallback
from millihenry.compiler.frontend.lower.tensor import Meta, Tensor
from millihenry.compiler.passes.invert_scatters import as_gather
from millihenry.ir.index.arithmetic import Guard, guard, normal
from millihenry.ir.index.atoms import Axis, Index, axes_of, varies
from millihenry.ir.program import Store
from millihenry.ir.values import Value, cast, index_value, indirect

aten = torch.ops.aten


def store_at(
    build: Builder,
    base: Tensor | Meta,
    axes: Sequence[Axis],
    index: Sequence[Index],
    value: Value,
    conditions: Guard = (),
    combine: str | None = None,
    repeats: bool = False,
) -> Tensor:
    """A copy of `base` with `value` stored at `index`. For a Meta, a buffer of that kind that starts undefined.

    An index may come up more than once if there is a `combine`, or if it `repeats`. Then, in deterministic mode,
    the result may be NotImplemented.
    """
    start = build.buffer(base) if isinstance(base, Tensor) else None
    buffer = build.new_buffer(base.shape, base.dtype)
    at = tuple(map(normal, index))
    store = Store(buffer, tuple(axes), at, cast(value, base.dtype), guard(*conditions), start, combine)
    if (combine or repeats) and _needs_order(store):
        return _in_order(build, store)
    build.nest(store)
    return Tensor.of(buffer)


def only_if(condition: Value) -> Guard:
    """A guard that holds where a value is true."""
    return guard(indirect(cast(condition, torch.int32), 2) - 1)


def _needs_order(store: Store) -> bool:
    """For a store whose indices may repeat: whether results must repeat bit for bit, and its order would show."""
    rounds = store.buffer.dtype.is_floating_point and store.combine in ("add", "mul")
    shows = rounds or (store.combine is None and bool(store.value.axes))
    return shows and 0 not in store.buffer.shape and torch.are_deterministic_algorithms_enabled()


def _in_order(build: Builder, store: Store) -> Tensor:
    """A gather if there is one, and otherwise ATen's `index_put`, which sorts. NotImplemented if neither serves."""
    assert store.base is not None
    if (gather := as_gather(store, store.base)) is not None:
        build.nest(gather)
        return Tensor.of(gather.buffer)
    if store.combine == "mul" or store.guard or any(varies(axis.extent) for axis in store.axes):
        return NotImplemented
    refuse_fallback(build, f"{build.origin.op} in deterministic mode")
    shape, axes, index = store.buffer.shape, list(store.axes), list(store.index)
    while len(index) > 1 and axes and index[-1] is axes[-1] and axes[-1] not in axes_of(*index[:-1]):
        if axes[-1].extent != shape[len(index) - 1]:
            break
        del index[-1], axes[-1]  # whole rows need no index of their own
    result = Meta.dense(shape or (1,), store.buffer.dtype)
    base = build.require(Tensor.of(store.base).reshape(result.shape), result.strides)
    indices = [build.store(Tensor.over(axes, index_value(i))) for i in index or [0]]  # checked, and made safe
    arguments = base, indices, build.store(Tensor.over(store.axes, store.value)), store.combine == "add"
    return build.call(aten.index_put.default, *arguments, result=result, role="fallback").reshape(shape)
