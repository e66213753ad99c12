"""The back end that `torch.compile(..., backend="millihenry")` finds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from millihenry.compiler.driver import compile_cache
from millihenry.compiler.driver.options import Options


def backend(
    gm: Any, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs. `Options` describes the options; a mode is shorthand for some of them."""
    with compile_cache.relaxed_gc():
        return compile_cache.compile_graph(gm, example_inputs, Options.parse(options, mode))
