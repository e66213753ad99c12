"""What a user's pass, lowering, fusion score or tiling is written with. The manual describes each name."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from millihenry import symbolic
from millihenry.compiler.frontend import ops  # noqa: F401  (ours are registered first, so that the user's win)
from millihenry.compiler.frontend.export import export_private
from millihenry.compiler.frontend.lower import registry
from millihenry.compiler.frontend.lower.registry import LOWERINGS
from millihenry.compiler.frontend.lower.tensor import Meta
from millihenry.compiler.frontend.torch_private import pytree
from millihenry.compiler.passes.fusion.merging import bytes_saved
from millihenry.ir import interpreter
from millihenry.ir.access import bytes_moved
from millihenry.ir.program import Call, Nest, Program
from millihenry.ir.rewrite import Transform
from millihenry.ir.text.parser import parse
from millihenry.ir.text.printer import to_text
from millihenry.ir.text.syntax import ParseError
from millihenry.ir.values import Apply, Const, IRError, Value
from millihenry.ir.verifier import verify
from millihenry.runtime import host
from millihenry.schedule.space import Outline
from millihenry.schedule.tiling import Tiling
from millihenry.symbolic import Axis, Tensor, apply, cast, const, floordiv, mod, reduce_by, where

__all__ = [
    "Apply",
    "Axis",
    "Call",
    "Const",
    "IRError",
    "Nest",
    "Outline",
    "ParseError",
    "Program",
    "Tensor",
    "Tiling",
    "Transform",
    "Value",
    "apply",
    "bytes_moved",
    "bytes_saved",
    "cast",
    "const",
    "floordiv",
    "interpret",
    "lowers",
    "mod",
    "parse",
    "reduce_by",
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
            builder = SimpleNamespace(result=symbolic.wrap(build.result))
            try:
                result = function(builder, *symbolic.wrap(args), **{k: symbolic.wrap(x) for k, x in kwargs.items()})
                for got, want in zip(pytree.tree_leaves(result), pytree.tree_leaves(build.result), strict=False):
                    if isinstance(want, Meta) and not isinstance(got, Tensor) and result is not NotImplemented:
                        raise TypeError(
                            f"a lowering returns a millihenry.extend.Tensor for each tensor, not {got!r:.80}"
                        )
                return symbolic.finish(result)
            except symbolic.SizeBranchError:  # neither branch is right for every size, and the operator itself is
                return NotImplemented

        registry.lowers(*given, *overloads)(lowering)
        if not torch.compiler.is_compiling():
            torch.compiler.reset()  # or Dynamo would go on serving what was compiled without it
        return function

    return register


def interpret(program: Program, args: Sequence[Any]) -> list[Any]:
    """The program's outputs, from the reference interpreter."""
    return interpreter.interpret(program, args, host.operator)
