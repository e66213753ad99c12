"""The back end that `torch.compile(..., backend="millihenry")` finds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from millihenry.compiler import pipeline, serving
from millihenry.compiler.frontend.capture import capture
from millihenry.compiler.options import Options


def backend(
    gm: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `Options` describes the options; a mode is shorthand for some of them."""
    chosen = Options.parse(options, mode)
    compile_program = functools.partial(pipeline.compile_program, options=chosen)
    server = serving.Server(gm, example_inputs, chosen)
    with serving.patient_collector():
        cached = server.without_tracing()
        return cached or server.shortened(capture(gm, example_inputs, chosen, compile_program, server.serve))
