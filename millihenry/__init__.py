"""A small tensor compiler for PyTorch: `torch.compile(model, backend="millihenry")`."""

import importlib
from typing import Any

# Each public name, and the module that it is imported from when first used, so that running needs no compiler.
_HOMES = {
    "explain": "millihenry.compiler.driver.explain",
    "observe": "millihenry.compiler.driver.observation",
    "Report": "millihenry.compiler.driver.report.summary",
    "export": "millihenry.compiler.driver.export",
    "load": "millihenry.runtime.model",
    "CompiledModel": "millihenry.runtime.model",
    "ArtifactError": "millihenry.runtime.archive",
    "CompilerError": "millihenry.compiler.driver.diagnostics",
    "default_passes": "millihenry.compiler.passes",
    "lowers": "millihenry.extend",
    "extend": "millihenry.extend",
    "Options": "millihenry.compiler.driver.options",
    "Layout": "millihenry.compiler.driver.options",
    "Target": "millihenry.schedule.target",
    "associative_scan": "millihenry.compiler.frontend.scans.api",
    "jagged": "millihenry.jagged",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'millihenry' has no attribute {name!r}")
    home = importlib.import_module(_HOMES[name])
    return home if home.__name__ == f"{__name__}.{name}" else getattr(home, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
