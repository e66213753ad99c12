"""Operators that the host calls: those of libraries, of users, and those that have no lowering."""

import re
from dataclasses import replace
from typing import Any

import torch
from torch.fx.node import map_aggregate

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.storage import is_used, is_view
from millihenry.compiler.frontend.lower.builder import Builder, Role
from millihenry.compiler.frontend.lower.settings import Layout
from millihenry.compiler.frontend.lower.tensor import Meta, Tensor
from millihenry.compiler.frontend.torch_private import pytree
from millihenry.ir.index.arithmetic import dense_strides
from millihenry.ir.program import Origin
from millihenry.runtime import host

# Left to cuBLAS, cuDNN, cuSOLVER, cuFFT and the attention kernels by design.
_LIBRARY = re.compile(
    r"""(add|b|baddb|addb|_int_|_scaled_|_grouped_|_scaled_grouped_)?mm(_v2)? | (add)?mv | v?dot | _trilinear
    | .*conv(olution|_tbc|_depthwise|_transpose|[23]d).* | .*attention.* | .*_rnn.* | _fft_.*
    | _?linalg_(?!vector_norm|cross).* | .*cholesky.* | lu_unpack | triangular_solve | geqrf | ormqr""",
    re.VERBOSE,
)
_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional", "c10d", "_dtensor")
_BUILT_IN = ("aten", "prims", "prim")


class FallbackError(RuntimeError):
    """An operator has no lowering, and the settings forbid running it through ATen."""


def refuse_fallback(build: Builder, name: str) -> None:
    if build.settings.fallback == "error":
        where = f"\n  at {build.origin.line}" if build.origin.line else ""
        raise FallbackError(
            f'millihenry has no lowering for {name} with these arguments, and the option fallback is "error": '
            f'set it to "allow" to have PyTorch run this operator{where}'
        )


def is_library(operator: Any) -> bool:
    return operator.namespace not in _BUILT_IN or bool(_LIBRARY.fullmatch(operator.overloadpacket.__name__))


def call_operator(build: Builder, operator: Any, args: Any, kwargs: Any, role: Role = "fallback", **how: Any) -> Any:
    """Calls a registered operator. `role` is for one that is neither a library's nor the user's."""
    schema, is_collective = operator._schema, operator.namespace in _COLLECTIVES
    if operator.namespace not in (*_BUILT_IN, *_COLLECTIVES):
        layout, role = layout_of(build, operator), "library"
        args, kwargs = map_aggregate((args, kwargs), lambda x: constrained(build, x, layout))
    elif is_collective and not schema.is_mutable:
        # They work on contiguous tensors, whatever their fake rules say, and a result in flight must not be copied.
        args, role = map_aggregate(args, lambda x: constrained(build, x, Layout.needs_contiguous_strides)), "library"
        results = how.get("result", build.result)
        how["result"] = map_aggregate(
            results, lambda x: replace(x, strides=dense_strides(x.shape)) if isinstance(x, Meta) else x
        )
    elif is_library(operator):
        role = "library"
    elif role == "fallback":
        refuse_fallback(build, str(operator))
    how.setdefault("result", _used_results(build))
    # A collective goes on using its arguments until it is waited for, and every rank must run them in one order.
    how.setdefault("pure", not (is_collective or schema.is_mutable or not schema.returns))
    how.setdefault("aliases", is_collective or is_view(operator) or any(r.alias_info for r in schema.returns))
    return build.call(operator, *args, role=role, keywords=dict(kwargs), **how)


def call_on_storage(build: Builder, operator: Any, args: Any, kwargs: Any) -> Any:
    """Calls an operator that may see all of its first argument's storage."""
    x, *others = args
    if operator is torch.ops.aten.as_strided_scatter.default:  # it refuses a strided tensor that requires a gradient
        x = build.call(torch.ops.aten.detach.default, build.alias(x), role="host", aliases=True)
    return call_operator(build, operator, (build.alias(x), *others), kwargs, "host", aliases=True)


def _used_results(build: Builder) -> Any:
    """Without those that nothing reads, which a library may leave undefined or shape as it likes."""
    node = build.node
    if not isinstance(build.result, tuple) or node.meta.get("unbacked_bindings"):
        return build.result
    return tuple(meta if is_used(node, slot) else None for slot, meta in enumerate(build.result))


def call_function(build: Builder, function: Any, args: Any, kwargs: Any) -> Any:
    """Calls Python's arithmetic on numbers."""
    name = f"{function.__module__.lstrip('_')}.{function.__name__}".replace("torch._sym_", "math.")
    try:
        host.operator(name)
    except (ValueError, LookupError):
        return build.call(function, *args, role="host", keywords=dict(kwargs))
    return build.call(name, *args, role="host", keywords=dict(kwargs))


def call_higher_order(build: Builder, operator: Any, args: Any, kwargs: Any) -> Any:
    """Has PyTorch run a higher-order operator and its subgraphs."""
    wrapped = next((each for each in args if isinstance(each, torch_private.OpOverload)), None)
    role: Role = "library" if wrapped is not None and is_library(wrapped) else "fallback"
    if wrapped is not None:
        build.origin = Origin(wrapped.overloadpacket.__name__, build.origin.line)
    if role == "fallback":
        refuse_fallback(build, str(wrapped or f"higher_order.{operator.name()}"))
    leaves, arguments = pytree.tree_flatten((args, kwargs))
    results, returned = pytree.tree_flatten(build.result)

    def run(*values: Any) -> list[Any]:
        positional, named = pytree.tree_unflatten(values, arguments)
        return pytree.tree_leaves(operator(*positional, **named))[: len(results)]  # later ones are unused

    leaves = [getattr(leaf, "module", leaf) for leaf in leaves]  # a subgraph runs as it is
    flat = build.call(run, *leaves, result=results, role=role, pure=False, aliases=True)
    return pytree.tree_unflatten(flat, returned)


def layout_of(build: Builder, operator: Any) -> Layout:
    """The strictest of the operator's own tags, or else the option."""
    tags = [layout for layout in Layout if getattr(torch.Tag, layout.name) in operator.tags]
    return tags[-1] if tags else build.settings.custom_op_layout


def constrained(build: Builder, x: Any, layout: Layout) -> Any:
    """An argument in the layout that its callee needs. Eager's strides are one way to have eager's order."""
    if not isinstance(x, Tensor):
        return x
    if layout is Layout.flexible_layout:
        return build.strided(x) or x
    return build.require(x, dense_strides(x.shape) if layout is Layout.needs_contiguous_strides else None)
