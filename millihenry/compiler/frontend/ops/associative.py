"""`associative_scan` with an elementwise function, which becomes the scan's combine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.calls import refuse_fallback
from millihenry.compiler.frontend.lower.graph import Subgraph
from millihenry.compiler.frontend.lower.registry import lowers
from millihenry.compiler.frontend.lower.tensor import Tensor
from millihenry.compiler.frontend.ops.control import arguments, call_loop
from millihenry.compiler.frontend.ops.scans import scanned
from millihenry.compiler.frontend.scans.closures import split_invariants
from millihenry.ir.folds import Values, combiner
from millihenry.ir.index.arithmetic import loops
from millihenry.ir.ops import DTYPES
from millihenry.ir.values import Apply, Combiner, Const, Load, Node, cast, reapply, walk


@lowers(torch_private.associative_scan)
def associative_scan(build: Builder, function: Subgraph, xs: Sequence[Tensor], extras: Sequence[Any]) -> Any:
    fused = _as_combine(build, function, xs, extras)
    if fused is None:  # perhaps only for a call that is the same at every step
        operator = build.origin, build.result
        before, step = (replace(function, module=part) for part in split_invariants(function.module, 2 * len(xs)))
        invariants = before.splice(extras)
        build.origin, build.result = operator
        fused = _as_combine(build, step, xs, invariants)
    if fused is not None:
        return build.store_all(scanned(*fused, 0)[: len(xs)])
    refuse_fallback(build, "the combine function of this associative_scan")
    body = function.program()
    passed = arguments(build, body, xs), arguments(build, body, extras, 2 * len(xs))
    return call_loop(build, "accumulate", body, *passed, stacks_from=0, role="fallback")


def _as_combine(
    build: Builder, function: Subgraph, xs: Sequence[Tensor], extras: Sequence[Any]
) -> tuple[Combiner, list[Tensor]] | None:
    """The function on single elements, and the leaves to scan with it, unless it mixes elements or needs ATen.

    Whatever it uses besides its operands is the same at every step, so it can travel as a further leaf.
    """
    shape, count = xs[0].shape, len(xs)
    if any(
        x.shape[1:] != shape[1:] or x.dtype not in DTYPES.values() or x.buffer is None or x.buffer.place for x in xs
    ):
        return None
    slices = [Tensor.of(build.new_buffer(shape[1:], x.dtype)) for x in (*xs, *xs)]
    outputs, axes = function.inline([*slices, *extras]), loops(shape[1:], "s")
    if outputs is None:
        return None
    operands, buffers = [x[axes] for x in slices], [x.buffer for x in slices]
    results = [cast(output.broadcast(shape[1:])[axes], x.dtype) for output, x in zip(outputs, xs, strict=True)]
    steps: dict[Node, Apply] = {}
    for node in walk(results, skip=lambda node: node in operands):
        if isinstance(node, Load) and node.buffer in buffers:
            return None
        if any(source in steps or source in operands for source in node.inputs):
            if not isinstance(node, Apply):
                return None
            steps[node] = node
    used = dict.fromkeys([*results, *(operand for step in steps.values() for operand in step.operands)])
    fixed = [value for value in used if not (value in steps or value in operands or isinstance(value, Const))]

    def combine(earlier: Values, later: Values) -> Values:
        known = dict(zip([*operands, *fixed], [*earlier[:count], *later], strict=True))
        for step in steps.values():
            known[step] = reapply(step, [known.get(operand, operand) for operand in step.operands])
        return [*(known.get(result, result) for result in results), *later[count:]]

    leaves = [*xs, *(Tensor.over(axes, value).broadcast(shape) for value in fixed)]
    return combiner(combine, [x.dtype for x in leaves]), leaves
