"""What a user's pass, lowering, fusion score or tiling is written with. docs/extending.md describes each name."""

from collections.abc import Callable
from typing import Any

from millihenry.codegen.outline import Outline
from millihenry.codegen.tiling import Tiling
from millihenry.codegen.traffic import bytes_moved
from millihenry.compiler.frontend import export_private, lowerings
from millihenry.compiler.frontend.tensor import Tensor
from millihenry.compiler.passes.merging import bytes_saved
from millihenry.ir.atoms import Axis
from millihenry.ir.folds import reduce_by
from millihenry.ir.parser import parse
from millihenry.ir.printer import to_text
from millihenry.ir.program import Call, Nest, Program
from millihenry.ir.rewrite import Transform
from millihenry.ir.values import Apply, Const, Value, apply, cast, const, where

__all__ = [
    "Apply",
    "Axis",
    "Call",
    "Const",
    "Nest",
    "Outline",
    "Program",
    "Transform",
    "Tensor",
    "Tiling",
    "Value",
    "apply",
    "bytes_moved",
    "bytes_saved",
    "cast",
    "const",
    "lowers",
    "parse",
    "reduce_by",
    "to_text",
    "where",
]


def lowers(*operators: Any) -> Callable[[Any], Any]:
    """Registers `function(build, *arguments)` as the lowering of operators, in place of any that they have.

    An operator is one of `torch.ops`, or what `torch.library.custom_op` returns.
    """
    return lowerings.lowers(*map(export_private.overload_of, operators))
