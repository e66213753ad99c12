"""The text of loop nests and of the combine functions in them, for `ir.printer`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import torch

from millihenry.ir.folds import simple_op
from millihenry.ir.index.arithmetic import Guard
from millihenry.ir.index.atoms import Atom, Axis, Binary, Index, Indirect, Size, atoms_of
from millihenry.ir.program import Check, Effect, Nest
from millihenry.ir.text.notation import (
    COMBINES,
    COMPARISON,
    INDENT,
    INFIX,
    RESERVED,
    TYPE_NAMES,
    UNARY,
    Text,
    applied,
    binary_text,
    condition_text,
    listed,
    origin_text,
    polynomial_text,
    quoted,
    tuple_text,
)
from millihenry.ir.values import (
    Apply,
    Buffer,
    Combiner,
    Const,
    Fold,
    IndexValue,
    Load,
    Node,
    Ordered,
    Param,
    Predicate,
    Projection,
    Sort,
    Value,
    const,
    indices_of,
    postorder,
)

LONG = 64  # characters; a longer subexpression gets a name
Item: TypeAlias = Any  # a Node or an Atom


def _number_text(constant: Const) -> str:
    """The shortest spelling that rounds to the same constant."""
    if constant.dtype.is_floating_point and constant.dtype != torch.float64:
        shorter = (float(f"{constant.value:.{digits}g}") for digits in range(1, 10))
        if len(constant.text) > 8:
            return next((repr(x) for x in shorter if const(x, constant.dtype) is constant), constant.text)
    return constant.text


class Names:
    """Distinct identifiers, as close as possible to the names that things have."""

    def __init__(self, outer: Names | None = None) -> None:
        self.given: dict[Any, str] = {}
        self.taken: set[str] = set()
        self.outer = outer.taken if outer else frozenset[str]()
        self.counts: Counter[str] = Counter()

    def of(self, key: Any) -> str:
        if key not in self.given:
            self.given[key] = self.fresh(re.sub(r"\W|^(?=\d)|^$", "_", key.name, flags=re.ASCII), "_")
        return self.given[key]

    def fresh(self, stem: str, separator: str = "") -> str:
        """With a separator, the stem itself if it is free. Otherwise the stem and a number."""
        name = stem if separator else ""
        while not name or name in self.taken or name in self.outer or name in RESERVED:
            name = f"{stem}{separator}{self.counts[stem] + bool(separator)}"
            self.counts[stem] += 1
        self.taken.add(name)
        return name


class NestPrinter:
    """Gathers the definitions of the combine functions that its nests use."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.combines: list[list[str]] = []
        self.combine_names: dict[Combiner, str] = {}

    def nest(self, nest: Nest) -> list[str]:
        for named in (*nest.reads, *nest.sizes):  # before the nest's own names, which must avoid them
            self.names.of(named)
        roots = [[*atoms_of(*effect.indices), effect.value] for effect in nest.effects]
        block = _Block(self, [root for some in roots for root in some])
        for effect in nest.effects:
            block.effect(effect)
        outermost = [line for line in block.lines if not line.startswith(INDENT)]
        if not nest.origins and len(outermost) == 1 and outermost[0].startswith("for "):
            return block.lines
        origins = [applied("origin", quoted(o.op), *([quoted(o.line)] if o.line else [])) for o in nest.origins]
        return ["with nest():", *(INDENT + line for line in [*origins, *block.lines] or ["pass"])]

    def combine(self, combine: Combiner) -> str:
        if combine not in self.combine_names:
            self.combine_names[combine] = _known_name(combine) or self.define(combine)
        return self.combine_names[combine]

    def define(self, combine: Combiner) -> str:
        name, block = f"combine{len(self.combines)}", _Block(self, combine.results)
        block.names = Names()  # a combine function sees none of the program's names
        parameters = []
        for slot, result in enumerate(combine.results * 2):
            side, member = divmod(slot, len(combine.results))
            parameter = block.texts[Param(slot, result.dtype)] = Text(f"{'ab'[side]}{member}")
            parameters.append(f"{parameter.source}: {TYPE_NAMES[result.dtype]}")
        block.prepare(combine.results, ())
        lines = [*block.lines, "return " + listed([block.texts[result].source for result in combine.results])]
        identity = combine.identity and tuple_text([_number_text(start) for start in combine.identity])
        header = ["@" + applied("combine", identity=identity or None), f"def {name}({', '.join(parameters)}):"]
        self.combines.append([*header, *(INDENT + line for line in lines)])
        return name


def _known_name(combine: Combiner) -> str | None:
    if len(combine.results) == 1 and not isinstance(combine, Ordered):
        return simple_op(combine) if combine.identity else None
    dtype = combine.results[0].dtype
    names = COMBINES if dtype.is_floating_point else () if dtype == torch.bool else ("argmax", "argmin")
    return next((name for name in names if COMBINES[name](dtype) is combine), None)


def _parts(item: Item) -> Sequence[Item]:
    """What an item's text mentions, once for each mention that could repeat work."""
    match item:
        case Apply(_, operands):
            return operands
        case Projection(fold):
            return [fold]
        case Fold(_, _, operands):
            return [*atoms_of(*indices_of(item)), *operands]
        case Indirect(source):
            return [source, *atoms_of(*item.operands)]
    return atoms_of(*(item.operands if isinstance(item, Atom) else indices_of(item)))


class _Block:
    """The lines of one nest. Each node is written once: a shared one is a temporary, known to the end of the nest.

    A temporary that varies along the axis of a fold takes that axis as a subscript, so that several folds can share it.
    """

    def __init__(self, printer: NestPrinter, roots: Sequence[Item]) -> None:
        self.printer, self.names = printer, Names(printer.names)
        self.lines: list[str] = []
        self.open: list[tuple[Axis, ...]] = []  # the axes of each `for` around the last line
        self.texts: dict[Item, Text] = {}
        self.uses, self.roots = Counter(roots), set(roots)
        items = list(postorder(roots, lambda item: False, _parts))
        self.uses.update(part for item in items for part in _parts(item))
        self.folded = {item.axis for item in items if isinstance(item, Fold)}

    def write(self, axes: Sequence[Axis], *lines: str) -> None:
        """Add lines under loops over `axes`, closing and opening `for` blocks to suit."""
        kept, rest = 0, tuple(axes)
        while kept < len(self.open) and rest[: len(self.open[kept])] == self.open[kept]:
            kept, rest = kept + 1, rest[len(self.open[kept]) :]
        del self.open[kept:]
        while rest:
            count = next((n for n, axis in enumerate(rest) if not axis.axes.isdisjoint(rest[:n])), len(rest))
            group, rest = rest[:count], rest[count:]
            loops = applied("loops", *(self.index(axis.extent) for axis in group))
            self.lines.append(f"{INDENT * len(self.open)}for {', '.join(map(self.names.of, group))} in {loops}:")
            self.open.append(group)
        self.lines += (INDENT * len(self.open) + line for line in lines)

    def effect(self, effect: Effect) -> None:
        axes = effect.axes
        for position, axis in enumerate(axes):
            self.prepare([axis], axes[:position])
        self.prepare([*atoms_of(*effect.indices), effect.value], axes)
        value = self.texts[effect.value].source
        if isinstance(effect, Check):
            message = quoted(effect.message) if effect.message != Check.MESSAGE else None
            limits = self.limits(effect.below, effect.wrap)
            self.write(axes, applied("check", value, **limits, message=message, origin=origin_text(effect.origin)))
            return
        element, sign = self.element(effect.buffer, effect.index), {None: "=", "add": "+=", "mul": "*="}
        if effect.combine in sign:
            line = f"{element} {sign[effect.combine]} {value}"
        else:
            line = applied("accumulate", element, str(effect.combine), value)
        self.write(axes, *([f"if {self.guard(effect.guard)}:", INDENT + line] if effect.guard else [line]))

    def prepare(self, roots: Iterable[Item], axes: Sequence[Axis]) -> None:
        """Give each item its text, and write the temporaries."""
        for item in postorder(roots, self.texts.__contains__, _parts):
            if item in self.texts:  # a member of a tuple, named with its fold
                continue
            text = self.texts[item] = self.text(item)
            if not self.deserves_name(item, text):
                continue
            free = sorted(item.axes, key=lambda axis: (len(axis.axes), axis.key))
            subscript = ", ".join(self.names.of(axis) for axis in free if axis in self.folded)
            named = [Projection(item, slot) for slot in range(len(item.operands))] if isinstance(item, Fold) else [item]
            for member in named:
                name = self.names.fresh("x" if isinstance(item, Atom) else "v")
                self.texts[member] = Text(f"{name}[{subscript}]" if subscript else name)
            targets = ", ".join(self.texts[member].source for member in named)
            extra = [axis for axis in free if axis not in axes]
            around = [*(axis for axis in axes if axis in free), *extra] if extra else axes
            self.write(around, f"{targets} = {text.source}")

    def deserves_name(self, item: Item, text: Text) -> bool:
        match item:
            case Size() | Axis() | Const() | Param():
                return False
            case Indirect():
                return True
            case Binary() | IndexValue():
                return len(text.source) > LONG
            case Fold():
                return len(item.operands) > 1
            case Projection() if item not in self.roots:
                return True
        return self.uses[item] > 1 or (len(text.source) > LONG and item not in self.roots)

    def index(self, index: Index) -> str:
        return polynomial_text(index, self.texts.__getitem__).source

    def guard(self, conditions: Guard) -> str:
        return " and ".join(condition_text(condition, self.texts.__getitem__) for condition in conditions)

    def element(self, buffer: Buffer, index: Sequence[Index]) -> str:
        return f"{self.printer.names.of(buffer)}[{listed([self.index(position) for position in index])}]"

    def limits(self, below: Index, wrap: Index) -> dict[str, str | None]:
        return {
            "below": self.index(below),
            "wrap": None if wrap == 0 else "True" if wrap == below else self.index(wrap),
        }

    def text(self, item: Item) -> Text:
        match item:
            case Size() | Axis():
                return Text((self.names if isinstance(item, Axis) else self.printer.names).of(item))
            case Binary():
                return binary_text(item, self.texts.__getitem__)
            case Indirect(source, below, wrap):
                return Text(applied("indirect", self.texts[source].source, **self.limits(below, wrap)))
            case Const(_, dtype):
                return Text(applied(TYPE_NAMES[dtype], _number_text(item)))
            case IndexValue(index):
                return Text(applied("index", self.index(index)))
            case Predicate(conditions):
                return Text(applied("holds", self.guard(conditions)))
            case Load(buffer, index, conditions):
                element = self.element(buffer, index)
                return Text(applied("load", element, when=self.guard(conditions)) if conditions else element)
            case Apply():
                return self.operation(item)
            case Projection(fold):
                return self.texts[fold]
            case Fold(combine, axis, operands, at, reverse):
                members = [self.texts[operand].source for operand in operands]
                body = members[0] if len(members) == 1 else tuple_text(members)
                elements = f"[{body} for {self.names.of(axis)} in range({self.index(axis.extent)})]"
                if isinstance(item, Sort):
                    return Text(applied("sort", elements, at=self.index(at)))
                arguments = self.printer.combine(combine), elements
                if at is None:
                    return Text(applied("reduce", *arguments))
                return Text(applied("scan", *arguments, at=self.index(at), reverse="True" if reverse else None))
        assert isinstance(item, Node)
        return Text(repr(item))  # a parameter outside its combine function

    def operation(self, node: Apply) -> Text:
        alike: Sequence[Value] = node.operands[node.op == "where" :]
        # A number takes the dtype of a value beside it.
        typed = next((x for x in alike if not isinstance(x, Const)), alike[0])
        texts = [
            Text(_number_text(x), UNARY) if isinstance(x, Const) and x is not typed else self.texts[x]
            for x in node.operands
        ]
        if node.op in INFIX:
            sign, binds = INFIX[node.op]
            return Text(f"{texts[0].at(binds + (binds == COMPARISON))} {sign} {texts[1].at(binds + 1)}", binds)
        if node.op in ("neg", "bit_not"):
            return Text(("-" if node.op == "neg" else "~") + texts[0].at(UNARY), UNARY)
        dtype, sources = TYPE_NAMES[node.dtype], [text.source for text in texts]
        if node.op == "bitcast":
            sources.append(dtype)
        return Text(applied(dtype if node.op == "cast" else node.op, *sources))
