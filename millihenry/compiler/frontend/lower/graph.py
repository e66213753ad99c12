"""From a functional FX graph of ATen operators to a program, one node at a time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.autograd.channels_last import CHANNELS_LAST, SAVED_CHANNELS_LAST
from millihenry.compiler.frontend.fx.origins import name_of, origin_of
from millihenry.compiler.frontend.fx.storage import (
    DONATED,
    device_of,
    escaping,
    is_alias,
    is_view,
    storage_keepers,
    tensors_in,
)
from millihenry.compiler.frontend.lower import calls, refusals
from millihenry.compiler.frontend.lower.builder import Builder
from millihenry.compiler.frontend.lower.invariance import made_invariant
from millihenry.compiler.frontend.lower.registry import lowering_for
from millihenry.compiler.frontend.lower.settings import Settings
from millihenry.compiler.frontend.lower.symbols import Symbols
from millihenry.compiler.frontend.lower.tensor import Meta, Tensor, with_item
from millihenry.compiler.frontend.lower.unrounded import UNROUNDED, unrounded
from millihenry.compiler.frontend.rewrites import rng
from millihenry.ir.index.arithmetic import dense_strides, equal, loops
from millihenry.ir.index.atoms import Index
from millihenry.ir.ops import DTYPES, FLOAT8S
from millihenry.ir.program import Opaque, Operand, Origin, Program, View
from millihenry.ir.values import Buffer, Fold, walk

aten = torch.ops.aten

LONGEST_VIEW_CHAIN = 32  # each view is a closure over the one before, and Python's stack is short
_DTYPES = frozenset(DTYPES.values())
_FLOATS = frozenset(dtype for dtype in _DTYPES if dtype.is_floating_point)
_CONVERSIONS = (aten._to_copy, torch.ops.prims.convert_element_type, aten._assert_tensor_metadata)
_MOVES = (aten._unsafe_view, aten.clone, aten.cat, aten.index, aten.index_select, aten.embedding, aten.gather)


def lower(module: GraphModule, settings: Settings, inference: bool = True) -> tuple[Program, torch.device]:
    """The program for a graph whose nodes hold eager's results in `meta["val"]`, and the device that it runs on."""
    device = device_of(module.graph)
    build = Builder(device, settings)
    build.inference = inference
    return Lowering(module, build, Symbols(build)).program(), device


@dataclass(frozen=True)
class Subgraph:
    """An argument of a higher-order operator."""

    module: GraphModule
    parent: Lowering

    def program(self) -> Program:
        """As a nested program, whose inputs and outputs have the strides that it was traced with."""
        outer = self.parent.build
        build = Builder(outer.device, outer.settings, outer.numbers)
        return Lowering(self.module, build, Symbols(build, self.parent.symbols.known)).program()

    def splice(self, args: Sequence[Any]) -> list[Any]:
        """Its outputs, from statements of the enclosing program."""
        lowering = Lowering(self.module, self.parent.build, self.parent.symbols)
        lowering.taken = set(self.parent.taken)
        return lowering.evaluate(args)

    def inline(self, args: Sequence[Any]) -> list[Any] | None:
        """Its outputs as lazy tensors, or None if that takes a statement."""
        outer = self.parent.build
        build = Builder(outer.device, replace(outer.settings, fallback="allow"), outer.numbers)
        lowering = Lowering(self.module, build, Symbols(build, self.parent.symbols.known), lazy=True)
        outputs = lowering.evaluate(args)
        return None if build.body else outputs


class Lowering:
    """The state of one graph's lowering. If it is `lazy`, results are not stored."""

    def __init__(self, module: GraphModule, build: Builder, symbols: Symbols, lazy: bool = False) -> None:
        self.module, self.build, self.symbols, self.lazy = module, build, symbols, lazy
        build.index = symbols.index
        self.values: dict[Node, Any] = {}
        self.taken: set[Buffer] = set()  # each stands for one of eager's storages
        self.updates: dict[Buffer, Buffer] = {}
        self.updated: dict[Buffer, Buffer] = {}  # the inverse
        self.returned: dict[Buffer, Node] = {}  # the output that is the buffer itself
        self.quantized: set[Opaque] = set()
        self.chains: dict[Node, int] = {}  # how many views deep a node is
        self.escaping, self.keepers = escaping(module.graph), storage_keepers(module.graph)
        targets = (node.target for node in module.graph.nodes)
        build.seeds_per_call = max(1, sum(torch.Tag.nondeterministic_seeded in getattr(t, "tags", ()) for t in targets))

    def program(self) -> Program:
        build = self.build
        inputs = [self.receive(n.name, n.meta.get("val"), SAVED_CHANNELS_LAST in n.meta) for n in self.placeholders]
        outputs = self.evaluate(inputs)
        build.origin = Origin("copy")
        returned = self.module.graph.output_node().args[0]
        sources = returned if isinstance(returned, list | tuple) else [returned]
        results = tuple(map(self.output, outputs, sources))
        operands: Operand = tuple(x.buffer if isinstance(x, Tensor) else x for x in inputs)
        donated = frozenset(x for x, node in zip(operands, self.placeholders, strict=True) if DONATED in node.meta)
        body = tuple(build.body)
        program = Program(operands, body, results, build.strides, self.updates, build.constants, donated=donated)
        marked = (x for node, x in self.values.items() if UNROUNDED in node.meta and node not in self.escaping)
        buffers = {x.buffer for x in marked if isinstance(x, Tensor) and x.buffer}
        return unrounded(program, buffers) if buffers else program

    @property
    def placeholders(self) -> list[Node]:
        return [node for node in self.module.graph.nodes if node.op == "placeholder"]

    def evaluate(self, args: Sequence[Any]) -> list[Any]:
        self.values.update(zip(self.placeholders, args, strict=True))
        for node in self.module.graph.nodes:
            if node.op == "output":
                outputs = map_arg(node.args[0], self.values.__getitem__)
                return list(outputs) if isinstance(outputs, list | tuple) else [outputs]
            if node.op == "get_attr":
                self.values[node] = self.constant(node)
            elif node.op == "call_function":
                self.values[node] = self.call(node)
                if self.lazy and self.build.body:
                    break
            elif node.op != "placeholder":
                raise ValueError(f"{node.format_node()} is not an ATen operator: trace the graph with torch.export")
        return []

    def describe(self, eager: Any) -> Any:
        """Eager's value in the terms of `Builder.result`."""
        if isinstance(eager, torch.Tensor) and eager.layout == torch.strided:
            shape, strides = (tuple(map(self.symbols.index, sizes)) for sizes in (eager.shape, eager.stride()))
            return Meta(shape, eager.dtype, strides, "" if eager.device == self.build.device else str(eager.device))
        if isinstance(eager, list | tuple):
            return tuple(map(self.describe, eager))
        if isinstance(eager, dict):
            return {key: self.describe(member) for key, member in eager.items()}
        if isinstance(eager, torch.SymFloat | torch.SymBool):
            return Meta.number(torch.bool if isinstance(eager, torch.SymBool) else torch.float64)
        if isinstance(eager, torch.SymInt) and not eager.node.is_nested_int():
            return self.symbols.index(eager)
        return eager if isinstance(eager, bool | int | float | None) else Opaque(self.build.name("object"))

    def receive(self, name: str, eager: Any, channels_last: bool = False) -> Any:
        """An input or a constant."""
        build, meta = self.build, self.describe(eager)
        if isinstance(meta, Meta):
            buffer = Buffer(build.name(name), meta.dtype, meta.shape, meta.place)
            build.strides[buffer] = build.eager[buffer] = meta.strides
            if channels_last:  # it is the forward's own, with nothing around it
                build.strides[buffer] = dense_strides(meta.shape, CHANNELS_LAST)
            else:
                build.borrowed.add(buffer)
            self.taken.add(buffer)
            return Tensor.of(buffer, meta.strides)
        return meta if isinstance(eager, torch.SymInt) or type(eager) is int else Opaque(build.name(name))

    def constant(self, node: Node) -> Any:
        value = operator.attrgetter(str(node.target))(self.module)
        if isinstance(value, GraphModule):
            return Subgraph(value, self)
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return value
        tensor = self.receive("constant", value)
        self.build.constants[tensor.buffer] = value
        return tensor

    def output(self, value: Any, source: Any) -> Operand:
        if not isinstance(value, Tensor):
            return self.build.operand(value)
        if SAVED_CHANNELS_LAST in source.meta and source.op != "placeholder":
            return self.build.require(value, dense_strides(value.shape, CHANNELS_LAST))
        alias = self.build.alias(value)
        if isinstance(alias, Buffer) and self.returned.setdefault(alias, source) is not source:
            alias = View(alias, alias.shape, self.build.strides[alias], 0)  # in eager it is another object
        if isinstance(alias, View):
            return replace(alias, buffer=self.updated.get(alias.buffer, alias.buffer))
        return self.updated.get(alias, alias)

    def call(self, node: Node) -> Any:
        build, target, eager = self.build, node.target, _eager_value(node)
        given: Any = map_arg((node.args, node.kwargs), self.values.__getitem__)
        args, kwargs = given
        if target is operator.getitem and isinstance(args[0], list | tuple | dict):
            self.chains[node] = self.chains.get(node.all_input_nodes[0], 0)
            return args[0][args[1]]
        unbacked = torch_private.unbacked_symbols(node)
        if isinstance(eager, torch.SymInt) and not unbacked and (known := self.symbols.find(eager)) is not None:
            return known
        if isinstance(eager, bool | int | float) and not unbacked and _is_arithmetic(target):
            return eager
        build.node, build.origin, build.escapes = node, origin_of(node), node in self.escaping
        if target is aten.copy_.default:
            return self.update(node, args[0], args[1])
        for size in (size for x in tensors_in(eager) if x.layout == torch.strided for size in x.shape):
            self.symbols.compute(size)
        build.result = expected = self.describe(eager)
        objects = (x for source in node.all_input_nodes if isinstance(x := self.values[source], Opaque))
        if str(target).startswith("aten.quantize_per_") or not self.quantized.isdisjoint(objects):
            return self.call_quantized(node, args, kwargs)
        for symbol, path, shape_env in unbacked:  # a size of its own, even if it is later asserted to equal another
            if symbol not in self.symbols.known or shape_env.replace(symbol) != symbol:
                build.result = _with_size(build.result, path, self.symbols.fresh(symbol, shape_env))
        first, result = len(build.body), self.dispatch(node, args, kwargs)
        for symbol, path, shape_env in unbacked:
            actual, promised = _size_at(result, path), _size_at(expected, path)
            if actual != promised and promised is _size_at(build.result, path):
                self.symbols.define(shape_env.replace(symbol), actual)
            else:
                build.demand(equal(actual, promised), "a data-dependent size is not the one that later operators need")
        result = self.settle(node, result, self.describe(eager) if unbacked else expected)
        if build.settings.batch_invariant:
            build.body[first:] = [made_invariant(statement, target) for statement in build.body[first:]]
        return result

    def call_quantized(self, node: Node, args: Any, kwargs: Any) -> Any:
        """PyTorch traces a quantized tensor as one of floats, which no kernel may take it for."""

        def hidden(meta: Any) -> Any:
            if not isinstance(meta, Meta) or not meta.dtype.is_floating_point or name_of(node.target) == "dequantize":
                return meta
            self.quantized.add(tensor := Opaque(self.build.name("quantized")))
            return tensor

        self.build.result = map_aggregate(self.build.result, hidden)
        return self.settle(node, calls.call_operator(self.build, node.target, args, kwargs), self.build.result)

    def dispatch(self, node: Node, args: Any, kwargs: Any) -> Any:
        build, target = self.build, node.target
        if target is rng.seeded:
            seeds, number, target, *args = args
            build.seeds = [seeds[[number]], *build.seeds]
        lowering = lowering_for(target)
        if not isinstance(target, torch_private.OpOverload):
            if not isinstance(target, torch_private.HigherOrderOperator):
                return calls.call_function(build, target, args, kwargs)
            result = self.attempt(lowering, args, kwargs)
            return calls.call_higher_order(build, target, args, kwargs) if result is NotImplemented else result
        if node in self.keepers:
            return calls.call_on_storage(build, target, args, kwargs)
        if node in build.foreseen:
            return build.foreseen[node]
        given = [x for source in node.all_input_nodes for x in tensors_in(source.meta.get("val"))]
        made = list(tensors_in(node.meta.get("val")))
        if any(x.device != build.device for x in (*made, *(x for x in given if x.ndim))):
            return calls.call_operator(build, target, args, kwargs, "host")
        dtypes = {x.dtype for x in (*given, *made)}
        is_copy = target.overloadpacket in _CONVERSIONS or (len(dtypes & _FLOATS) == 1 and _only_moves(target))
        is_typed = dtypes <= _DTYPES and (is_copy or dtypes.isdisjoint(FLOAT8S))
        if is_typed and all(x.layout == torch.strided and not x.is_neg() for x in (*given, *made)):
            traced: Any = map_arg((node.args, node.kwargs), lambda source: source.meta.get("val"))
            if not calls.is_library(target) and refusals.is_refused(target, *traced):
                return calls.call_operator(build, target, args, kwargs, "host", pure=False)
            result = self.attempt(lowering, *_by_schema(target, args, kwargs))
            if result is not NotImplemented:
                return result
        is_free = _is_arithmetic(target) or (is_view(target) and any(dtype.is_complex for dtype in dtypes))
        return calls.call_operator(build, target, args, kwargs, "host" if is_free else "fallback")

    def attempt(self, lowering: Any, args: Any, kwargs: Any) -> Any:
        if lowering is None:
            return NotImplemented
        undo = self.build.checkpoint()
        result = lowering(self.build, *args, **kwargs)
        if result is NotImplemented:
            undo()
        return result

    def settle(self, node: Node, result: Any, expected: Any) -> Any:
        """Gives a lowering's result eager's dtype and strides, and a buffer of its own unless it is a view."""
        if isinstance(expected, dict):
            return {key: self.settle(node, result[key], meta) for key, meta in expected.items()}
        if isinstance(expected, tuple) and expected:
            members = result if is_alias(node) else self.store_folds(result, expected)
            return tuple(self.settle(node, x, meta) for x, meta in zip(members, expected, strict=True))
        if not isinstance(expected, Meta) or not isinstance(result, Tensor):
            return result
        x = self.conformed(result, expected)
        if self.lazy:
            return replace(x, strides=expected.strides).evaluated()
        if is_alias(node) and x.buffer in self.taken:
            self.chains[node] = (self.chains.get(node.all_input_nodes[0], 0) + 1) % LONGEST_VIEW_CHAIN
            x = replace(x, strides=expected.strides, aliases=True)
            return x if self.chains[node] else x.evaluated()
        if x.whole and x.buffer is not None and x.buffer not in self.taken:
            buffer = x.buffer
        elif expected.place or x.dtype not in _DTYPES:
            buffer = self.build.copy(x, expected.strides)
        else:
            buffer = self.build.buffer(self.build.store(x))
        self.taken.add(buffer)
        self.build.eager[buffer] = expected.strides
        return Tensor.of(buffer, expected.strides)

    def conformed(self, x: Tensor, meta: Meta) -> Tensor:
        """With eager's dtype, and with eager's spelling of its shape."""
        if x.ndim != len(meta.shape) or any(
            type(a) is type(b) is int and a != b for a, b in zip(x.shape, meta.shape, strict=True)
        ):
            raise AssertionError(f"a lowering gave the shape {x.shape}, where eager gives {meta.shape}")
        if x.shape == meta.shape:
            return x.to(meta.dtype)
        if x.buffer is None and any(isinstance(y, Fold) and y.at is not None for y in walk([x[loops(x.shape)]])):
            x = self.build.store(x)  # a scan is read along an axis whose length is spelled as its own
        return x.reindex(meta.shape, lambda at: at).to(meta.dtype)

    def store_folds(self, results: Sequence[Any], expected: Sequence[Any]) -> list[Any]:
        """Stores in one nest those results of one shape that hold folds, since they may share them."""
        members, groups = list(results), dict[Any, list[int]]()
        for slot, (x, meta) in enumerate(zip(results, expected, strict=True)):
            if isinstance(x, Tensor) and isinstance(meta, Meta) and x.buffer is None and x[loops(x.shape)].height:
                members[slot] = self.conformed(x, meta)
                groups.setdefault(meta.shape, []).append(slot)
        for slots in groups.values():
            for slot, stored in zip(slots, self.build.store_all([members[slot] for slot in slots]), strict=True):
                members[slot] = stored
        return members

    def update(self, node: Node, target: Tensor, source: Tensor) -> Tensor:
        """`copy_` into an input, which takes effect when the program returns."""
        build = self.build
        assert target.buffer is not None and target.strides is not None and source.buffer is not None
        into, new = self.updated.get(target.buffer, target.buffer), source.buffer
        if not target.whole or into not in build.borrowed:
            raise ValueError(
                f"{node.format_node()} mutates something other than a whole input: functionalize the graph"
            )
        is_spare = not (new in build.borrowed or new in self.updated or node.args[1] in self.escaping)
        is_alike = source.whole and (new.shape, new.dtype, new.place) == (into.shape, into.dtype, into.place)
        if not (is_spare and is_alike and build.pin(new, target.strides)):
            dtypes = {new.dtype, into.dtype}
            if into.place or (new.place and new.shape) or not dtypes <= _DTYPES or not dtypes.isdisjoint(FLOAT8S):
                meta = Meta(into.shape, into.dtype, target.strides, into.place)
                new = build.call(aten.copy.default, target, source, result=meta, role="host").buffer
            else:
                new = build.buffer(build.store(source.broadcast(into.shape).to(into.dtype)))
                build.pin(new, target.strides)
        self.taken.add(new)
        self.updates[into], self.updated[new], build.eager[new] = new, into, target.strides
        return Tensor.of(new, target.strides)


def _size_at(result: Any, path: torch_private.SizePath) -> Any:
    members, dim = path
    result = functools.reduce(operator.getitem, members, result)
    return result if dim is None else result.shape[dim]


def _with_size(result: Any, path: torch_private.SizePath, size: Index) -> Any:
    members, dim = path
    if members:
        return with_item(result, members[0], _with_size(result[members[0]], (members[1:], dim), size))
    return size if dim is None else replace(result, shape=with_item(result.shape, dim, size))


def _eager_value(node: Node) -> Any:
    """Some higher-order operators hold no value, though the nodes that pick from them do."""
    if "val" in node.meta or not isinstance(node.target, torch_private.HigherOrderOperator):
        return node.meta.get("val")
    return torch_private.value_of_rng_wrapper(node)


def _only_moves(target: Any) -> bool:
    """Whether it computes nothing from its elements, and so can take fp8."""
    return is_view(target) or target.overloadpacket in _MOVES


def _is_arithmetic(target: Any) -> bool:
    if isinstance(target, torch_private.OpOverload):
        return target.namespace == "aten" and target.__name__.startswith("sym_")
    return not isinstance(target, torch_private.HigherOrderOperator)


def _by_schema(target: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    given = torch_private.by_name(target, args, kwargs)
    return [given.pop(each.name) for each in target._schema.arguments if not each.kwarg_only], given
