"""Checks that a program is well formed. It does not prove loads in range: it only refuses those that cannot be."""

from collections.abc import Iterable, Sequence

from millihenry.ir.binding import bindings
from millihenry.ir.index.arithmetic import extreme, linear
from millihenry.ir.index.atoms import Axis, Index, Size, axes_of, varies
from millihenry.ir.index.ranges import at_most
from millihenry.ir.ops import DTYPES, kind
from millihenry.ir.program import (
    STORE_COMBINES,
    Call,
    Check,
    Effect,
    Nest,
    Opaque,
    Operand,
    Program,
    Statement,
    Store,
    View,
    buffers_in,
    operands_in,
    sizes_in,
)
from millihenry.ir.sorting import lexicographic
from millihenry.ir.text.notation import index_text
from millihenry.ir.values import Apply, Buffer, Fold, IRError, Load, Node, Param, Sort, Value, reapply


class IllFormed(IRError):
    """Names the fault, and holds the statement (or else the program) that has it."""

    def __init__(self, message: str, culprit: Statement | Program | None = None) -> None:
        super().__init__(message)
        self.culprit = culprit


def verify(program: Program) -> None:
    """Raise IRError, naming the statement and the fault, unless the program is well formed."""
    _Verifier(program, set()).run()


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise IRError(fault)


def _describe(statement: Statement) -> str:
    if isinstance(statement, Call):
        return f"the call of {getattr(statement.target, 'name', statement.target)}"
    written = ", ".join(buffer.name for buffer in dict.fromkeys(statement.writes))
    return f"the nest that writes {written or 'nothing'}"


class _Verifier:
    def __init__(self, program: Program, sizes: set[Size]) -> None:
        self.program, self.sizes = program, sizes
        self.born: dict[Buffer | Opaque, int] = {}  # the statement that defines it, from 1; 0 for inputs and constants
        self.last_read: dict[Buffer | Opaque, int] = {}
        self.nested: set[Program] = set()
        self.now = 0

    def run(self) -> None:
        program = self.program
        culprit: Statement | Program = program
        try:
            where = "the inputs"
            self.define([*program.inputs, *program.constants])
            for culprit in program.body:
                self.now += 1
                where = f"statement {self.now}, {_describe(culprit)}"
                if isinstance(culprit, Nest):
                    self.nest(culprit)
                else:
                    self.call(culprit)
            where, culprit = "the outputs", program
            self.now += 1
            self.use(program.outputs)
            where = "the updates"
            self.updates()
            where = "the homes"
            self.homes()
        except IRError as error:
            raise IllFormed(f"{where}: {error}", getattr(error, "culprit", culprit)) from None

    def host_knows(self, indices: Iterable[Index]) -> None:
        for index in indices:
            _require(not varies(index), "a size may not depend on a loop axis or on loaded data")
            for size in sizes_in(index):
                _require(size in self.sizes, f"the size {size.name} is not bound")

    def define(self, operands: Sequence[Operand], binding: bool = True) -> None:
        if binding:
            self.sizes.update([found.size for found in bindings(operands, self.program.strides, self.sizes)])
        for operand in operands:
            if isinstance(operand, Buffer | Opaque):
                _require(operand not in self.born, f"{operand.name} is written twice")
                self.born[operand] = self.now
            if isinstance(operand, Buffer):
                strides = self.program.strides.get(operand, operand.shape)
                _require(len(strides) == len(operand.shape), f"{operand.name} needs one stride for each dimension")
                _require(operand.place != "python" or not strides, f"{operand.name} is a number, so it has no shape")
                _require(
                    not any(type(n) is int and n < 0 for n in operand.shape), f"{operand.name} has a negative size"
                )
                self.host_knows((*operand.shape, *strides))
            else:
                self.host_knows(sizes_in(operand))

    def use(self, operands: Operand) -> None:
        for operand in operands_in(operands):
            if isinstance(operand, View):
                _require(len(operand.shape) == len(operand.strides), "a view needs one stride for each dimension")
                self.host_knows((*operand.shape, *operand.strides, operand.offset))
                operand = operand.buffer
            if isinstance(operand, Buffer | Opaque):
                _require(operand in self.born, f"{operand.name} is used before it is defined")
                self.last_read[operand] = self.now
            elif not isinstance(operand, Program):
                self.host_knows(sizes_in(operand))
            elif operand not in self.nested:
                self.nested.add(operand)
                _Verifier(operand, set(self.sizes)).run()

    def base(self, buffer: Buffer, base: Buffer) -> None:
        alike = (buffer.dtype, buffer.shape) == (base.dtype, base.shape)
        _require(alike, f"{buffer.name} has another shape or dtype than its base {base.name}")

    def call(self, call: Call) -> None:
        arguments = (call.args, call.kwargs)
        _require(call.role in ("library", "fallback", "host"), f"unknown role {call.role!r}")
        for buffer, base in call.bases:
            self.use(base)
            self.base(buffer, base)
            _require(buffer in buffers_in(arguments), f"{buffer.name} has a base but is not an argument")
            self.define([buffer], binding=False)
        self.use((call.target, arguments))
        results = [result for result in operands_in(call.results) if result is not None]
        _require(all(isinstance(x, Buffer | Size | Opaque) for x in results), "a result is a buffer, a size or opaque")
        self.define(results)

    def nest(self, nest: Nest) -> None:
        written = dict.fromkeys(nest.writes)
        for buffer in nest.reads:
            _require(buffer not in written, f"it reads {buffer.name}, which it writes")
            _require(not (buffer.place and buffer.shape), f"{buffer.name} is on {buffer.place}, and is not 0-d")
        for buffer in (*nest.reads, *written):
            _require(buffer.dtype in DTYPES.values(), f"a nest cannot handle {buffer.name}, of {buffer.dtype}")
        self.use(nest.reads)
        self.host_knows(nest.sizes)
        self.define(list(written), binding=False)
        bases = {store.buffer: store.base for store in nest.stores}
        for effect in nest.effects:
            _loops(effect)
            if isinstance(effect, Check):
                _require(kind(effect.value.dtype) == "i", f"a check takes an integer, not {effect.value.dtype}")
            else:
                _require(
                    effect.base is bases[effect.buffer], f"the stores to {effect.buffer.name} differ in their base"
                )
                self.store(effect)
        runs = all(axis.extent != 0 for axis in nest.axes)
        for node in nest.nodes:
            _node(node, runs)

    def store(self, store: Store) -> None:
        buffer = store.buffer
        _access(buffer, store.index, not store.guard and all(axis.extent != 0 for axis in store.axes))
        _require(
            store.value.dtype == buffer.dtype, f"it stores {store.value.dtype} in {buffer.name}, of {buffer.dtype}"
        )
        _require(store.combine in (None, *STORE_COMBINES), f"a store combines by one of {', '.join(STORE_COMBINES)}")
        if store.base is None:
            _require(store.combine is None, f"the store to {buffer.name} has a combine but no base")
        else:
            self.base(buffer, store.base)

    def updates(self) -> None:
        inputs = set(buffers_in(self.program.inputs))
        for target, final in self.program.updates.items():
            _require(target in inputs, f"{target.name} is not an input")
            self.use(final)
            alike = (target.dtype, target.shape) == (final.dtype, final.shape)
            _require(alike, f"{final.name} has another shape or dtype than {target.name}")

    def homes(self) -> None:
        program = self.program
        inputs = set(buffers_in(program.inputs))
        for buffer in program.donated:
            _require(buffer in inputs, f"{buffer.name} is donated, but is not an input")
        callers = inputs - program.donated - program.updates.keys()
        for buffer, home in program.homes.items():
            _require(home not in callers, f"{buffer.name} would overwrite {home.name}, which is not donated")
            born = self.born.get(buffer, 0)
            _require(born, f"no statement writes {buffer.name}")
            _require(self.born.get(home, born) < born, f"{home.name} is not defined before {buffer.name}")
            _require(home not in program.constants, f"{buffer.name} would overwrite the constant {home.name}")
            _require(home.place == buffer.place, f"{buffer.name} and {home.name} are in different places")
            last = self.last_read.get(home, 0)
            returned_as_updated = last == self.now and home in program.updates
            _require(last <= born or returned_as_updated, f"{home.name} is still needed after {buffer.name} takes it")


def _loops(effect: Effect) -> None:
    bound: set[Axis] = set()
    for axis in effect.axes:
        _require(axis not in bound, f"the axis {axis.name} is bound twice")
        bound.add(axis)
        for other in axis.axes - bound:
            _require(other not in effect.axes, f"the ragged axis {axis.name} comes before {other.name}, which it uses")
    unbound = sorted(axis.name for axis in (effect.value.axes | axes_of(*effect.indices)) - bound)
    _require(not unbound, f"no loop binds the axis {', '.join(unbound)}")


def _node(node: Node, runs: bool) -> None:
    match node:
        case Param():
            raise IRError("a parameter is used outside its combine function")
        case Load(buffer, index, conditions):
            _access(buffer, index, runs and not conditions)
        case Apply(op, operands, dtype):
            _require(reapply(node, operands).dtype == dtype, f"{op} does not give {dtype}")
        case Sort(combine, axis, operands, at):
            _require(
                combine is lexicographic(tuple(_dtypes(operands))), "a sort has another order than that of its tuples"
            )
            _require(not (runs and _leaves(at, axis.extent)), "a sort is read beyond its ends")
        case Fold(combine, _, operands, at):
            _require(_dtypes(operands) == _dtypes(combine.results), "a fold has other dtypes than its combine function")
            _require(at is not None or combine.identity, "a reduction needs a combine function with an identity")
            _require(at is None or not node.order, "only a reduction can have a fixed order")


def _dtypes(values: Sequence[Value]) -> list[object]:
    return [value.dtype for value in values]


def _access(buffer: Buffer, index: Sequence[Index], always: bool) -> None:
    """`always` says that the access happens at every point of its axes."""
    _require(len(index) == len(buffer.shape), f"{buffer.name} has {len(buffer.shape)} dimensions, not {len(index)}")
    for dim, (position, size) in enumerate(zip(index, buffer.shape, strict=True)):
        if always and _leaves(position, size):
            text = index_text(position, lambda leaf: getattr(leaf, "name", "indirect(...)"))
            raise IRError(f"the index {text} is out of range for dimension {dim} of {buffer.name}")


def _leaves(position: Index, size: Index) -> bool:
    """Whether the position is sure to leave `range(size)`. Only a sum of plain axes is sure to reach its extremes."""
    low = high = position
    if all(len(m) < 2 and all(isinstance(a, Axis) and not varies(a.extent) for a in m) for m in linear(position)):
        low, high = extreme(position, False), extreme(position, True)
    if any(axis.extent == 0 for axis in axes_of(position)):
        return False
    return (low is not None and at_most(low, -1)) or (high is not None and at_most(size, high))
