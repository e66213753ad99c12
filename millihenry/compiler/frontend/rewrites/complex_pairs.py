"""Computes complex arithmetic on real and imaginary parts, which are ordinary tensors, so that it fuses.

A complex result is put together again only for what needs it whole, such as an output or an FFT.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from millihenry.compiler.frontend.fx.editing import added, traced
from millihenry.compiler.frontend.fx.storage import device_of, is_alias

aten = torch.ops.aten

Pair: TypeAlias = tuple[Tensor, Tensor]
_COMPLEX = (torch.complex64, torch.complex128)


def _multiply(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    return a * c - b * d, a * d + b * c


def _add(a: Tensor, b: Tensor, c: Tensor, d: Tensor, *alpha: Tensor) -> Pair:
    c, d = _multiply(c, d, *alpha) if alpha else (c, d)
    return a + c, b + d


def _divide(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> Pair:
    """Smith's method, as in eager: squaring the divisor could overflow."""
    is_wide, is_zero = c.abs() >= d.abs(), (c == 0) & (d == 0)
    large, small, first, second = (torch.where(is_wide, x, y) for x, y in ((c, d), (d, c), (a, b), (b, a)))
    ratio = torch.where(is_zero, 0, small / large)
    scale = 1 / (large + small * ratio)
    turned = (second - first * ratio) * scale
    return (first + second * ratio) * scale, torch.where(is_wide, turned, -turned)


def _exp(a: Tensor, b: Tensor) -> Pair:
    """The modulus may overflow where a part would not. Eager avoids that only on a CPU."""
    first, second = (a.exp(), 1) if a.is_cuda else ((a / 2).exp(),) * 2
    return first * b.cos() * second, torch.where(b == 0, b, first * b.sin() * second)


def _sign(a: Tensor, b: Tensor) -> Pair:
    modulus = torch.hypot(a, b)
    return torch.where(modulus == 0, 0, a / modulus), torch.where(modulus == 0, 0, b / modulus)


def _named(table: dict[str, Any]) -> dict[Any, Any]:
    names = ((name.split("."), rule) for words, rule in table.items() for name in words.split())
    return {getattr(getattr(aten, packet), overload): rule for (packet, overload), rule in names}


# Of the two parts of each operand. They give two parts, or one real result.
_ARITHMETIC: dict[Any, Callable[..., Any]] = _named(
    {
        "add.Tensor add.Scalar": _add,
        "sub.Tensor sub.Scalar": lambda a, b, c, d, *alpha: _add(a, b, -c, -d, *alpha),
        "rsub.Tensor rsub.Scalar": lambda a, b, c, d, *alpha: _add(c, d, -a, -b, *alpha),
        "mul.Tensor mul.Scalar": _multiply,
        "div.Tensor div.Scalar": _divide,
        "reciprocal.default": lambda a, b: _divide(torch.ones_like(a), torch.zeros_like(a), a, b),
        "neg.default": lambda a, b: (-a, -b),
        "_conj.default conj_physical.default _conj_physical.default": lambda a, b: (a.clone(), -b),
        "exp.default": _exp,
        "sgn.default": _sign,
        "abs.default": torch.hypot,
        "angle.default": lambda a, b: torch.atan2(b, a),
        "eq.Tensor eq.Scalar": lambda a, b, c, d: (a == c) & (b == d),
        "ne.Tensor ne.Scalar": lambda a, b, c, d: (a != c) | (b != d),
        "complex.default": lambda a, _, b, __: torch.broadcast_tensors(a.clone(), b.clone()),
        "polar.default": lambda modulus, _, angle, __: (modulus * angle.cos(), modulus * angle.sin()),
    }
)
# These treat each part alike. With the positions of the arguments that have parts.
_LINEAR: dict[Any, tuple[int, ...]] = _named(
    {
        """alias.default detach.default clone.default view.default _unsafe_view.default expand.default permute.default
        t.default transpose.int unsqueeze.default squeeze.dim squeeze.dims slice.Tensor select.int flip.default
        slice_backward.default select_backward.default index.Tensor index_select.default sum.default sum.dim_IntList
        mean.default mean.dim cat.default zeros_like.default new_zeros.default""": (0,),
        "zeros.default": (),
        "where.self": (1, 2),
    }
)


def split_complex(module: GraphModule) -> None:
    graph = module.graph
    touched = [node for node in graph.nodes if any(map(_is_complex, (node, *node.all_input_nodes)))]
    if not touched:
        return
    splitter, old, device = _Splitter(), set(graph.nodes), device_of(graph)
    for node in touched:
        if _is_plain(node) and node.meta["val"].device == device:
            splitter.visit(node)
    for node in reversed(graph.nodes):
        if not node.users and (node in splitter.spare or node not in old):
            graph.erase_node(node)


def _is_complex(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, Tensor) and value.dtype in _COMPLEX


def _is_plain(operand: Any) -> bool:
    """Whether it has parts: a number, or a dense tensor that is not negated by a flag."""
    if not isinstance(operand, Node):
        return isinstance(operand, int | float | complex)
    x = operand.meta.get("val")
    return isinstance(x, Tensor) and x.layout == torch.strided and not x.is_neg() and x.dtype != torch.complex32


class _Splitter:
    """Visits nodes in order. A view stays in the graph beside its parts, for whatever needs its storage."""

    def __init__(self) -> None:
        self.pairs: dict[Node, tuple[Node, Node]] = {}
        self.spare: set[Node] = set()  # to be erased if nothing comes to use them

    def visit(self, node: Any) -> None:
        if node.op != "call_function" or node.meta.get("unbacked_bindings"):
            return
        if (result := self._computed(node)) is None:
            return
        self.spare.add(node)
        if isinstance(result, Node):
            node.replace_all_uses_with(_laid_out_as(node, result, node.meta["val"]))
        elif is_alias(node):
            self.pairs[node] = tuple(result)
        else:
            self._replace(node, *result)

    def _replace(self, node: Node, real: Node, imaginary: Node) -> None:
        value = node.meta["val"]
        both = _laid_out_as(node, traced(node, _interleaved, real, imaginary), torch.view_as_real(value))
        whole = added(node, aten.view_as_complex.default, both)
        whole.meta["val"], self.pairs[whole] = value, (real, imaginary)
        for user in list(node.users):
            if user.target is aten.view_as_real.default:
                user.replace_all_uses_with(both)
                self.spare.add(user)
        node.replace_all_uses_with(whole)

    def _computed(self, node: Any) -> Any:
        """The nodes for its parts, or for its real result. None if there is no rule for it."""
        target, args, value = node.target, node.args, node.meta["val"]
        if target is aten.view_as_complex.default:
            return _selected(node, args[0]) if _is_plain(args[0]) else None
        if target is aten.scalar_tensor.default and _is_plain(args[0]) and not isinstance(args[0], Node):
            number, how = complex(args[0]), {"dtype": value.dtype.to_real(), "device": value.device}
            return [added(node, target, part, **how) for part in (number.real, number.imag)]
        if target is aten._to_copy.default and _is_plain(args[0]) and args[0].meta["val"].device == value.device:
            if not (value.is_complex() or value.is_floating_point()):
                return None
            parts = self._parts(node, args[0], value.dtype.to_real())
            return parts if value.is_complex() else parts[0]
        if target is aten.pow.Tensor_Scalar and args[1] == 2:
            target, args = aten.mul.Tensor, (args[0], args[0])
        if target in _ARITHMETIC and all(map(_is_plain, args := (*args, *node.kwargs.values()))):
            given = (each.meta["val"] if isinstance(each, Node) else each for each in args)
            dtype = value.dtype if value.is_complex() else torch.result_type(*[*given, 0][:2])
            flat = [part for each in args for part in self._parts(node, each, dtype.to_real())]
            return traced(node, _ARITHMETIC[target], *flat)
        if target in _LINEAR and value.is_complex():
            return self._each_part(node, _LINEAR[target])
        return None

    def _each_part(self, node: Any, positions: tuple[int, ...]) -> list[Node] | None:
        operands = [x for n in positions for x in (node.args[n] if isinstance(node.args[n], list) else [node.args[n]])]
        if not all(map(_is_plain, operands)):
            return None
        dtype = node.meta["val"].dtype.to_real()
        parts = {x: self._parts(node, x, dtype) for x in operands}
        kwargs = node.kwargs | ({"dtype": dtype} if node.kwargs.get("dtype") else {})
        if node.target in (aten.view.default, aten._unsafe_view.default):  # a part need not have the whole's strides
            dense = functools.partial(added, node, aten.clone.default, memory_format=torch.contiguous_format)
            parts = {x: (dense(real), dense(imaginary)) for x, (real, imaginary) in parts.items()}

        def part(which: int) -> Node:
            swapped = functools.partial(torch.fx.map_arg, fn=lambda x: parts[x][which])
            args = (swapped(each) if n in positions else each for n, each in enumerate(node.args))
            return added(node, node.target, *args, **kwargs)

        return [part(0), part(1)]

    def _parts(self, user: Node, operand: Any, dtype: torch.dtype) -> tuple[Node, Node]:
        if not isinstance(operand, Node):
            make = functools.partial(
                added, user, aten.scalar_tensor.default, dtype=dtype, device=user.meta["val"].device
            )
            return make(complex(operand).real), make(complex(operand).imag)
        if not _is_complex(operand):
            return traced(user, lambda x: (x.to(dtype, copy=True), torch.zeros_like(x, dtype=dtype)), operand)
        if operand not in self.pairs:
            is_flagged = operand.meta["val"].is_conj()
            stored = added(user, aten._conj.default, operand) if is_flagged else operand
            real, imaginary = _selected(user, added(user, aten.view_as_real.default, stored))
            self.pairs[operand] = real, added(user, aten.neg.default, imaginary) if is_flagged else imaginary
        real, imaginary = (
            x if x.meta["val"].dtype == dtype else added(user, aten._to_copy.default, x, dtype=dtype)
            for x in self.pairs[operand]
        )
        return real, imaginary


def _selected(user: Node, both: Node) -> tuple[Node, Node]:
    return added(user, aten.select.int, both, -1, 0), added(user, aten.select.int, both, -1, 1)


def _interleaved(real: Tensor, imaginary: Tensor) -> Tensor:
    """Unlike `stack`, it lets the two parts share their loads."""
    return torch.where(torch.arange(2, device=real.device) == 0, real[..., None], imaginary[..., None])


def _laid_out_as(user: Node, x: Node, value: Tensor) -> Node:
    """A copy with eager's strides, which lowering takes from the node's value."""
    copy = added(user, aten.clone.default, x)
    copy.meta["val"] = value
    return copy
