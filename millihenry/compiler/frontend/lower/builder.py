"""What a lowering writes its statements with."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch

from millihenry.compiler.frontend import torch_private
from millihenry.compiler.frontend.lower.settings import Settings
from millihenry.compiler.frontend.lower.strided import same_addresses
from millihenry.compiler.frontend.lower.tensor import At, Meta, Tensor
from millihenry.ir.access import as_view
from millihenry.ir.index.arithmetic import Guard, dense_strides, linearise, loops, minimum, normal, size
from millihenry.ir.index.atoms import Axis, Index, Size
from millihenry.ir.ops import DTYPES
from millihenry.ir.program import Call, Check, Nest, Opaque, Operand, Origin, Statement, Store, View, buffers_in
from millihenry.ir.values import Buffer, Load, Value, cast, indirect

aten = torch.ops.aten
Role = Literal["library", "fallback", "host"]

OUT_OF_BOUNDS = "index {index} is out of bounds for a dimension with size {size}"
_EAGER: Any = object()
_PLAIN = (type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


class Builder:
    """One program in the making. `node`, `origin` and `result` describe the operator that is being lowered."""

    node: torch.fx.Node
    origin: Origin
    index: Callable[[int | torch.SymInt], Index]  # for a number in one of the graph's fake tensors
    inference = False  # the graph has no backward, and is not one
    escapes: bool  # an output of the graph shares the result's storage
    # Eager's result: a Meta for a tensor, an index for an integer, None, or a tuple of those. A data-dependent size in
    # it is not yet bound. Either have a call return it, or return a tensor with a shape of your own to define it.
    result: Any

    def __init__(self, device: torch.device, settings: Settings, numbers: Iterator[int] | None = None) -> None:
        self.device, self.settings = device, settings
        self.origin, self.result = Origin(""), None
        self.numbers = numbers or itertools.count()  # shared with nested programs, so that names never clash
        self.body: list[Statement] = []
        self.strides: dict[Buffer, At] = {}  # of the pinned buffers
        self.eager: dict[Buffer, At] = {}  # the strides that eager gives the buffers that are in the graph
        self.constants: dict[Buffer | Opaque, Any] = {}
        self.copies: dict[tuple[Any, At], Buffer] = {}
        self.borrowed: set[Buffer] = set()  # inputs, constants and aliases, whose storage may be more than they show
        self.foreseen: dict[torch.fx.Node, Tensor] = {}  # later nodes whose results a lowering has already made
        self.seeds_per_call = 1  # how many seeds one call should draw
        self.seeds: list[Value] = []  # drawn, and not yet used

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that undoes everything built from now on."""
        tables: list[dict[Any, Any]] = [self.strides, self.eager, self.constants, self.copies, self.foreseen]
        statements, lengths, seeds = len(self.body), [len(table) for table in tables], self.seeds

        def restore() -> None:
            del self.body[statements:]
            self.seeds = seeds
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem()

        return restore

    def name(self, stem: str = "") -> str:
        stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in stem or self.origin.op).strip("_")
        return f"{stem if stem[:1].isalpha() else 'v' + stem}_{next(self.numbers)}"

    def new_buffer(self, shape: Sequence[Index], dtype: torch.dtype, place: str = "") -> Buffer:
        return Buffer(self.name(), dtype, tuple(map(normal, shape)), place)

    # Nests

    def nest(self, *effects: Store | Check) -> None:
        self.body.append(Nest(effects, (self.origin,)))

    def store(self, x: Tensor) -> Tensor:
        """Computes `x` into a new buffer."""
        return self.store_all([x])[0]

    def store_all(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Computes the tensors in one nest, as those that share a fold must be."""
        stores = []
        for x in tensors:
            axes = loops(x.shape)
            stores.append(Store(self.new_buffer(x.shape, x.dtype), axes, axes, cast(x[axes], x.dtype)))
        self.nest(*stores)
        return [Tensor.of(store.buffer) for store in stores]

    def buffer(self, x: Tensor) -> Buffer:
        """A buffer that holds just `x`: its own, if it has one."""
        buffer = (x if x.whole else self.store(x)).buffer
        assert buffer is not None
        return buffer

    def check(
        self, axes: Sequence[Axis], value: Value, below: Index, wrap: Index = 0, message: str = OUT_OF_BOUNDS
    ) -> Index:
        """`value` as an index, which is checked at every point of `axes`."""
        self.nest(Check(tuple(axes), value, normal(below), normal(wrap), message, self.origin))
        return indirect(value, below, wrap)

    def checked(
        self, indices: Tensor, below: Index, wrap: Index = 0, message: str = OUT_OF_BOUNDS
    ) -> Callable[[Sequence[Index]], Index]:
        """Checks a whole tensor of indices, and returns a function from a position in it to the index there."""
        axes = loops(indices.shape)
        self.check(axes, indices[axes], below, wrap, message)
        return lambda at: indirect(indices[at], below, wrap)

    # Layouts

    def pin(self, buffer: Buffer, strides: Sequence[Index]) -> bool:
        """Gives a buffer these strides, unless it has others. Says whether it has them now."""
        return same_addresses(buffer.shape, self.strides.setdefault(buffer, tuple(strides)), tuple(strides))

    def require(self, x: Tensor, strides: Sequence[Index] | None = None) -> Buffer | View:
        """`x` in memory with these strides (by default eager's), for a call. It is copied only if it must be."""
        strides = tuple(strides or x.strides or dense_strides(x.shape))
        overlaps = any(stride == 0 and size not in (0, 1) for size, stride in zip(x.shape, strides, strict=True))
        if (
            x.whole
            and x.buffer is not None
            and (x.buffer in self.strides or not overlaps)
            and self.pin(x.buffer, strides)
        ):
            return x.buffer if self.strides[x.buffer] == strides else View(x.buffer, x.shape, strides, 0)
        view = self.strided(x, like=strides)
        if view is not None:
            return view
        if overlaps:
            distinct = [1 if stride == 0 else size for size, stride in zip(x.shape, strides, strict=True)]
            return View(self.copy(x.reindex(distinct, lambda at: at), strides), x.shape, strides, 0)
        key = (x.buffer if x.whole else x, strides)
        if key not in self.copies:
            self.copies[key] = self.copy(x, strides)
        return self.copies[key]

    def strided(self, x: Tensor, like: At | None = None) -> View | None:
        """`x` as a real alias of its buffer, if it can be one, with the strides `like` or else with any."""
        buffer = x.buffer
        if buffer is None:
            return None
        base = self.strides.get(buffer) or self.eager.get(buffer) or dense_strides(buffer.shape)
        found: tuple[At, Index] | None = None
        if x.aliases and x.strides is not None and same_addresses(buffer.shape, base, self.eager[buffer]):
            found = x.strides, self.offset(x)
        elif isinstance(element := x[(axes := loops(x.shape))], Load) and not element.guard:
            found = as_view(linearise(element.index, base), axes)
        if found is None or x.dtype != buffer.dtype or not same_addresses(x.shape, found[0], like or found[0]):
            return None
        self.pin(buffer, base)
        return View(buffer, x.shape, like or found[0], found[1])

    def offset(self, x: Tensor) -> Index:
        """Where a tensor of the graph starts, counted from its buffer's start in eager's layout."""
        first = x[(0,) * x.ndim]
        return linearise(first.index, self.eager[first.buffer]) if isinstance(first, Load) else 0

    def alias(self, x: Tensor) -> Buffer | View:
        """A tensor of the graph just as eager has it, sharing storage with the other views of its buffer."""
        assert x.buffer is not None and x.strides is not None
        if x.whole:
            return self.require(x)
        base = self.require(Tensor.of(x.buffer, self.eager[x.buffer]))
        return View(base.buffer if isinstance(base, View) else base, x.shape, x.strides, self.offset(x))

    def copy(self, x: Tensor, strides: Sequence[Index]) -> Buffer:
        """A new buffer that holds `x` with these strides."""
        place = x.buffer.place if x.buffer is not None else ""
        if x.dtype in DTYPES.values() and not place:
            x = self.store(x)
        else:  # out of a kernel's reach
            meta = Meta(x.shape, x.dtype, tuple(strides), place)
            device = torch.device(place) if place else self.device
            blank = self.call(
                aten.empty_strided.default, x.shape, strides, dtype=x.dtype, device=device, result=meta, role="host"
            )
            x = self.call(aten.copy.default, blank, self.strided(x), result=meta, role="host")
        buffer = self.buffer(x)
        self.pin(buffer, strides)
        return buffer

    # Calls

    def call(
        self,
        target: Any,
        /,
        *args: Any,
        result: Any = _EAGER,
        role: Role = "library",
        bases: Sequence[tuple[Buffer, Buffer]] = (),
        pure: bool = True,
        aliases: bool = False,
        keywords: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Has the host call an operator, a function of the runtime by name, or any other callable.

        Tensors are passed with eager's strides; pass what `require` gives for others. `result` describes what comes
        back, as `self.result` does, which is the default. It is returned with a Tensor in place of each Meta.
        """
        if isinstance(target, torch_private.OpOverload):
            target = str(target)
        elif not isinstance(target, str | Opaque):
            target = self.opaque(target)
        positional = self.operand(args)
        named = tuple((name, self.operand(value)) for name, value in (kwargs | (keywords or {})).items())
        # An argument that aliases a mutated one sees the writes. In training, equal tensors may have been merged.
        shared = {old: new for new, old in bases if self.inference and self.strides[old] == self.strides[new]}
        positional, named = _replaced((positional, named), shared) if shared else (positional, named)
        results, tensors = self._results(self.result if result is _EAGER else result)
        self.body.append(Call(target, positional, named, results, role, self.origin, tuple(bases), pure, aliases))
        if aliases:
            self.borrowed.update(buffers_in(results))
        return tensors

    def operand(self, argument: Any) -> Operand:
        if isinstance(argument, Tensor):
            return self.require(argument)
        if isinstance(argument, list | tuple):
            return tuple(map(self.operand, argument))
        is_ours = type(argument).__module__.startswith(("millihenry.ir", "sympy"))
        return argument if is_ours or isinstance(argument, _PLAIN) else self.opaque(argument)

    def opaque(self, constant: Any) -> Opaque:
        name = Opaque(self.name("constant"))
        self.constants[name] = constant
        return name

    def _results(self, result: Any) -> tuple[Operand, Any]:
        if isinstance(result, Meta):
            buffer = self.new_buffer(result.shape, result.dtype, result.place)
            self.strides[buffer] = self.eager[buffer] = result.strides
            return buffer, Tensor.of(buffer, result.strides)
        if isinstance(result, list | tuple):
            pairs = [self._results(member) for member in result]
            return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)
        return result if isinstance(result, Size | Opaque) else None, result

    def new_size(self, low: int | None = 0, high: int | None = None, hint: int = 1024) -> Size:
        return size(self.name("u"), low, high, hint)

    def item(self, x: Tensor, into: Size | None = None) -> Size:
        """Reads a 0-d integer tensor on the host, which waits for the device. By default it may have any value."""
        result = self.new_size(None) if into is None else into
        return self.call(aten._local_scalar_dense.default, x, result=result, role="host")

    def demand(self, conditions: Guard, message: str) -> None:
        """Has the host raise unless a guard on sizes holds."""
        if conditions:
            holds = self.call("operator.ge", minimum(*conditions), 0, result=Meta.number(torch.bool), role="host")
            message = f"{message}\n  in {self.origin.op}" + (f", at {self.origin.line}" if self.origin.line else "")
            self.call(aten._assert_scalar.default, holds, message, result=None, role="host", pure=False)


def _replaced(operand: Operand, buffers: dict[Buffer, Buffer]) -> Operand:
    if isinstance(operand, tuple):
        return tuple(_replaced(member, buffers) for member in operand)
    if isinstance(operand, View):
        return replace(operand, buffer=_replaced(operand.buffer, buffers))
    return buffers.get(operand, operand) if isinstance(operand, Buffer) else operand
