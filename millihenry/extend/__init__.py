"""What a user's pass, lowering, fusion score or schedule is written with. The manual describes each name."""

from collections.abc import Callable
from typing import Any

import torch

from millihenry.compiler.frontend import ops  # noqa: F401  (ours are registered first, so that the user's win)
from millihenry.compiler.frontend.export import export_private
from millihenry.compiler.frontend.lower import registry
from millihenry.compiler.frontend.lower.registry import LOWERINGS
from millihenry.compiler.frontend.lower.tensor import Meta
from millihenry.compiler.frontend.torch_private import pytree
from millihenry.compiler.passes.fusion.merging import bytes_saved
from millihenry.extend import builder, symbolic
from millihenry.extend.programs import interpret, parse
from millihenry.extend.schedules import estimate, estimate_tiling, split_reduction, tilings
from millihenry.extend.symbolic import (
    Axis,
    Tensor,
    Transform,
    apply,
    cast,
    const,
    floordiv,
    load,
    mod,
    reduce_by,
    substitute,
    where,
)
from millihenry.ir.access import bytes_moved
from millihenry.ir.program import Call, Nest, Program
from millihenry.ir.text.printer import to_text
from millihenry.ir.text.syntax import ParseError
from millihenry.ir.values import Apply, Const, Fold, IRError, Load, Projection, Value
from millihenry.ir.verifier import verify
from millihenry.schedule.space import Outline
from millihenry.schedule.tiling import Tiling

__all__ = [
    "Apply",
    "Axis",
    "Call",
    "Const",
    "Fold",
    "IRError",
    "Load",
    "Nest",
    "Outline",
    "ParseError",
    "Program",
    "Projection",
    "Tensor",
    "Tiling",
    "Transform",
    "Value",
    "apply",
    "bytes_moved",
    "bytes_saved",
    "cast",
    "const",
    "estimate",
    "estimate_tiling",
    "floordiv",
    "interpret",
    "load",
    "lowers",
    "mod",
    "parse",
    "reduce_by",
    "split_reduction",
    "substitute",
    "tilings",
    "to_text",
    "verify",
    "where",
]


def lowers(*operators: Any) -> Callable[[Any], Any]:
    """Registers `function(build, *arguments)` as the lowering of operators, in place of any that they have.

    An operator is one of `torch.ops`, or what `torch.library.custom_op` returns.
    """
    given = list(map(export_private.overload_of, operators))
    overloads = [each for each in LOWERINGS if getattr(each, "overloadpacket", None) in given]  # or their own would win

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def lowering(build: Any, *args: Any, **kwargs: Any) -> Any:
            public = builder.Builder(build)
            try:
                result = function(public, *symbolic.wrap(args), **{k: symbolic.wrap(x) for k, x in kwargs.items()})
                for got, want in zip(pytree.tree_leaves(result), pytree.tree_leaves(build.result), strict=False):
                    if isinstance(want, Meta) and not isinstance(got, Tensor) and result is not NotImplemented:
                        raise TypeError(
                            f"a lowering returns a millihenry.extend.Tensor for each tensor, not {got!r:.80}"
                        )
                return symbolic.finish(result)
            except (symbolic.SizeBranchError, builder.UnorderedError):  # no kernel is right, and the operator is
                return NotImplemented

        registry.lowers(*given, *overloads)(lowering)
        if not torch.compiler.is_compiling():
            torch.compiler.reset()  # or Dynamo would go on serving what was compiled without it
        return function

    return register
