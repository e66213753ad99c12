"""The private PyTorch names that drive AOTAutograd, and read what it found."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch._dynamo
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule


def aot_compile(
    module: GraphModule, example_inputs: Sequence[Any], dense_tangents: bool = False, **settings: Any
) -> Callable[..., Any]:
    """Has AOTAutograd trace the module, and call its compilers before it returns.

    It copies each tangent to the strides of its output, or with `dense_tangents` to that output's memory format.
    """
    config: Any = torch._functorch.config
    changes: dict[str, Any] = {"force_non_lazy_backward_lowering": True}
    if config.backward_pass_autocast == "same_as_forward":  # eager's backward runs outside the forward's autocast
        changes["backward_pass_autocast"] = "off"
    changes["view_replay_for_aliased_outputs"] = config.view_replay_for_aliased_outputs  # to be put back afterwards
    changes["guess_tangent_strides_as_outputs"] = not dense_tangents  # off by default in 2.11
    with config.patch(changes):
        return aot_autograd(**settings)(module, example_inputs)


def make_views_from_strides() -> None:
    """Stops this `aot_compile` from making a returned view of an input by replaying the view's operators."""
    config: Any = torch._functorch.config
    config.view_replay_for_aliased_outputs = False


def pass_absent_tangents(metadata: Any) -> None:
    """Has AOTAutograd's function for this graph give its backward None for an output that has no gradient."""

    def inner_metadata(function: Any) -> Any:
        subclasses = getattr(function, "maybe_subclass_metadata", None)
        return subclasses.fw_metadata if subclasses else getattr(function, "metadata", None)

    functions: list[Any] = torch.autograd.Function.__subclasses__()
    (function,) = (each for each in functions if inner_metadata(each) is metadata)
    usual, tangents = function.forward, function.metadata.subclass_tangent_meta
    if torch._dynamo.config.compiled_autograd or any(hasattr(x, "attrs") for x in tangents):
        return  # it can neither trace nor flatten None

    def forward(ctx: Any, *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        return usual(ctx, *args)

    function.forward = staticmethod(forward)


def traced_metadata() -> Any:
    """What AOTAutograd knows of the graph that it is handing to a compiler."""
    return torch._guards.TracingContext.get().fw_metadata


def allow_retained_graphs() -> None:
    """Stops AOTAutograd from refusing to run a backward twice, for fear that it wrote over what was saved for it."""
    context = torch._guards.TracingContext.try_get()
    if context is not None and context.fw_metadata is not None and context.fw_metadata.bw_donated_idxs:
        context.fw_metadata.bw_donated_idxs = []


def keep_output_versions() -> None:
    """Stops AOTAutograd from disguising returned views, which would hide later writes to them from autograd."""
    traced_metadata().unsafe_view_out_indices = []


def boxed(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """Marked as taking its arguments in one list."""
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def returns_input_or_shared_view(metadata: Any) -> bool:
    """Whether AOTAutograd puts an input, or a view that it makes of another result, in the place of some output."""
    return any(x.output_type.name.startswith(("is_input", "alias_of_intermediate")) for x in metadata.output_info)


def misplaces_returned_input(metadata: Any) -> bool:
    """It returns an input that the graph writes at its place among the outputs, ignoring any new inputs before them."""
    returned = (metadata.input_info[x.base_idx] for x in metadata.output_info if x.output_type.name == "is_input")
    is_returned = any(x.mutation_type.name == "MUTATED_IN_GRAPH" for x in returned)
    return is_returned and bool(metadata.mutated_inp_runtime_indices)


def plain_outputs(metadata: Any) -> list[bool] | None:
    """Whether each output has a gradient, if AOTAutograd has no mutation, alias or effect to see to for this graph."""
    if metadata.tokens or metadata.grad_enabled_mutation is not None or metadata.dynamic_outputs:
        return None
    mutates = any(x.mutates_data or x.mutates_metadata or x.mutates_storage_metadata for x in metadata.input_info)
    aliases = any(x.output_type.name not in ("non_alias", "unsafe_view_alias") for x in metadata.output_info)
    if mutates or aliases or not all(issubclass(x.raw_type, torch.Tensor) for x in metadata.output_info):
        return None
    return [x.requires_grad for x in metadata.output_info]
