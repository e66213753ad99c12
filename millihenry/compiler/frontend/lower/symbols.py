"""From PyTorch's symbolic integers to indices."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import guard_or_false

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.tensor import Meta
from millihenry.ir.index.arithmetic import floordiv, maximum, minimum, mod, normal, prod
from millihenry.ir.index.atoms import Index, Size
from millihenry.ir.index.ranges import nonnegative


def _dividing(function: Callable[[Index, Index], Index]) -> Callable[[Index, Index], Index | None]:
    return lambda a, b: function(a, b) if nonnegative(b) else None


def _power(base: Index, exponent: Index) -> Index | None:
    return prod([base] * exponent) if type(exponent) is int and exponent >= 0 else None


# By the name of the sympy function. Each gives None for operands that no index can express.
_FUNCTIONS: dict[str, Callable[..., Index | None]] = {
    "Add": lambda *terms: normal(sum(terms)),
    "Mul": lambda *factors: prod(factors),
    "Max": maximum,
    "Min": minimum,
    "Identity": normal,
    **dict.fromkeys(["Pow", "PowByNatural"], _power),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], _dividing(floordiv)),
    **dict.fromkeys(["Mod", "PythonMod"], _dividing(mod)),
}
# What the host calls for the others.
_ON_HOST = {
    "Add": "operator.add",
    "Mul": "operator.mul",
    "ToFloat": "builtins.float",
    "CeilToInt": "math.ceil",
    "FloorToInt": "math.floor",
    "TruncToInt": "math.trunc",
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], "operator.pow"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "operator.truediv"),
    **dict.fromkeys(["FloorDiv", "CleanDiv"], "operator.floordiv"),
    **dict.fromkeys(["Mod", "PythonMod"], "operator.mod"),
}


def bound_narrow_ranges(module: GraphModule) -> None:
    """Of Dynamo's graph: guards that an int32 `arange` is far from wrapping, so that its arithmetic stays symbolic."""
    for node in module.graph.find_nodes(op="call_function", target=torch.arange):
        if (x := node.meta.get("example_value")) is not None and x.dtype == torch.int32:
            guard_or_false(x.numel() <= 2**30)


class Symbols:
    """The index for each of PyTorch's expressions that the program can compute so far."""

    def __init__(self, build: Builder, known: dict[sympy.Expr, Index] | None = None) -> None:
        self.build = build
        self.known = dict(known or {})

    def find(self, number: int | torch.SymInt) -> Index | None:
        return number if isinstance(number, int) else self._convert(number.node.expr, None)

    def index(self, number: int | torch.SymInt) -> Index:
        """An unknown symbol, or a whole that no index expresses, becomes a new size. The caller must see it bound."""
        return number if isinstance(number, int) else self._convert(number.node.expr, number.node.shape_env)

    def compute(self, number: int | torch.SymInt) -> None:
        """Has the host work out the parts of a size that no index expresses, as in that of an `arange` of floats."""
        if self.find(number) is None and isinstance(number, torch.SymInt):
            self._computed(number.node.expr, number.node.shape_env)

    def _computed(self, expression: sympy.Expr, shape_env: Any) -> Any:
        """An index, or a float that the host holds. None if it depends on something unknown."""
        if (index := self._convert(expression, None)) is not None:
            return index
        if expression.is_Number:
            return float(expression)
        operands = [self._computed(operand, shape_env) for operand in expression.args]
        function, index = _ON_HOST.get(type(expression).__name__), self._convert(expression, None)
        if index is not None or function is None or None in operands:
            return index
        call, real = functools.partial(self.build.call, function, role="host"), Meta.number(torch.float64)
        while len(operands) > 2:
            operands[:2] = [call(*operands[:2], result=real)]
        if not expression.is_integer:
            return call(*operands, result=real)
        return self.known.setdefault(expression, call(*operands, result=self.fresh(expression, shape_env)))

    def fresh(self, expression: sympy.Expr, shape_env: Any) -> Size:
        return self.build.new_size(*torch_private.range_and_hint(expression, shape_env))

    def define(self, symbol: sympy.Expr, index: Index) -> None:
        self.known = {key: value for key, value in self.known.items() if not key.has(symbol)} | {symbol: index}

    def _convert(self, expression: sympy.Expr, shape_env: Any, is_part: bool = False) -> Index | None:
        if expression.is_Integer:
            return int(expression)
        if expression not in self.known:
            index = None
            function = _FUNCTIONS.get(type(expression).__name__)
            if function is not None and all(each.is_integer or each in self.known for each in expression.args):
                operands = [self._convert(operand, shape_env, is_part=True) for operand in expression.args]
                index = None if None in operands else function(*operands)
            if index is None and (shape_env is None or (is_part and not expression.is_Symbol)):
                return None
            self.known[expression] = self.fresh(expression, shape_env) if index is None else index
        return self.known[expression]
