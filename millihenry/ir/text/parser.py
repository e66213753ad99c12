"""Reads IR text. Python's `ast` gives its tree, and nothing in it is ever evaluated."""

import ast
from collections import ChainMap
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from millihenry.ir.folds import combiner
from millihenry.ir.index.arithmetic import Guard, dense_strides, normal, size
from millihenry.ir.index.atoms import Axis, Index, Size
from millihenry.ir.program import (
    Call,
    Check,
    Effect,
    Nest,
    Opaque,
    Operand,
    Origin,
    Program,
    Statement,
    Store,
    View,
    pinned,
)
from millihenry.ir.text.expressions import (
    Condition,
    Expressions,
    Temporary,
    as_value,
    conjunction,
    constant,
    is_index,
    scalar_type,
)
from millihenry.ir.text.notation import FORMATS, RESERVED, TYPES, VERSION
from millihenry.ir.text.syntax import ParseError, Source, arguments, callee, literal, members, parameters, word
from millihenry.ir.values import Buffer, Combiner, IRError, Value
from millihenry.ir.verifier import IllFormed, verify

__all__ = ["ParseError", "parse"]

MAX_RANK = 64


def parse(text: str) -> Program:
    """The program, verified, with None as the value of each constant. Any fault in the text raises ParseError."""
    module = _Module(Source(text))
    program = module.read()
    with module.source.at(module.places[program]):
        try:
            verify(program)
        except IllFormed as fault:
            raise module.source.error(module.places[fault.culprit], str(fault)) from None
    return program


def _statements(body: Sequence[ast.stmt]) -> list[ast.stmt]:
    return [statement for statement in body if not isinstance(statement, ast.Pass)]


def _origin(node: ast.expr | None) -> Origin:
    parts = [] if node is None else members(node)
    if len(parts) > 2:
        raise IRError('an origin is "operator" or ("operator", "line")')
    return Origin(*[literal(part, str) for part in parts] or [""])


class _Module:
    """The top level: the version, sizes, combine functions, and one program."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.sizes: dict[str, Any] = {}
        self.combines: dict[str, Combiner] = {}
        self.places: dict[Statement | Program | None, ast.AST] = {}

    def read(self) -> Program:
        program = None
        for position, statement in enumerate(self.source.tree.body):
            with self.source.at(statement):
                match statement:
                    case ast.Assign([ast.Name("version")]) if program is not None:
                        raise IRError("a text holds one program, and a second starts here: give each its own file")
                    case ast.Assign([ast.Name("version")], version):
                        if position or not isinstance(version, ast.Constant) or version.value not in (1, VERSION):
                            raise IRError(f"the version marker is `version = {VERSION}`, and comes first")
                    case ast.Assign([ast.Name(name)], value) if callee(value) == "size":
                        self.size(name, value)
                    case ast.FunctionDef(name, decorator_list=[decorator]) if callee(decorator) == "combine":
                        self.combines[name] = self.combine(statement, *arguments(decorator, "", "identity"))
                    case ast.FunctionDef() if program is None:
                        program = _Function(self).read(statement)
                    case _:
                        raise IRError("expected `n = size(...)`, a @combine() function, or the one `def program(...)`")
        if program is None:
            raise ParseError("the text has no `def program(...)`")
        return program

    def size(self, name: str, call: ast.expr) -> None:
        def integer(node: ast.expr | None, default: int | None) -> Any:
            if node is None or (isinstance(node, ast.Constant) and node.value is None):
                return default if node is None else None
            return Expressions(self.source, {}, {}).index(node)

        low, high, hint, spelling = arguments(call, "", "low high hint name")
        made = size(literal(spelling, str, name), integer(low, 0), integer(high, None))
        if (given := integer(hint, None)) is not None:
            made = Size(made.name, made.low, made.high, given)
        if any(type(end) not in (int, type(None)) for end in (made.low, made.high, made.hint)):
            raise IRError("the range and the hint of a size are integers")
        if name in self.sizes or name in RESERVED:
            raise IRError(f"the name {name} is taken")
        if size(made.name, made.low, made.high, made.hint) is not made or made.hint < (made.low or made.hint):
            raise IRError("a size needs low <= hint <= high")
        self.sizes[name] = made

    def combine(self, definition: ast.FunctionDef, identity: ast.expr | None) -> Combiner:
        declared, reader = parameters(definition), Expressions(self.source, {}, {})
        dtypes = [scalar_type(annotation) for _, annotation in declared]
        half = dtypes[: len(dtypes) // 2]
        if not half or dtypes != half * 2:
            raise IRError("a combine function takes two tuples of the same types, as in (a: f32, b: f32)")

        def body(earlier: Sequence[Value], later: Sequence[Value]) -> list[Value]:
            for (name, _), argument in zip(declared, [*earlier, *later], strict=True):
                reader.temporaries[name] = Temporary(argument, ())
            for statement in definition.body:
                with self.source.at(statement):
                    match statement:
                        case ast.Assign([target], value):
                            reader.assign(target, value)
                        case ast.Return(ast.expr() as value) if len(members(value)) == len(half):
                            if statement is definition.body[-1]:
                                return list(map(reader.value, members(value), half))
                        case _:
                            break
            raise IRError(f"a combine function is assignments, then a return of {len(half)} values")

        starts = None if identity is None else [reader.meaning(member) for member in members(identity)]
        if starts is not None and len(starts) != len(half):
            raise IRError(f"the identity needs {len(half)} numbers")
        return combiner(body, half, starts and [constant(*pair).value for pair in zip(starts, half, strict=True)])


class _Function:
    """One program, at the top or nested."""

    def __init__(self, module: _Module) -> None:
        self.module, self.source = module, module.source
        self.names: ChainMap[str, Any] = ChainMap({}, module.sizes)
        self.host = Expressions(self.source, self.names, {})
        self.body: list[Statement] = []
        self.strides: dict[Buffer, tuple[Index, ...]] = {}
        self.updates: dict[Buffer, Buffer] = {}
        self.constants: dict[Buffer | Opaque, Any] = {}
        self.homes: dict[Buffer, Buffer] = {}
        self.bases: dict[Buffer, Buffer] = {}
        self.donated: set[Buffer] = set()

    def read(self, definition: ast.FunctionDef) -> Program:
        if definition.decorator_list:
            raise IRError("only a combine function has a decorator, `@combine(...)`, and it goes above the program")
        inputs = tuple(self.input(*parameter) for parameter in parameters(definition))
        *statements, last = definition.body
        for statement in _statements(statements):
            with self.source.at(statement):
                self.statement(statement)
        if not isinstance(last, ast.Return) or last.value is None:
            raise self.source.error(last, "a program ends in `return` and its outputs, or `return ()`")
        outputs = tuple(map(self.operand, members(last.value)))
        program = Program(inputs, tuple(self.body), outputs, self.strides, self.updates, self.constants, self.homes)
        strides = {buffer: dense_strides(buffer.shape) for buffer in pinned(program)} | self.strides
        program = replace(program, strides=strides, donated=frozenset(self.donated))
        self.module.places[program] = definition
        return program

    def declare(self, name: str, meaning: Any) -> Any:
        if name in self.names or name in RESERVED:
            raise IRError(f"the name {name} is taken")
        self.names[name] = meaning
        return meaning

    def input(self, name: str, annotation: ast.expr) -> Operand:
        """A size that a signature mentions needs no declaration."""
        callees = {node.func for node in ast.walk(annotation) if isinstance(node, ast.Call)}
        mentioned = [word(node) for node in ast.walk(annotation) if node not in callees]
        for new in filter(None, [*mentioned, name if word(annotation) == "size" else None]):
            if new not in self.names and new not in RESERVED:
                self.module.sizes[new] = size(new)
        with self.source.at(annotation):
            if word(annotation) == "size":
                return self.typed(ast.copy_location(ast.Name(name), annotation), Size)
            if callee(annotation) == "given":
                return self.host.index(*arguments(annotation, "index"))
            return self.declaration(name, annotation)

    def typed(self, node: ast.expr, kind: type) -> Any:
        found = self.names.get(word(node) or "")
        if not isinstance(found, kind):
            raise self.source.error(node, f"expected the name of a declared {kind.__name__.lower()}")
        return found

    def indices(self, node: ast.expr) -> tuple[Index, ...]:
        if len(members(node)) > MAX_RANK:
            raise IRError(f"a buffer is limited to {MAX_RANK} dimensions")
        return tuple(map(self.host.index, members(node)))

    def declaration(self, name: str, node: ast.expr) -> Buffer | Opaque:
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        match call.func:
            case ast.Name("opaque"):
                return self.declare(name, Opaque(literal(arguments(call, "", "name")[0], str, name)))
            case ast.Subscript(ast.Name(dtype), shape) if dtype in TYPES:
                strides, place, base, home, spelling, spare = arguments(
                    call, "", "strides place base home name donated"
                )
            case _:
                raise IRError("expected a type, such as f32[n, 4], i64[()] or opaque")
        buffer = Buffer(literal(spelling, str, name), TYPES[dtype], self.indices(shape), literal(place, str, ""))
        if strides is not None:
            self.strides[buffer] = self.indices(strides)
        if literal(spare, bool):
            self.donated.add(buffer)
        for table, other in ((self.bases, base), (self.homes, home)):
            if other is not None:
                table[buffer] = self.typed(other, Buffer)
        return self.declare(name, buffer)

    def statement(self, statement: ast.stmt) -> None:
        made: Statement
        match statement:
            case ast.FunctionDef(name):
                self.declare(name, _Function(self.module).read(statement))
                return
            case ast.Assign([ast.Name(name)], value) if callee(value) == "constant":
                self.constants[self.declaration(name, *arguments(value, "type"))] = None
                return
            case ast.Assign([ast.Name(name)], value) if _is_type(value):
                self.declaration(name, value)
                return
            case ast.Expr(value) if callee(value) == "update":
                target, final = (self.typed(node, Buffer) for node in arguments(value, "input final"))
                self.updates[target] = final
                return
            case ast.For():
                made = _Loops(self).read([statement])
            case ast.With([ast.withitem(ast.Call(ast.Name("nest"), [], []), None)], body):
                made = _Loops(self).read(body)
            case ast.AnnAssign(ast.Name(name), annotation, ast.Call() as call):
                made = self.call(call, self.declaration(name, annotation))
            case ast.Assign([results], ast.Call() as call):
                made = self.call(call, self.results(results))
            case ast.Expr(ast.Call() as call):
                made = self.call(call, None)
            case _:
                raise IRError("expected a declaration, a call, `for ... in loops(...)` or `with nest()`")
        self.body.append(made)
        self.module.places[made] = statement

    def results(self, node: ast.expr) -> Operand:
        if isinstance(node, ast.Tuple):
            return tuple(map(self.results, node.elts))
        return None if word(node) == "_" else self.operand(node)

    def call(self, node: Any, results: Operand) -> Call:
        role = bases = pure = aliases = origin = None
        if callee(node) == "call":
            node, role, bases, pure, aliases, origin = arguments(node, "call", "role bases pure aliases origin")
        if not isinstance(node, ast.Call):
            raise IRError("expected a call, such as aten.mm.default(a, b)")
        pairs = () if bases is None else self.operand(bases)
        if not isinstance(pairs, tuple) or not all(_is_pair_of_buffers(pair) for pair in pairs):
            raise IRError("bases are pairs of buffers, as in ((copy, base),)")
        kwargs = []
        for keyword in node.keywords:
            match keyword:
                case ast.keyword(None, ast.Dict([ast.Constant(str(name))], [value])) | ast.keyword(str(name), value):
                    kwargs.append((name, self.operand(value)))
                case _:
                    raise IRError('a keyword is written name=value, or **{"name": value}')
        args, role = tuple(map(self.operand, node.args)), literal(role, str, "library")
        flags = literal(pure, bool, True), literal(aliases, bool, False)
        return Call(self.target(node.func), args, tuple(kwargs), results, role, _origin(origin), pairs, *flags)

    def target(self, node: ast.expr) -> str | Opaque:
        if callee(node) == "operator":
            return literal(arguments(node, "name")[0], str)
        path: list[str] = []
        while isinstance(node, ast.Attribute):
            path.insert(0, node.attr)
            node = node.value
        return ".".join([node.id, *path]) if path and isinstance(node, ast.Name) else self.typed(node, Opaque)

    def operand(self, node: ast.expr) -> Operand:
        with self.source.at(node):
            match node:
                case ast.Tuple(items) | ast.List(items):
                    return tuple(map(self.operand, items))
                case ast.Constant(None | str() as value):
                    return value
                case ast.Name(name) if name in TYPES:
                    return TYPES[name]
                case ast.Attribute(ast.Name("torch"), name) if name in FORMATS:
                    return FORMATS[name]
                case ast.Call(ast.Name("device")):
                    try:
                        return torch.device(literal(arguments(node, "name")[0], str))
                    except (RuntimeError, TypeError, UnicodeError):
                        raise IRError('expected a device, such as device("cuda:0")') from None
                case ast.Call(ast.Name("complex")):
                    parts = map(self.host.meaning, arguments(node, "real imag"))
                    return complex(*(constant(part, torch.float64).value for part in parts))
                case ast.Call(ast.Name("view")):
                    buffer, shape, strides, offset = arguments(node, "buffer shape strides", "offset")
                    start = 0 if offset is None else self.host.index(offset)
                    return View(self.typed(buffer, Buffer), self.indices(shape), self.indices(strides), start)
            meaning = self.host.meaning(node)
            if is_index(meaning):
                return normal(meaning)
            if not isinstance(meaning, bool | float | Buffer | Opaque | Program):
                raise IRError("only a nest computes values: this cannot be passed or returned")
            return meaning


def _is_type(node: ast.expr) -> bool:
    head = node.func if isinstance(node, ast.Call) else node
    return isinstance(head, ast.Subscript) or word(head) == "opaque"


def _is_pair_of_buffers(operand: Operand) -> bool:
    return isinstance(operand, tuple) and [type(member) for member in operand] == [Buffer, Buffer]


class _Loops:
    """One nest."""

    def __init__(self, function: _Function) -> None:
        self.source, self.bases = function.source, function.bases
        self.reader = Expressions(self.source, function.names, function.module.combines)
        self.effects: list[Effect] = []
        self.origins: list[Origin] = []

    def read(self, body: Sequence[ast.stmt]) -> Nest:
        self.block(body, (), ())
        return Nest(tuple(self.effects), tuple(self.origins))

    def block(self, body: Sequence[ast.stmt], axes: tuple[Axis, ...], conditions: Guard) -> None:
        for statement in _statements(body):
            with self.source.at(statement):
                self.statement(statement, axes, conditions)

    def statement(self, statement: ast.stmt, axes: tuple[Axis, ...], conditions: Guard) -> None:
        reader = self.reader

        def store(target: ast.expr, value: ast.expr, combine: str | None) -> None:
            element = reader.element(target)
            if element is None:
                raise self.source.error(target, "expected an element of a declared buffer, as in y[i]")
            buffer, index = element
            stored = as_value(reader.meaning(value), buffer.dtype)
            self.effects.append(Store(buffer, axes, index, stored, conditions, self.bases.get(buffer), combine))

        match statement:
            case ast.For(targets, ast.Call(ast.Name("loops" | "range" as function), extents, []), body, []):
                if len(members(targets)) != len(extents) or (function == "range" and len(extents) != 1):
                    raise IRError("a loop needs one extent for each of its variables, as in `for i, j in loops(m, n)`")
                inner = tuple(map(reader.enter, members(targets), [reader.index(extent) for extent in extents]))
                self.block(body, axes + inner, conditions)
                del reader.loops[len(axes) :]
            case ast.If(test, body, []):
                self.block(body, axes, conjunction([Condition(conditions), Condition(reader.guard(test))]).guard)
            case ast.Assign([target], value):
                if isinstance(target, ast.Subscript) and reader.element(target):
                    store(target, value, None)
                else:
                    reader.assign(target, value)
            case ast.AugAssign(target, ast.Add() | ast.Mult() as sign, value):
                store(target, value, "add" if isinstance(sign, ast.Add) else "mul")
            case ast.Expr(call) if callee(call) == "accumulate":
                target, combine, value = arguments(call, "element combine value")
                store(target, value, word(combine) or "")
            case ast.Expr(call) if callee(call) == "check":
                value, below, wrap, message, origin = arguments(call, "value below", "wrap message origin")
                if conditions:
                    raise IRError("`if` guards only stores: check where(holds(...), value, 0) outside it")
                text = literal(message, str, Check.MESSAGE)
                self.effects.append(
                    Check(axes, reader.value(value), *reader.limits(below, wrap), text, _origin(origin))
                )
            case ast.Expr(call) if callee(call) == "origin":
                self.origins.append(Origin(*(literal(part, str, "") for part in arguments(call, "operator", "line"))))
            case _:
                raise IRError("expected a store, a temporary, a check, `for ... in loops(...)`, or `if` without `else`")
