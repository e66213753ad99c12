"""How each operator becomes statements, one module a family. Importing a module registers its lowerings."""

from millihenry.compiler.frontend.lowerings.registry import lowering_for, lowers

__all__ = ["lowering_for", "lowers"]

# These import `lowers` from here, so they come after it.
# ruff: noqa: E402, F401
# isort: split
from millihenry.compiler.frontend.lowerings import (
    activations,
    as_strided,
    assertions,
    associative,
    bags,
    compaction,
    control,
    creation,
    custom,
    grids,
    indexing,
    interleaving,
    jagged,
    joins,
    libraries,
    losses,
    pointwise,
    pooling,
    random,
    reductions,
    resampling,
    scans,
    scatters,
    search,
    segments,
    sorting,
    special,
    views,
)
