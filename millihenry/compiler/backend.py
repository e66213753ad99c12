"""The back end that `torch.compile(..., backend="millihenry")` finds."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from millihenry.compiler import pipeline
from millihenry.compiler.frontend.capture import capture
from millihenry.compiler.options import Options


def backend(
    gm: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `Options` describes the options; a mode is shorthand for some of them."""
    chosen = Options.parse(options, mode)
    return capture(
        gm, example_inputs, chosen, lambda program, device: pipeline.compile_program(program, device, chosen).run
    )
