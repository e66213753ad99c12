"""Joins a forward and its backward as AOTAutograd would, at less host time a call, and with no need to trace them.

Only the plain case is covered: static sizes, and no mutation, aliasing or tensor subclass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph

from millihenry.compiler.frontend import torch_private
from millihenry.runtime.cuda_graphs import Runner
from millihenry.runtime.layouts import conform


@dataclass(frozen=True)
class AutogradWrapper:
    strides: Sequence[Sequence[int] | None]  # for each output, those that its gradient must have, if it has one
    unused: Sequence[int]  # the inputs that get no gradient
    deterministic: bool

    @classmethod
    def of(
        cls, differentiable: list[bool], inputs: int, forward: Graph, backward: Graph | None
    ) -> AutogradWrapper | None:
        """None unless the graphs take and give just what `join` expects."""
        (given, results), deterministic = _ends(forward), torch.are_deterministic_algorithms_enabled()
        if len(given) != inputs:
            return None
        if backward is None:
            return cls([], [], deterministic) if len(results) == len(differentiable) else None
        saved, (taken, gradients) = results[len(differentiable) :], _ends(backward)
        if (
            [node.name for node in taken[: len(saved)]] != [node.name for node in saved]
            or (len(taken), len(gradients)) != (len(saved) + sum(differentiable), inputs)
            or not all(isinstance(node.meta["val"], torch.Tensor) for node in taken)
        ):
            return None
        strides = (node.meta["val"].stride() for node in taken[len(saved) :])
        unused = [n for n, gradient in enumerate(gradients) if gradient is None]
        return cls([next(strides) if each else None for each in differentiable], unused, deterministic)

    def join(self, run_forward: Runner, run_backward: Runner | None = None) -> Callable[..., Any]:
        if run_backward is None:
            return lambda *args: run_forward(list(args))
        count, backward = len(self.strides), run_backward

        class CompiledFunction(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
                results = run_forward(list(args))
                # A view of an output would keep its own graph alive.
                ctx.save_for_backward(*(x.detach() if x._is_view() else x for x in results[count:]))
                ctx.mark_non_differentiable(*(results[n] for n in range(count) if self.strides[n] is None))
                ctx.set_materialize_grads(False)
                return tuple(results[:count])

            @staticmethod
            @torch.compiler.disable
            def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
                if not self.deterministic and torch.are_deterministic_algorithms_enabled():
                    raise RuntimeError(
                        "torch.use_deterministic_algorithms(True) was called between a compiled forward and its "
                        "backward, which was compiled without it: call it before the forward"
                    )
                pairs = zip(gradients, self.strides, strict=True)
                args = [*ctx.saved_tensors, *(_tangent(x, strides) for x, strides in pairs if strides is not None)]
                ctx.maybe_clear_saved_tensors()  # so that the backward can free each after its last use
                return backward(args)

        def call(*args: torch.Tensor) -> Any:
            inputs = list(args)
            for n in self.unused:
                inputs[n] = args[n].detach() if args[n].requires_grad else args[n]
            with torch.enable_grad():
                return CompiledFunction.apply(*inputs)

        return call


def _tangent(x: Any, strides: Sequence[int]) -> torch.Tensor | None:
    if x is None:
        return None
    if hasattr(x, "__coerce_same_metadata_as_tangent__"):  # such as the result of a collective that is in flight
        x = x.__coerce_same_metadata_as_tangent__(None, torch.Tensor)
    if torch_private.is_wrapper_subclass(x) or torch_private.active_transforms():
        raise RuntimeError(
            "a compiled backward takes plain tensors: call vmap, or use the subclass, inside the function"
        )
    return conform(x if x.layout == torch.strided else x.to_dense(), tuple(strides))


def _ends(graph: Graph) -> tuple[list[Any], Any]:
    return graph.find_nodes(op="placeholder"), graph.output_node().args[0]
