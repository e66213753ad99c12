"""From Dynamo's graph to a program for inference, or to a forward and a backward, through AOTAutograd."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_symbols

from millihenry.compiler.frontend import aot_private, decompositions, dynamo_private, torch_private
from millihenry.compiler.frontend.autograd.partition import split
from millihenry.compiler.frontend.autograd.saved_tensors import Aliases, SavedTensors, Tangents
from millihenry.compiler.frontend.autograd.wrapper import AutogradWrapper
from millihenry.compiler.frontend.eager import UntraceableError, eagerly, keeping_tangents, refuse_streams
from millihenry.compiler.frontend.fx.extents import overlaps_itself
from millihenry.compiler.frontend.fx.storage import return_views_of_inputs
from millihenry.compiler.frontend.lowered import Compile, Lowered
from millihenry.compiler.frontend.mutation import epilogue
from millihenry.compiler.frontend.mutation.overlaps import guard_overlaps
from millihenry.compiler.frontend.mutation.writes import Writes
from millihenry.compiler.frontend.stages import JOINT_REWRITES, REWRITES, Stages
from millihenry.runtime.cuda_graphs import Runner


@dataclass(frozen=True)
class Plain:
    """All that tracing gave, for a graph that needs none of AOTAutograd's work at each call."""

    wrapper: AutogradWrapper
    forward: Lowered
    aliases: Aliases
    backward: Lowered | None = None
    tangents: Tangents | None = None

    def joined(self, compile: Compile) -> Callable[..., Any]:
        saved_tensors = SavedTensors(compile)
        forward = saved_tensors.forward(self.forward, self.aliases)
        if self.backward is None or self.tangents is None:
            return self.wrapper.join(forward)
        return self.wrapper.join(forward, saved_tensors.backward(self.backward, self.tangents))


@dataclass(frozen=True)
class Captured:
    run: Callable[..., Any]  # in place of the module
    plain: Plain | None = None
    left_to_eager: str | None = None  # where and why


def capture(module: GraphModule, example_inputs: Sequence[Any], stages: Stages, compile: Compile) -> Captured:
    """Both programs are lowered now, under the flags that Dynamo guards. The backward is compiled when it is needed."""
    tracing = _Tracing(module, example_inputs, stages, compile)
    original = stages.original
    try:
        refuse_streams(module)
        run, plain = tracing.run()
    except UntraceableError as error:
        if stages.settings.fallback == "error" or stages.settings.batch_invariant:
            raise
        return Captured(eagerly(original), left_to_eager=error.reason)
    finally:
        dynamo_private.track_base_sizes()
    return Captured(keeping_tangents(run, original), plain)


def takes_plain_tensors(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether the graph is Dynamo's, takes no size or number, and neither takes nor gives a tensor subclass."""
    examples = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    if any(map(torch_private.is_wrapper_subclass, results)):
        return False
    is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs)
    return is_plain and all(isinstance(x, torch.Tensor) for x in examples)


def _may_have_overlapping_tangents(module: GraphModule) -> bool:
    """An output whose elements share memory, as those of `unfold` do, cannot lend its strides to its gradient."""
    ends = [
        *module.graph.find_nodes(op="placeholder"),
        *module.graph.output_node().all_input_nodes,
    ]
    values = (x for node in ends for x in torch_private.inner_tensors(node.meta.get("example_value")))
    return any(x.requires_grad and not has_free_symbols(x) and overlaps_itself(x) for x in values)


class _Tracing:
    """AOTAutograd calls the methods below with its graphs. Nothing is compiled until it has returned."""

    def __init__(self, module: GraphModule, inputs: Sequence[Any], stages: Stages, compile: Compile) -> None:
        self.module, self.inputs, self.stages, self.compile = module, inputs, stages, compile
        self.saved_tensors, self.writes = SavedTensors(compile), Writes()
        self.visible: int | None = None  # how many outputs the forward has beside those that it saves
        self.backward_graph: Any = None
        self.backward: tuple[Any, ...] = ()

    def run(self) -> tuple[Callable[..., Any], Plain | None]:
        module, writes = self.stages.rewritten(self.module, REWRITES), self.writes
        writes.watch(module)
        with writes.blamed(), self.stages.before_autograd():
            traced = aot_private.aot_compile(
                module,
                self.inputs,
                dense_tangents=_may_have_overlapping_tangents(module),
                fw_compiler=self.take_forward,
                bw_compiler=self.take_backward,
                inference_compiler=lambda graph, inputs: self.take_forward(self.rewritten(graph), inputs),
                partition_fn=self.partition,
                decompositions=decompositions.table(),
                keep_inference_input_mutations=True,
            )
        guard_overlaps(module, self.inputs, writes)
        epilogue.check_outputs(self.metadata, bool(writes.merged()))
        if plain := self.plain():
            return plain.joined(self.compile), plain
        if self.backward_graph is not None:
            aot_private.pass_absent_tangents(self.metadata)
        self.run_forward.append(self.saved_tensors.forward(*self.forward))
        return traced, None

    def plain(self) -> Plain | None:
        differentiable = aot_private.plain_outputs(self.metadata)
        if differentiable is None or not takes_plain_tensors(self.module, self.inputs):
            return None
        wrapper = AutogradWrapper.of(differentiable, len(self.inputs), self.forward_graph, self.backward_graph)
        is_whole = self.backward or self.backward_graph is None
        return Plain(wrapper, *self.forward, *self.backward) if wrapper and is_whole else None

    def rewritten(self, graph: GraphModule) -> GraphModule:
        return self.stages.rewritten(graph, [return_views_of_inputs, *JOINT_REWRITES])

    def partition(self, joint: GraphModule, _: Any, *, num_fwd_outputs: int, **given: Any) -> tuple[GraphModule, ...]:
        self.visible = num_fwd_outputs  # nested regions come first
        self.rewritten(joint)
        with self.stages.stage("splitting off the backward", joint):
            return split(joint, num_fwd_outputs, given.get("static_lifetime_input_indices") or ())

    def lowered(self, graph: GraphModule, saved: int = 0, backward: bool = False) -> Lowered:
        return Lowered.of(*self.stages.lowered(graph, self.visible is None, backward), saved)

    def take_forward(self, graph: GraphModule, _: Sequence[Any]) -> Runner:
        outputs: Any = graph.graph.output_node().args[0]
        saved = 0 if self.visible is None else len(outputs) - self.visible
        self.metadata, self.forward_graph = aot_private.traced_metadata(), graph.graph
        self.forward = self.lowered(graph, saved), Aliases.of(graph.graph, saved)
        aot_private.keep_output_versions()
        if self.writes.merged():  # the operators start from the inputs' common base, and would be replayed on an input
            aot_private.make_views_from_strides()
        run = self.run_forward = list[Runner]()  # what AOTAutograd keeps must not hold us, and so the first inputs
        return aot_private.boxed(lambda args: run[0](args))

    def take_backward(self, graph: GraphModule, _: Sequence[Any]) -> Runner:
        self.backward_graph = graph.graph
        aot_private.allow_retained_graphs()
        try:
            self.backward = self.lowered(graph, backward=True), Tangents.of(graph.graph)
        except Exception as error:  # the backward may never be wanted

            def refuse(args: list[Any], error: Exception = error) -> NoReturn:
                raise error

            return aot_private.boxed(refuse)
        return aot_private.boxed(self.saved_tensors.backward(*self.backward))
