"""From a case to programs of one kernel each, which are what is timed."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from millihenry.compiler.driver import pipeline
from millihenry.compiler.driver.calibration import products, streams
from millihenry.compiler.driver.options import Options
from millihenry.compiler.frontend import decompositions
from millihenry.compiler.frontend.capture import capture
from millihenry.compiler.frontend.lowered import Lowered
from millihenry.compiler.frontend.products.rounding import mark_needless_roundings
from millihenry.compiler.frontend.stages import Stages
from millihenry.compiler.passes import default_passes
from millihenry.compiler.passes.batch_alike import batch_alike
from millihenry.compiler.passes.summarise_masks import summarise_masks
from millihenry.ir.contraction import dots_in
from millihenry.ir.program import Nest, Program
from millihenry.ir.text.printer import to_text
from millihenry.schedule.target import Target

# A random summary would hide every tile, and a batch has a tiling for each part.
PASSES = [each for each in default_passes() if each not in (summarise_masks, batch_alike)]
CASES = {
    " ".join(map(str, (maker.__name__, *sizes))).replace("torch.", ""): (maker, *sizes)
    for maker, *sizes in (*products.CASES, *streams.CASES)
}


def kernels_of(name: str, target: Target) -> list[str]:
    """As IR text, which later versions of the passes do not change."""
    maker, *sizes = CASES[name]
    function, *args = maker(*sizes)
    if maker.__module__ == products.__name__:
        return [_product(function, args, target)]
    programs = (pipeline.optimise(each, target, Options(passes=PASSES)) for each in _lowered(function, args))
    return [
        alone(nest, each) for each in programs for nest in each.nests if nest.loads and nest.stores and not nest.bases
    ]


def alone(nest: Nest, program: Program) -> str:
    strides = {buffer: program.strides_of(buffer) for buffer in (*nest.reads, *nest.writes)}
    return to_text(Program(nest.reads, (Nest(nest.stores),), nest.writes, strides))


def _product(function: Callable[..., Any], args: Sequence[torch.Tensor], target: Target) -> str:
    module = make_fx(lambda *xs: function(*xs), decompositions.table(), tracing_mode="fake")(*args)
    options = Options(contractions="generated", split_k=False, passes=PASSES)
    stages = Stages(module, options)
    lowered = stages.lowered(stages.rewritten(module, [mark_needless_roundings]), inference=True)[0]
    # If every kernel takes as long, all that can fuse does, whatever the coefficients are.
    program = [*pipeline.run_passes(lowered, target, options, measure=lambda *_: 1.0)][-1].program
    return alone(max(filter(dots_in, program.nests), key=lambda nest: len(nest.nodes)), program)


def _lowered(function: Callable[..., Any], args: Sequence[torch.Tensor]) -> Iterator[Program]:
    """The forward, and any backward. Neither runs."""
    found: list[Lowered | None] = []

    def stop(*_: Any) -> NoReturn:
        raise InterruptedError

    def backend(module: Any, inputs: Sequence[Any]) -> Callable[..., Any]:
        plain = capture(module, inputs, Stages(module, Options()), lambda _: stop).plain
        assert plain is not None
        found.extend([plain.forward, plain.backward])
        return stop

    torch.compiler.reset()
    with contextlib.suppress(InterruptedError):
        torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*args)
    return (each.program() for each in found if each)
