"""Runs a forward and its backward so that autograd, and the hooks on it, see what they would in eager."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.autograd import partition_private
from millihenry.compiler.frontend.autograd.absent_tangents import without_tangents
from millihenry.compiler.frontend.fx.storage import DONATED, owner
from millihenry.compiler.frontend.lowered import Compile, Lowered
from millihenry.ir.program import Program
from millihenry.runtime.cuda_graphs import Runner
from millihenry.runtime.layouts import conform, with_own_storage
from millihenry.runtime.torch_private import has_saved_tensor_hooks


@dataclass(frozen=True)
class Aliases:
    """The results of a forward that lie in the storage of an earlier result, or are saved views of an input.

    Each shares that tensor's version counter, as a view does in eager, so that autograd notices a write to either.
    """

    of_results: Sequence[Sequence[int]]  # pairs of positions: the alias, and its source
    of_inputs: Sequence[Sequence[int]]

    @staticmethod
    def of(graph: Graph, saved: int) -> Aliases:
        inputs = {node: n for n, node in enumerate(graph.find_nodes(op="placeholder"))}
        outputs: Any = graph.output_node().args[0]
        visible, first, of_results, of_inputs = len(outputs) - saved, dict[Node, int](), [], []
        for n, node in enumerate(outputs):
            if not isinstance(node, Node) or not isinstance(node.meta.get("val"), torch.Tensor) or node in inputs:
                continue
            if (base := owner(node)) in inputs:  # AOTAutograd itself makes the views that the caller gets
                of_inputs += [(n, inputs[base])] * (n >= visible)
            elif (source := first.setdefault(base, n)) < min(n, visible):
                of_results += [(n, source)] * (n >= visible or outputs[source] is not node)
        return Aliases(of_results, of_inputs)

    def tied(self, forward: Runner) -> Runner:
        def run(args: list[Any]) -> Any:
            sources = [(n, args[position]) for n, position in self.of_inputs]
            results = list(forward(args))
            for n, source in (*sources, *((n, results[position]) for n, position in self.of_results)):
                if not (source.is_inference() or results[n].is_inference()):
                    alias = source.detach()
                    alias.data = results[n]
                    results[n] = alias
            return results

        return run if self.of_results or self.of_inputs else forward


@dataclass(frozen=True)
class Tangents:
    """Where a backward takes its gradients and the saved tensors that it may write over, by position."""

    positions: Sequence[int]
    sources: Sequence[Sequence[int]]  # for each result, the tangents that it depends on
    donated: Sequence[int]

    @staticmethod
    def of(graph: Graph) -> Tangents:
        inputs = graph.find_nodes(op="placeholder")
        found = {node: frozenset([n]) for n, node in enumerate(inputs) if partition_private.is_tangent(node)}
        positions = [n for n, node in enumerate(inputs) if node in found and "token" not in node.name]
        for node in graph.nodes:
            found.setdefault(node, frozenset().union(*map(found.__getitem__, node.all_input_nodes)))
        results: Any = graph.output_node().args[0]
        sources = [sorted(found[node]) if isinstance(node, Node) else [] for node in results]
        return Tangents(positions, sources, [n for n, node in enumerate(inputs) if DONATED in node.meta])


class SavedTensors:
    """A backward is compiled when it is first needed, and again for each set of outputs that get no gradient."""

    def __init__(self, compile: Compile) -> None:
        self.compile, self.saved, self.lock = compile, 0, threading.Lock()
        # Hooks on saved tensors may bring them back otherwise, or go on reading them on another stream.
        self.layouts: dict[Hashable, list[tuple[torch.dtype, tuple[int, ...]]]] = {}  # by the sizes of a hooked call

    def forward(self, lowered: Lowered, aliases: Aliases) -> Runner:
        forward, self.saved = aliases.tied(self.compile(lowered)), lowered.saved

        def run(args: list[Any]) -> Any:
            results = forward(args)
            if has_saved_tensor_hooks():
                tensors, sizes = _sorted_out(results[-self.saved :])
                self.layouts[sizes] = [(x.dtype, x.stride()) for x in tensors.values()]
            return results

        return run if self.saved else forward

    def backward(self, lowered: Lowered, tangents: Tangents) -> Runner:
        @functools.cache
        def variant(absent: tuple[int, ...], donates: bool) -> Runner:
            wanted = lowered if donates else lowered.changed(_without_donations)
            if absent:
                present = [n for n in tangents.positions if n not in absent]
                unreached = [n for n, sources in enumerate(tangents.sources) if sources and {*sources} <= {*absent}]
                wanted = wanted.changed(without_tangents, present, absent, unreached, lowered.device)
            with self.lock:
                return self.compile(wanted)

        def run(args: list[Any]) -> Any:
            if torch.is_grad_enabled():
                return _Final.apply(run, torch.empty(0, requires_grad=True), *args)
            absent = tuple(n for n in tangents.positions if args[n] is None)
            for n in tangents.positions:
                args[n] = args[n] if args[n] is None else _in_memory(args[n])
            if self.layouts:
                self._restore_layouts(args)
            elif tangents.donated and torch_private.keeps_graph():
                for n in tangents.donated:
                    args[n] = with_own_storage(args[n])
            for n in reversed(absent):
                del args[n]
            return variant(absent, not (self.layouts and tangents.donated))(args)

        return run

    def _restore_layouts(self, args: list[Any]) -> None:
        tensors, sizes = _sorted_out(args[: self.saved])
        for (n, x), (dtype, strides) in zip(tensors.items(), self.layouts.get(sizes, ()), strict=False):
            args[n] = conform(x.to(dtype), strides)


class _Final(torch.autograd.Function):
    """A backward whose own backward is an error, even if nothing that was saved for it requires a gradient."""

    @staticmethod
    def forward(ctx: Any, backward: Runner, requires_grad: torch.Tensor, *args: torch.Tensor) -> Any:
        return backward(list(args))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError("torch.compile does not support double backward")


def _without_donations(program: Program) -> Program:
    return dataclasses.replace(program, donated=frozenset())


def _in_memory(x: torch.Tensor) -> torch.Tensor:
    """Autograd may negate or conjugate a gradient by a flag alone, or give one of zeros that has no memory."""
    if x.is_neg() or x.is_conj() or x._is_zerotensor():
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)
    return x


def _sorted_out(saved: Sequence[Any]) -> tuple[dict[int, torch.Tensor], Hashable]:
    """The tensors by position, and all the sizes. A forward gives its numbers last, and a backward takes them first."""
    tensors = {n: x for n, x in enumerate(saved) if isinstance(x, torch.Tensor) and x.layout == torch.strided}
    return tensors, (*(x.shape for x in tensors.values()), *(x for x in saved if isinstance(x, int)))
