"""Users' operators that mutate or have effects, users' Triton kernels, and nested compile regions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.storage import written_back
from millihenry.compiler.frontend.lower import calls
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.graph import Subgraph
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.settings import Layout
from millihenry.compiler.frontend.lower.strided import same_addresses
from millihenry.compiler.frontend.lower.tensor import At, Tensor, with_item
from millihenry.compiler.frontend.ops.as_strided import addressing
from millihenry.compiler.frontend.ops.views import Source, scattered
from millihenry.ir.index.arithmetic import dense_strides, floordiv, linearise, mod, normal
from millihenry.ir.index.atoms import Index
from millihenry.ir.program import Operand, Origin, View
from millihenry.ir.values import Buffer

higher_order = torch.ops.higher_order


def _mutable(build: Builder, x: Tensor, strides: At | None) -> tuple[Buffer, Buffer]:
    """An entry of `Call.bases`. The two have one layout if they can, so that the callee may work in place."""
    strides = dense_strides(x.shape) if strides is None else strides
    old = build.buffer(x) if x.whole else build.copy(x, strides)
    new = build.new_buffer(x.shape, x.dtype, old.place)
    build.pin(old, strides)
    build.pin(new, strides)
    return new, old


@dataclass(frozen=True)
class _Window:
    """A mutated argument: a view of one of the operator's bases, in eager's layout."""

    base: int
    shape: At
    strides: At
    offset: Index
    source: Source  # the same as an index map
    whole: bool = False


def _window(build: Builder, bases: Sequence[Tensor], arguments: dict[str, Any], prefix: str) -> _Window | None:
    """Takes out of `arguments` the entries by which functionalization describes one view."""
    fields = ("base_index", "alias", "size", "stride", "storage_offset", "slice_dim", "slice_start", "slice_end")
    number, _, shape, strides, offset, dim, start, end = (arguments.pop(f"{prefix}_{name}", None) for name in fields)
    if number is None:
        return None
    base = bases[number]
    assert base.strides is not None
    if shape is None and dim is None:
        return _Window(number, base.shape, base.strides, 0, lambda at: at, whole=True)
    if dim is not None:  # its ends, like an offset, count from the start of the storage
        shape, strides, offset = (
            with_item(base.shape, dim, normal(end - start)),
            base.strides,
            start * base.strides[dim],
        )
    eager = build.node.kwargs["_all_bases"][number].meta["val"]  # type: ignore[index,union-attr]
    offset = normal(offset - build.index(eager.storage_offset()))
    source = addressing(base.shape, base.strides, strides, offset) or _between_gaps(base, strides, offset)
    return _Window(number, tuple(shape), tuple(strides), offset, source)


def _between_gaps(base: Tensor, strides: At, offset: Index) -> Source:
    """The index map of a view that shows only elements of `base`, whose own strides leave gaps."""

    def source(at: At) -> list[Index]:
        assert base.strides is not None
        rest, index = offset + linearise(at, strides), list[Index]([0] * base.ndim)
        for dim in (dim for dim in base.order if base.shape[dim] != 1):
            index[dim], rest = floordiv(rest, base.strides[dim]), mod(rest, base.strides[dim])
        return index

    return source


@lowers(higher_order.auto_functionalized_v2)
def mutating_operator(build: Builder, operator: Any, _all_bases: Sequence[Tensor] = (), **arguments: Any) -> Any:
    if not isinstance(operator, torch_private.OpOverload) or not _all_bases:
        return NotImplemented
    build.origin = Origin(operator.overloadpacket.__name__, build.origin.line)
    contiguous = calls.layout_of(build, operator) is Layout.needs_contiguous_strides
    in_place: dict[int, tuple[Buffer, Buffer]] = {}
    copied: dict[_Window, tuple[Buffer, Buffer]] = {}  # views that the operator cannot take as they lie

    def operand(prefix: str) -> Buffer | View | None:
        window = _window(build, _all_bases, arguments, prefix)
        if window is None:
            return None
        base = _all_bases[window.base]
        if contiguous and not same_addresses(window.shape, window.strides, dense_strides(window.shape)):
            copied[window] = _mutable(build, base if window.whole else base.reindex(window.shape, window.source), None)
            return copied[window][0]
        if window.base not in in_place:
            in_place[window.base] = _mutable(build, base, base.strides)
        new = in_place[window.base][0]
        return new if window.whole else View(new, window.shape, window.strides, window.offset)

    for name in (each.name for each in operator._schema.arguments if each.is_write):
        if f"_{name}_length" not in arguments:
            arguments[name] = operand(f"_{name}")
        elif (length := arguments.pop(f"_{name}_length")) is not None:
            arguments[name] = [operand(f"_{name}_{n}") for n in range(length)]
        else:
            arguments[name] = None
    count = len(build.result) - len(_all_bases)
    expected, bases = build.result[:count], [*in_place.values(), *copied.values()]
    results = calls.call_operator(
        build, operator, (), arguments, result=expected[0] if count == 1 else expected, bases=bases, pure=True
    )
    after = [Tensor.of(in_place[n][0]) if n in in_place else base for n, base in enumerate(_all_bases)]
    for window, (new, _) in copied.items():
        changed = Tensor.of(new)
        after[window.base] = changed if window.whole else scattered(build, after[window.base], changed, window.source)
    return *([results] if count == 1 else results), *after


@lowers(higher_order.with_effects)
def with_effects(build: Builder, token: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Impure calls keep their order, so the token has nothing left to do. AOTAutograd passes None for it."""
    if not isinstance(operator, torch_private.OpOverload):
        return NotImplemented
    several = len(operator._schema.returns) > 1
    expected = build.result[1:] if several else build.result[1]
    results = calls.call_operator(build, operator, args, kwargs, result=expected, pure=False)
    return None, *(results if several else [results])


@lowers(torch_private.triton_kernel_call)
def triton_kernel(
    build: Builder,
    *,
    kernel_idx: int,
    constant_args_idx: int,
    grid: Sequence[At],
    tma_descriptor_metadata: dict[str, Any],
    kwargs: dict[str, Any],
    tensors_to_clone: Sequence[str],
    **_: Any,
) -> Any:
    from millihenry.runtime.triton_private import user_kernels

    if tma_descriptor_metadata:
        return NotImplemented
    kernel, constants = torch_private.triton_kernel(kernel_idx, constant_args_idx)
    build.origin = Origin(user_kernels.name_of(kernel), build.origin.line)
    layout = build.settings.triton_kernel_layout
    changes = {name: _changed(build, name, kwargs[name], layout) for name in tensors_to_clone}
    operands = [
        changes[name][1] if name in changes else calls.constrained(build, x, layout) for name, x in kwargs.items()
    ]
    launch = functools.partial(user_kernels.launch_users_kernel, kernel, constants, tuple(kwargs))
    build.call(launch, grid, *operands, result=None, bases=[base for base, _, _ in changes.values()])
    return {name: changes[name][2] if name in changes else kwargs[name] for name in build.result}


def _changed(build: Builder, name: str, x: Tensor, layout: Layout) -> tuple[tuple[Buffer, Buffer], Operand, Tensor]:
    """For an argument that a kernel writes to: the entry of `Call.bases`, the operand, and the new value."""
    assert x.buffer is not None and x.strides is not None
    strides = dense_strides(x.shape) if layout is Layout.needs_contiguous_strides else x.strides
    picks = [user for user in build.node.users if user.args[1] == name]
    if not x.whole and len(picks) == 1 and same_addresses(x.shape, x.strides, strides):
        whole = written_back(build.node.kwargs["kwargs"][name], picks[0])  # type: ignore[index,call-overload,arg-type]
        if whole is not None and 0 not in x.shape:  # the kernel can write straight into the view's base
            new, old = _mutable(build, Tensor.of(x.buffer), build.eager[x.buffer])
            build.foreseen[whole] = after = Tensor.of(new)
            view = after.reindex(x.shape, lambda at: x[at].index)  # type: ignore[attr-defined]
            return (new, old), View(new, x.shape, strides, build.offset(x)), view
    new, old = _mutable(build, x, strides)
    return (new, old), new, Tensor.of(new)


@lowers(higher_order.invoke_subgraph)
def nested_region(build: Builder, subgraph: Subgraph, identifier: str, *args: Any) -> Any:
    return subgraph.splice(args)
