"""Puts our own forms in place of the scans and loops in Dynamo's graph, before AOTAutograd would use PyTorch's.

PyTorch's gradient of `associative_scan` takes quadratic memory and drops the terms that couple leaves. That of
`cumprod`, when traced, is unrolled along the dimension and takes quadratic time, and that of `cumsum` cannot be traced
for a data-dependent size. That of `while_loop` takes one step where the loop took none. PyTorch's generic scan is
unrolled, and interleaves each level by copies.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true, sym_eq

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.fx.storage import modules_in
from millihenry.compiler.frontend.scans.pointwise import scan_leaves
from millihenry.compiler.frontend.scans.tree import Step, interleave
from millihenry.compiler.frontend.torch_private import pytree

aten = torch.ops.aten


def associative_scan(step: Step, xs: Sequence[Tensor], additional_inputs: Sequence[Any]) -> tuple[Tensor, ...]:
    return tuple(scan_leaves(step, xs, additional_inputs))


def cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if not (input.requires_grad and input.ndim) or torch_private.is_wrapper_subclass(input):
        return torch.cumprod(input, dim, dtype=dtype)
    dtype = dtype or input.dtype
    factors = input.to(dtype).to(torch.promote_types(dtype, torch.float32)).movedim(dim, 0)
    (products,) = scan_leaves(lambda earlier, later: [earlier * later], [factors], ())
    return products.movedim(0, dim).to(dtype).contiguous()


class _Cumsum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> Tensor:
        ctx.dim = dim
        return x.cumsum(dim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.flip(ctx.dim).cumsum(ctx.dim).flip(ctx.dim), None


def cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    if input.requires_grad and has_free_unbacked_symbols(input):
        return _Cumsum.apply(input.to(dtype or input.dtype), dim)
    return torch.cumsum(input, dim, dtype=dtype)


def while_loop(test: Any, body: Any, state: Any, extras: Any) -> tuple[Any, ...]:
    results = list(torch_private.while_loop(test, body, state, extras))
    for slot, result in enumerate(results):
        if isinstance(result, Tensor) and result.requires_grad:
            (ran,) = pytree.tree_leaves(test(*state, *extras))
            results[slot] = torch.where(torch.as_tensor(ran), result, state[slot])
    return tuple(results)


_OURS: dict[Any, Any] = {torch_private.associative_scan: associative_scan, torch_private.while_loop: while_loop} | {
    spelling: ours
    for name, ours in [("cumprod", cumprod), ("cumsum", cumsum)]
    for spelling in (
        name,
        getattr(torch, name),
        getattr(Tensor, name),
        getattr(aten, name),
        getattr(aten, name).default,
    )
}


def replace_scans(root: GraphModule) -> None:
    for module in modules_in(root):
        changed = False
        for node in module.graph.nodes:
            if node.op in ("call_function", "call_method") and node.target in _OURS:
                if node.kwargs.keys() <= {"input", "dim", "dtype"}:
                    node.op, node.target, changed = "call_function", _OURS[node.target], True
            elif (operands := _interleaved(node)) is not None:
                node.target, node.args, node.kwargs, changed = interleave, operands, {}, True
        if changed:
            module.recompile()


def _interleaved(node: Node) -> tuple[Node, Node, Node] | None:
    """`(x, odds, evens)` for `stack([cat([x[:1], evens]), odds], 1).flatten(0, 1)`, perhaps padded and cut again."""

    def is_call(node: Any, target: Any, *args: Any, **kwargs: Any) -> bool:
        return isinstance(node, Node) and node.target is target and (node.args[1:], node.kwargs) == (args, kwargs)

    is_cut = node.target is aten.slice and node.args[1:3] == (0, 0) and len(node.args) == 4
    flat: Any = node.args[0] if is_cut else node
    if not is_call(flat, torch.flatten, start_dim=0, end_dim=1) or not is_call(flat.args[0], torch.stack, dim=1):
        return None
    joined, odds, *others = flat.args[0].args[0]
    if others or not is_call(joined, torch.cat, dim=0) or len(joined.args[0]) != 2:
        return None
    first, evens = joined.args[0]
    if not is_call(first, aten.slice, 0, 0, 1):
        return None
    one_more = [0] * (2 * odds.meta["example_value"].ndim - 1) + [1]
    if is_cut and getattr(odds.target, "__name__", "") == "pad" and odds.args[1:] == (one_more, "constant", None):
        odds = odds.args[0]
    x = first.args[0]
    examples = [each.meta["example_value"] for each in (node, x, odds, evens)]
    shape = examples[0].shape
    lengths = shape[0], shape[0], shape[0] // 2, (shape[0] - 1) // 2
    fits = all(
        y.dtype == examples[0].dtype and statically_known_true(sym_eq(tuple(y.shape), (length, *shape[1:])))
        for y, length in zip(examples, lengths, strict=True)
    )
    return (x, odds, evens) if fits else None
