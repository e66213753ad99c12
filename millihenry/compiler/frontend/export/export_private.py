"""The private PyTorch names that exporting needs."""

import collections
import contextlib
import copy
import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._export.utils import placeholder_prefixes
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram, ExportGraphSignature
from torch.export._trace import _disable_custom_triton_op_functional_decomposition, _ignore_backend_decomps
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._sympy.value_ranges import ValueRanges

from millihenry.compiler.frontend import torch_private

LEAST_TRACED = 2  # PyTorch traces every dynamic size as if it were at least this

# Otherwise tracing picks operators that need a CPU, and assumes what their libraries do of the batch size.
without_cpu_libraries = _ignore_backend_decomps
keeping_triton_operators = _disable_custom_triton_op_functional_decomposition  # so that they are called by name


class Sizes:
    """An exported program's dynamic sizes, made again so that tracing it leaves the original alone."""

    def __init__(self, ranges: Mapping[sympy.Symbol, Any]) -> None:
        self.ranges, self.env = ranges, ShapeEnv(duck_shape=False)
        self.mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)
        self.made: dict[sympy.Symbol, Any] = {}

    def like(self, size: Any) -> Any:
        """For an int or a SymInt."""
        if isinstance(size, int):
            return size
        for symbol in sorted(size.node.expr.free_symbols - self.made.keys(), key=str):
            low, high, hint = torch_private.range_and_hint(symbol, size.node.shape_env)
            hint = max(hint, low or 0, LEAST_TRACED)
            new = self.env.create_symbol(hint, ConstantSource(f"size{len(self.made)}"), DimDynamic.DYNAMIC)
            self.env.constrain_symbol_range(
                new, max(low or 0, LEAST_TRACED), size.node.shape_env.var_to_range[symbol].upper
            )
            self.made[symbol] = self.env.create_symintnode(new, hint=hint)
        return sympy_interp(PythonReferenceAnalysis, self.made, size.node.expr)

    def assume_guards(self, exported: ExportedProgram, leaves: Sequence[Any]) -> None:
        """Takes on what the first tracing assumed. That is Python over `L`, the model's parameters by name."""
        if exported._guards_code:
            args, kwargs = pytree.tree_unflatten(leaves, exported.call_spec.in_spec)
            names = exported.module_call_graph[0].signature.forward_arg_names or ()  # type: ignore[union-attr]
            scope: Any = collections.defaultdict(kwargs.copy, kwargs, flat_args=leaves)  # an unknown name is `**kwargs`
            for name, x in zip(names, args, strict=False):
                stem, _, number = name.rpartition("_")
                if number.isdecimal() and stem not in names and stem not in kwargs:  # one of `*args`
                    scope[stem][int(number)] = x
                scope[name] = x
            for guard in exported._guards_code:
                if not eval(guard, {**SYMPY_INTERP, "math": math, "inf": math.inf, "L": scope}):
                    raise ValueError(f"the program's own example breaks its condition {guard}: export it again")

    def widen(self, strict: bool) -> dict[sympy.Symbol, range]:
        """Admits 0 and 1 where the range does. Unless `strict`, so does PyTorch's default range, which starts at 2.

        Returns what it has admitted, for each of the original sizes.
        """
        admitted = {}
        for symbol, size in self.made.items():
            traced, declared = self.env.var_to_range.get(size.node.expr), self.ranges.get(symbol)
            if traced is not None and declared is not None and traced.lower == LEAST_TRACED:
                is_default = not strict and declared.lower == LEAST_TRACED and not declared.upper.is_Integer
                admitted[symbol] = range(1 if is_default else max(declared.lower, 0), LEAST_TRACED)
                self.env.var_to_range[size.node.expr] = ValueRanges(admitted[symbol].start, traced.upper)
        return admitted

    def assumptions(self, names: Mapping[sympy.Symbol, str]) -> Iterator[str]:
        """What tracing has assumed of the sizes, in Python."""
        symbols = {symbol: sympy.Symbol(name, integer=True) for symbol, name in names.items()}
        for guard in self.env.guards:
            condition = guard.expr.xreplace({symbol: self.env.replace(symbol) for symbol in guard.expr.free_symbols})
            if condition.free_symbols and condition.free_symbols <= symbols.keys():
                yield PythonPrinter().doprint(condition.xreplace(symbols))


def with_prefixed_arguments() -> Any:
    """Tracing names a variable after each argument, in lower case, which may give a keyword."""
    return mock.patch.dict(placeholder_prefixes, {InputKind.USER_INPUT: "a_"})


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """A failed tracing logs its error and prints its graph."""
    with contextlib.redirect_stderr(io.StringIO()), mock.patch.object(fake_tensor.log, "disabled", True):
        yield


def user_inputs(exported: ExportedProgram) -> list[Any]:
    """The leaves of the arguments: fake tensors, symbolic integers and constants."""
    pairs = zip(exported.graph.find_nodes(op="placeholder"), exported.graph_signature.input_specs, strict=True)
    return [node.meta.get("val") for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


def value_at(x: Any, sizes: Mapping[sympy.Symbol, int]) -> Any:
    """Of a symbolic number, with the other sizes as in the example. It is None if it depends on data."""
    value = x.node.expr.xreplace(x.node.shape_env.backed_var_to_val | {k: sympy.Integer(n) for k, n in sizes.items()})
    return None if value.free_symbols else x.node.pytype(value)


def plain_module(exported: ExportedProgram) -> tuple[torch.fx.GraphModule, dict[str, str]]:
    """A module of flat arguments and numbered weights, and the weights' real names.

    PyTorch writes names, keys and string arguments into code unescaped, so it is given none, and checks no inputs.
    """
    plain = {name: f"weight_{n}" for n, name in enumerate([*exported.state_dict, *exported.constants])}

    def renamed(spec: Any) -> Any:
        is_weight = spec.target in plain and spec.kind is not OutputKind.USER_INPUT_MUTATION
        return replace(spec, target=plain[spec.target]) if is_weight else spec

    result, signature = copy.copy(exported), exported.graph_signature
    result._graph_signature = ExportGraphSignature(
        [*map(renamed, signature.input_specs)], [*map(renamed, signature.output_specs)]
    )
    result._state_dict = {plain[name]: x for name, x in exported.state_dict.items()}
    result._constants = {plain[name]: x for name, x in exported.constants.items()}
    entry, *_ = exported.module_call_graph
    flat = replace(
        entry.signature,  # type: ignore[type-var]
        in_spec=pytree.tree_structure(((0,) * exported.call_spec.in_spec.num_leaves, {})),
        out_spec=pytree.tree_structure((0,) * exported.call_spec.out_spec.num_leaves),
        forward_arg_names=None,
    )
    result._module_call_graph = [replace(entry, signature=flat)]
    module = result.module(check_guards=False)
    for name, body in list(module.named_children()):
        if isinstance(body, torch.fx.GraphModule):  # or our rewrites would change the caller's program
            setattr(module, name, copy.deepcopy(body))
    return module, {number: name for name, number in plain.items()}


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return sympy.sympify(size if isinstance(size, int) else size.node.expr)


def without_assumptions(fake: Any) -> Any:
    """A context in which what is asked of dynamic sizes does not constrain them."""
    return fake.fake_mode.shape_env.suppress_guards()


def is_fake(x: torch.Tensor) -> bool:
    return isinstance(x, FakeTensor)


def fake_like(x: torch.Tensor, other: Any) -> torch.Tensor:
    with other.fake_mode:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)


def move_fake(x: Any, device: torch.device) -> None:
    x.fake_device = device


def overload_of(operator: Any) -> Any:
    """`torch.library.custom_op` returns a wrapper. An operator that never reaches a lowering is refused."""
    operator = getattr(operator, "_opoverload", operator)
    if not isinstance(operator, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        raise TypeError(
            f"a lowering is for an operator, such as torch.ops.mylib.myop.default, not for {operator!r:.80}"
        )
    forms = [operator]
    if isinstance(operator, torch._ops.OpOverloadPacket):
        forms = [getattr(operator, name) for name in operator.overloads()]
    real = [x for x in forms if isinstance(x, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(x.name())]
    if real and all(x._schema.is_mutable for x in real):
        raise ValueError(f"{operator} mutates an argument, so no lowering would be used: lower a form that does not")
    if real and all(x._schema.is_mutable or x._can_decompose() for x in real):
        raise ValueError(
            f"PyTorch turns {operator} into other operators before any back end sees it, so no lowering would be used: "
            "lower those, which the option dump shows in fx_graph.py, or wrap it in a custom operator"
        )
    return operator
