"""The files that a command reads, which none of its outputs may replace under any name."""

import contextvars
import os
import stat

_INPUTS = contextvars.ContextVar[tuple[os.stat_result, ...]]("inputs", default=())


def protect(file: str | os.PathLike[str] | int) -> None:
    """For the rest of the current context. A pipe or a terminal holds nothing to lose."""
    if stat.S_ISREG((status := os.stat(file)).st_mode):
        _INPUTS.set((*_INPUTS.get(), status))


def check_spared(output: os.PathLike[str]) -> None:
    if os.path.exists(output) and any(os.path.samestat(os.stat(output), each) for each in _INPUTS.get()):
        raise ValueError(f"{output} is an input, so it will not be written over: name another output")
