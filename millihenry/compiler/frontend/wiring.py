"""Joins a forward and its backward as AOTAutograd would, at less host time a call, and with no need to trace them.

Only the plain case is covered: static sizes, and no mutation, aliasing or tensor subclass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from millihenry.compiler.frontend.handover import Handover
from millihenry.compiler.frontend.traced import Traced
from millihenry.runtime.layouts import conform
from millihenry.runtime.replay import Runner


@dataclass(frozen=True)
class Wiring:
    tangents: Sequence[Sequence[int] | None]  # for each output, the strides that its gradient must have, if it has one
    unused: Sequence[int]  # the inputs that get no gradient
    donated: Sequence[int]
    saved: int

    @classmethod
    def of(cls, differentiable: list[bool], inputs: int, forward: Traced, backward: Traced | None) -> Wiring | None:
        """None unless the graphs take and give just what `join` expects."""
        given, results = _ends(forward)
        if len(given) != inputs or len(results) != len(differentiable) + forward.saved:
            return None
        if backward is None:
            return cls([], [], [], 0)
        saved, (taken, gradients) = results[len(differentiable) :], _ends(backward)
        if (
            [node.name for node in taken[: len(saved)]] != [node.name for node in saved]
            or (len(taken), len(gradients)) != (len(saved) + sum(differentiable), inputs)
            or not all(isinstance(node.meta["val"], torch.Tensor) for node in taken)
        ):
            return None
        strides = (node.meta["val"].stride() for node in taken[len(saved) :])
        unused = [n for n, gradient in enumerate(gradients) if gradient is None]
        return cls(
            [next(strides) if each else None for each in differentiable], unused, backward.donated, forward.saved
        )

    def join(self, forward: Runner, backward: Runner | None = None) -> Callable[..., Any]:
        if backward is None:
            return lambda *args: forward(list(args))
        count, handover = len(self.tangents), Handover()
        run_forward, run_backward = handover.giving(forward, self.saved), handover.taking(backward, self.donated)

        class CompiledFunction(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *args: torch.Tensor) -> tuple[torch.Tensor, ...]:
                results = run_forward(list(args))
                # A view of an output would keep its own graph alive.
                ctx.save_for_backward(*(x.detach() if x._is_view() else x for x in results[count:]))
                ctx.mark_non_differentiable(*(results[n] for n in range(count) if self.tangents[n] is None))
                return tuple(results[:count])

            @staticmethod
            @torch.compiler.disable
            def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
                pairs = zip(gradients, self.tangents, strict=True)
                args = [
                    *ctx.saved_tensors,
                    *(conform(x, tuple(strides)) for x, strides in pairs if strides is not None),
                ]
                ctx.maybe_clear_saved_tensors()  # so that the backward can free each after its last use
                if torch.is_grad_enabled() and any(x.requires_grad for x in args):
                    return _Final.apply(run_backward, *args)
                return run_backward(args)

        def call(*args: torch.Tensor) -> Any:
            inputs = list(args)
            for n in self.unused:
                inputs[n] = args[n].detach() if args[n].requires_grad else args[n]
            with torch.enable_grad():
                return CompiledFunction.apply(*inputs)

        return call


class _Final(torch.autograd.Function):
    """A backward whose own backward is an error."""

    @staticmethod
    def forward(ctx: Any, backward: Runner, *args: torch.Tensor) -> Any:
        return backward(list(args))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("torch.compile does not support double backward")


def _ends(graph: Traced) -> tuple[list[Any], Any]:
    return graph.module.graph.find_nodes(op="placeholder"), graph.module.graph.output_node().args[0]
