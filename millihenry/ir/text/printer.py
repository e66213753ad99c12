"""Programs as text: a subset of Python that `ir.parser` reads back. Ill-formed programs print too, for debugging."""

import keyword
from collections.abc import Iterator

import sympy
import torch

from millihenry.ir.index.arithmetic import dense_strides, size
from millihenry.ir.index.atoms import Size
from millihenry.ir.program import Call, Nest, Opaque, Operand, Program, View, operands_in, pinned, sizes_in
from millihenry.ir.text.nests import Names, NestPrinter
from millihenry.ir.text.notation import (
    INDENT,
    TYPE_NAMES,
    VERSION,
    applied,
    index_text,
    listed,
    origin_text,
    quoted,
    tuple_text,
)
from millihenry.ir.values import Buffer


def to_text(program: Program) -> str:
    printer = _Printer()
    body = printer.program(program, "program")
    strides = (tuple(program.strides.get(x, ())) for x in program.inputs if isinstance(x, Buffer))
    implied = set(sizes_in((program.inputs, *strides)))
    sizes = [
        f"{name} = {declaration}"
        for key, name in printer.names.given.items()
        if isinstance(key, Size) and ((declaration := _size_text(key, name)) != "size()" or key not in implied)
    ]
    sections = [[f"version = {VERSION}", *sizes], *printer.nests.combines, body]
    return "\n\n".join("\n".join(lines) for lines in sections) + "\n"


def _is_word(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _size_text(of: Size, name: str) -> str:
    return applied(
        "size",
        low=None if of.low == 0 else str(of.low),
        high=None if of.high is None else str(of.high),
        hint=None if of is size(of.name, of.low, of.high) else str(of.hint),
        name=None if name == of.name else quoted(of.name),
    )


class _Printer:
    """Everything outside loop nests."""

    def __init__(self) -> None:
        self.names = Names()
        self.nests = NestPrinter(self.names)

    def program(self, program: Program, name: str) -> list[str]:
        fixed, defined = pinned(program), set[Program]()

        def kind(of: Buffer | Opaque, base: Buffer | None = None) -> str:
            options = {"name": None if self.names.of(of) == of.name else quoted(of.name)}
            head = "opaque"
            if isinstance(of, Buffer):
                head = f"{TYPE_NAMES[of.dtype]}[{listed([self.operand(extent) for extent in of.shape])}]"
                strides = program.strides.get(of)
                implied = strides is None or (of in fixed and tuple(strides) == dense_strides(of.shape))
                options |= {
                    "strides": None if implied else self.operand(tuple(strides or ())),
                    "place": quoted(of.place) if of.place else None,
                    "base": None if base is None else self.names.of(base),
                    "donated": "True" if of in program.donated else None,
                    "home": self.names.of(program.homes[of]) if of in program.homes else None,
                }
            return applied(head, **options) if any(options.values()) else head

        parameters = {}
        for operand in program.inputs:
            if isinstance(operand, Buffer | Opaque | Size) and self.names.of(operand) not in parameters:
                parameters[self.names.of(operand)] = "size" if isinstance(operand, Size) else kind(operand)
            else:
                parameters[self.names.fresh("_")] = applied("given", self.operand(operand))
        lines = [f"{self.names.of(key)} = constant({kind(key)})" for key in program.constants]
        for statement in program.body:
            bases = dict(statement.bases)
            if isinstance(statement, Nest):
                lines += (f"{self.names.of(b)} = {kind(b, bases.get(b))}" for b in dict.fromkeys(statement.writes))
                lines += self.nests.nest(statement)
                continue
            lines += self.definitions((statement.args, statement.kwargs), defined)
            made = [x for x in (*bases, *operands_in(statement.results)) if isinstance(x, Buffer | Opaque)]
            target = self.results(statement.results)
            if made and made[-1] is statement.results:
                target += f": {kind(made.pop())}"
            lines += (f"{self.names.of(x)} = {kind(x)}" for x in made)
            lines.append(("" if statement.results is None else f"{target} = ") + self.call(statement))
        lines += (applied("update", *map(self.names.of, pair)) for pair in program.updates.items())
        lines += self.definitions(program.outputs, defined)
        outputs = [self.operand(output) for output in program.outputs]
        lines.append(
            "return " + (tuple_text(outputs) if len(outputs) == 1 and outputs[0][0] == "(" else listed(outputs))
        )
        signature = [f"{parameter}: {annotation}" for parameter, annotation in parameters.items()]
        header = [f"def {name}({', '.join(signature)}):"]
        if len(header[0]) > 120:
            header = [f"def {name}(", *(f"{INDENT}{parameter}," for parameter in signature), "):"]
        return [*header, *(INDENT + line for line in lines)]

    def definitions(self, operands: Operand, defined: set[Program]) -> Iterator[str]:
        for nested in operands_in(operands):
            if isinstance(nested, Program) and nested not in defined:
                defined.add(nested)
                yield from self.program(nested, self.names.given.setdefault(nested, self.names.fresh("body")))

    def results(self, results: Operand) -> str:
        if isinstance(results, tuple):
            return tuple_text([self.results(result) for result in results])
        return "_" if results is None else self.operand(results)

    def call(self, call: Call) -> str:
        if isinstance(call.target, Opaque):
            function = self.names.of(call.target)
        elif "." in call.target and all(map(_is_word, call.target.split("."))):
            function = call.target
        else:
            function = applied("operator", quoted(call.target))
        keywords = (
            f"{name}={self.operand(value)}" if _is_word(name) else f"**{{{quoted(name)}: {self.operand(value)}}}"
            for name, value in call.kwargs
        )
        text = applied(function, *map(self.operand, call.args), *keywords)
        options = {
            "role": None if call.role == "library" else quoted(call.role),
            "bases": self.operand(call.bases) if call.bases else None,
            "pure": None if call.pure else "False",
            "aliases": "True" if call.aliases else None,
            "origin": origin_text(call.origin),
        }
        return applied("call", text, **options) if any(options.values()) else text

    def operand(self, operand: Operand) -> str:
        match operand:
            case tuple():
                return tuple_text([self.operand(member) for member in operand])
            case Buffer() | Opaque() | Program():
                return self.names.of(operand)
            case View(buffer, shape, strides, offset):
                return applied("view", *map(self.operand, (buffer, shape, strides, offset)[: 3 + (offset != 0)]))
            case sympy.Expr():
                return index_text(operand, self.names.of)
            case str():
                return quoted(operand)
            case complex():
                return applied("complex", repr(operand.real), repr(operand.imag))
            case torch.dtype():
                return TYPE_NAMES[operand]
            case torch.device():
                return applied("device", quoted(str(operand)))
        return str(operand)
