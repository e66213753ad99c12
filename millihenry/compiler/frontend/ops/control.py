"""`cond`, `while_loop`, `scan` and `map`. The host branches and loops, and each body is a program of its own."""

from collections.abc import Sequence
from typing import Any

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.lower.builder import Builder, Role
from millihenry.compiler.frontend.lower.graph import Subgraph
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Meta, Tensor
from millihenry.ir.index.arithmetic import dense_strides, linearise
from millihenry.ir.program import Operand, Program


def arguments(build: Builder, body: Program, values: Sequence[Any], first: int = 0) -> list[Operand]:
    """In the layouts of the body's inputs from `first` on. One with a further dimension is passed slice by slice."""

    def laid_out(x: Any, parameter: Operand) -> Operand:
        if not isinstance(x, Tensor) or x.is_number:
            return x
        strides = body.strides_of(parameter)
        if x.ndim > len(strides):
            if x.strides is not None and x.strides[1:] == strides:
                return x
            strides = (1 + linearise([size - 1 for size in x.shape[1:]], strides), *strides)
        return build.require(x, strides)

    return [laid_out(x, parameter) for x, parameter in zip(values, body.inputs[first:], strict=False)]


def call_loop(build: Builder, name: str, *args: Any, stacks_from: int, role: Role = "host") -> Any:
    """The results from `stacks_from` on come from `torch.stack`."""
    results = [
        Meta(meta.shape, meta.dtype, dense_strides(meta.shape), meta.place)
        if slot >= stacks_from and isinstance(meta, Meta)
        else meta
        for slot, meta in enumerate(build.result)
    ]
    return build.call(f"millihenry.{name}", *args, result=results, role=role, aliases=True)


@lowers(torch_private.cond)
def cond(build: Builder, predicate: Any, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]) -> Any:
    branches = then.program(), otherwise.program()
    passed = arguments(build, branches[0], operands)
    return build.call("millihenry.cond", predicate, *branches, passed, role="host", aliases=True)


@lowers(torch_private.while_loop)
def while_loop(
    build: Builder, test: Subgraph, step: Subgraph, state: Sequence[Any], extras: Sequence[Any], stacked: bool = False
) -> Any:
    body = step.program()
    passed = arguments(build, body, state), arguments(build, body, extras, len(state))
    stacks_from = 0 if stacked else len(state)
    return call_loop(build, "while_loop", test.program(), body, *passed, stacked, stacks_from=stacks_from)


@lowers(torch_private.while_loop_stack_output)
def while_loop_stack_output(build: Builder, *args: Any) -> Any:
    return while_loop(build, *args, stacked=True)  # type: ignore[misc]


@lowers(torch_private.scan)
def scan(build: Builder, step: Subgraph, state: Sequence[Any], xs: Sequence[Tensor], extras: Sequence[Any]) -> Any:
    body, carried = step.program(), len(state)
    passed = [
        arguments(build, body, values, first)
        for values, first in [(state, 0), (xs, carried), (extras, carried + len(xs))]
    ]
    blanks = [meta and (meta.shape, meta.dtype) for meta in build.result[carried:]]
    return call_loop(build, "scan", body, *passed, blanks, stacks_from=carried)


@lowers(torch_private.map_slices)
def map_slices(build: Builder, step: Subgraph, xs: Sequence[Tensor], extras: Sequence[Any]) -> Any:
    return scan(build, step, [], xs, extras)
