"""Writes the host program: Python that allocates, launches, calls and frees."""

import functools
import itertools
import keyword
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from millihenry.codegen.horizontal import batched
from millihenry.codegen.kernel import Function
from millihenry.codegen.overlap import FIRST_WITH_OVERLAP, gains_from_overlap
from millihenry.codegen.variants import Chooser, Variant, kernel_name, shared_warps, variants
from millihenry.ir.access import bytes_moved
from millihenry.ir.binding import bindings
from millihenry.ir.dataflow import dead_after, peak_bytes
from millihenry.ir.forms import once_per_form
from millihenry.ir.index.arithmetic import loops
from millihenry.ir.index.atoms import Index, Size
from millihenry.ir.index.ranges import at_most
from millihenry.ir.ops import DTYPES
from millihenry.ir.program import Call, Nest, Opaque, Operand, Origin, Program, Store, View, buffers_in, operands_in
from millihenry.ir.text.notation import index_text
from millihenry.ir.values import Buffer, load
from millihenry.runtime.artifact import Artifact, Kernel
from millihenry.schedule.flatten import addressed, flat_buffers
from millihenry.schedule.space import independent_parts
from millihenry.schedule.target import target_of
from millihenry.schedule.tiling import Tiling

RESERVED = "torch device empty zeros view conform operator raise_faults run args stream scratch faults min max _"


@dataclass(frozen=True)
class Launch:
    """One launch of a generated kernel. Its bytes are estimated from the size hints."""

    kernel: Kernel
    bytes_moved: int
    origins: tuple[Origin, ...]
    function: Function  # in the kernel IR
    nest: Nest
    program: Program
    tiling: Tiling

    @property
    def name(self) -> str:
        return self.kernel.name

    @property
    def source(self) -> str:
        return self.kernel.source


@dataclass(frozen=True)
class Site:
    """A launch as a probe sees it. The host calls `probe(site, stream, *values of the operands)` just before."""

    variants: Callable[[Chooser | None], tuple[Variant, ...]]
    operands: tuple[Buffer | Size, ...]
    written: tuple[Buffer, ...]


Probe = Callable[..., None]


@dataclass(frozen=True)
class Generated:
    artifact: Artifact
    launches: tuple[Launch, ...]
    temp_bytes: int


def generate(
    program: Program,
    asserts: bool,
    chooser: Chooser | None = None,
    probe: Probe | None = None,
    unfit: frozenset[Kernel] = frozenset(),
    overlap: bool = False,
) -> Generated:
    """With `asserts` a failed check is a device assert; without, the host waits for each checking kernel and raises."""
    overlap &= probe is None and target_of(program).capability >= FIRST_WITH_OVERLAP
    module = _Module(asserts, chooser, probe, unfit, overlap)
    body = _Function(module, program, set()).write("args")
    source = [*module.header, "", "", "def run(args, stream):", *(f"    {line}" for line in body), ""]
    artifact = Artifact("\n".join(source).lstrip(), tuple(module.kernels), module.constants)
    return Generated(artifact, tuple(module.launches), peak_bytes(program))


class _Module:
    """What the host functions of a program and of its nested programs share."""

    def __init__(
        self, asserts: bool, chooser: Chooser | None, probe: Probe | None, unfit: frozenset[Kernel], overlap: bool
    ) -> None:
        self.asserts, self.chooser, self.probe, self.unfit, self.overlap = asserts, chooser, probe, unfit, overlap
        self.header: list[str] = []
        self.kernels: dict[Kernel, str] = {}
        self.launches: list[Launch] = []
        self.constants: dict[str, Any] = {}
        self.names: dict[object, str] = {}
        self.taken = {*RESERVED.split(), *keyword.kwlist, "float", "complex"}

    def name(self, key: object, wanted: str) -> str:
        if key not in self.names:
            stem = re.sub(r"\W|^(?=\d|k\d+$|__|$)", "_", wanted, flags=re.ASCII).replace("__", "x_")
            numbered = itertools.chain([stem], (f"{stem}_{n}" for n in itertools.count(len(self.names))))
            self.names[key] = next(name for name in numbered if name not in self.taken)
            self.taken.add(self.names[key])
        return self.names[key]

    def once(self, text: str, wanted: str) -> str:
        """A global that holds `text`, evaluated when the program loads."""
        if text not in self.names:
            self.header.append(f"{self.name(text, wanted)} = {text}")
        return self.names[text]


class _Function:
    def __init__(self, module: _Module, program: Program, known: set[Size]) -> None:
        self.module, self.program, self.known = module, program, known
        self.lines: list[str] = []
        # What has been written since the last launch that waited for all before it. None after work that is not ours.
        self.unsettled: set[Buffer] | None = None
        self.effects = once_per_form(lambda nest: addressed(nest, program)[0], program)
        self.gains_from_overlap = once_per_form(lambda *parts: gains_from_overlap(parts, program), program)

    def name(self, thing: Buffer | Opaque | Size) -> str:
        return self.module.name(thing if isinstance(thing, Size) else (id(self.program), thing), thing.name)

    def index(self, index: Index) -> str:
        return index_text(index, self.name, to_run=True)

    def operand(self, operand: Operand) -> str:
        match operand:
            case Buffer() | Opaque():
                return self.name(operand)
            case View(buffer, shape, strides, offset):
                return f"view({self.name(buffer)}, {', '.join(map(self.operand, (shape, strides, offset)))})"
            case tuple():
                return f"({', '.join(map(self.operand, operand))}{',' * (len(operand) == 1)})"
            case Program():
                return self.nested(operand)
            case sympy.Expr():
                return self.index(operand)
            case float() if not math.isfinite(operand):
                return f'float("{operand}")'
            case complex():
                return f"complex({self.operand(operand.real)}, {self.operand(operand.imag)})"
            case torch.device():
                return self.module.once(f"torch.device({str(operand)!r})", f"on_{operand.type}")
            case torch.dtype() | torch.layout() | torch.memory_format():
                return str(operand)
        return ascii(operand)

    def nested(self, program: Program) -> str:
        function, name = _Function(self.module, program, set(self.known)), self.module.name(object(), "body")
        self.lines += [f"def {name}(*args):", *(f"    {line}" for line in function.write(None))]
        return name

    def receive(self, operands: Operand, text: str) -> None:
        """Assign `text` to the operands, and bind the sizes that they determine."""
        flat = list(operands_in(operands))
        found = list(bindings(flat, self.program.strides, self.known))
        numbers = {
            binding.position: self.module.name(object(), "number") for binding in found if binding.source == "value"
        }
        names = [self.name(o) if isinstance(o, Buffer | Opaque) else numbers.get(n, "_") for n, o in enumerate(flat)]
        pending = iter(names)

        def pattern(operand: Operand) -> str:
            return f"[{', '.join(map(pattern, operand))}]" if isinstance(operand, tuple) else next(pending)

        self.lines.append(text if operands is None else f"{pattern(operands)} = {text}")
        for size, position, source, dim, scale, offset in found:
            seen = names[position] + {"value": "", "shape": f".size({dim})", "stride": f".stride({dim})"}[source]
            solved = (
                seen if (scale, offset) == (1, 0) else f"({seen} - ({self.index(offset)})) // ({self.index(scale)})"
            )
            self.lines.append(f"{self.name(size)} = {solved}")
            self.known.add(size)

    def write(self, boxed: str | None) -> list[str]:
        program, module = self.program, self.module
        for constant, value in program.constants.items():
            module.constants[self.name(constant)] = value
        self.receive(program.inputs, "args")
        self.lines += ["args.clear()"] * bool(boxed)
        for statement, dead in zip(program.body, dead_after(program), strict=True):
            if isinstance(statement, Nest):
                self.nest(statement)
            else:
                self.call(statement)
            self.lines += [f"del {', '.join(map(self.name, dead))}"] * bool(dead)
        for target, final in program.updates.items():
            if program.storage_of(final) is not target:
                self.copy(target, final)
        return [*self.lines, f"return {self.operand(program.outputs)}"]

    def allocate(self, buffers: Iterable[Buffer], bases: dict[Buffer, Buffer]) -> None:
        for buffer in dict.fromkeys(buffers):
            home, layout = self.program.homes.get(buffer), (buffer.shape, self.program.strides_of(buffer))
            shape, strides = map(self.operand, layout)
            if home is None and buffer.place:
                text = f"torch.empty_strided({shape}, {strides}, dtype={buffer.dtype}, device={buffer.place!r})"
            elif home is None:
                text = f"empty({shape}, {strides}, {buffer.dtype})"
            elif layout == (home.shape, self.program.strides_of(home)):
                text = self.name(home)
            else:
                text = f"view({self.name(home)}, {shape}, {strides}, 0)"
            self.lines.append(f"{self.name(buffer)} = {text}")
            if buffer in bases and bases[buffer] is not home:
                self.copy(buffer, bases[buffer])

    def copy(self, target: Buffer, source: Buffer) -> None:
        if target.place or target.dtype not in DTYPES.values():
            self.lines.append(f"{self.name(target)}.copy_({self.name(source)})")
            self.unsettled = None
        else:
            axes = loops(target.shape)
            self.launch(Nest((Store(target, axes, axes, load(source, axes)),), (Origin("copy"),)))

    def nest(self, nest: Nest) -> None:
        self.allocate(nest.writes, dict(nest.bases))
        self.launch(nest)

    def launch(self, nest: Nest) -> None:
        effects = tuple(effect for effect in nest.effects if all(axis.extent != 0 for axis in effect.axes))
        if not effects:
            return
        nest = nest if effects == nest.effects else Nest(effects, nest.origins)
        parts = independent_parts(nest)
        if self.unsettled is not None and not self.gains_from_overlap(*parts):
            self.unsettled = None
        warps = shared_warps(map(self.effects, parts), target_of(self.program)) if len(parts) > 1 else None
        members = [self.variants(part, warps) for part in parts]
        if (found := batched(members, self.module.unfit)) is None:
            for part in parts:
                self.launch(part)
            return
        first = found[0]
        if self.unsettled is not None:
            self.unsettled.update(nest.writes)
        elif self.module.overlap and all(at_most(1, variant.programs) for variant in found):  # or it might not run
            self.unsettled = {*nest.writes}
        self.module.launches.append(
            Launch(first.kernel, bytes_moved(nest), nest.origins, first.function, nest, self.program, first.tiling)
        )
        for number, variant in enumerate(found):
            if len(found) > 1:
                tests = [f"{self.index(condition)} >= 0" for condition in variant.guards]
                tests += (f"{self.name(buffer)}.data_ptr() % 16 == 0" for buffer in variant.aligned)
                self.lines.append(f"{'elif' if number else 'if'} {' and '.join(tests)}:" if tests else "else:")
            self.lines += ("    " * (len(found) > 1) + line for line in self.launch_lines(variant))

    def variants(self, nest: Nest, warps: int | None) -> list[Variant]:
        """The nest's kernels, with real buffers for their arguments."""
        effects, flat = self.effects(nest), flat_buffers(nest, self.program)
        in_place = not {*map(self.program.storage_of, nest.writes)}.isdisjoint(
            self.program.storage_of(each.buffer) for each in nest.loads
        )
        module, name = self.module, kernel_name(nest.origins)
        settled = None if self.unsettled is None else frozenset(flat[x] for x in flat.keys() - self.unsettled)
        tiled = functools.partial(
            variants,
            effects,
            name,
            target_of(self.program),
            module.asserts,
            in_place,
            unfit=module.unfit,
            settled=settled,
            warps=warps,
        )
        real: dict[Any, Any] = {flat_buffer: buffer for buffer, flat_buffer in flat.items()}
        if warps is None and module.probe is not None:
            sizes = [size for size in Nest(effects).sizes if size in self.known]
            site, probe = Site(tiled, (*real, *sizes), Nest(effects).writes), module.name(object(), "probe")
            module.constants[probe] = functools.partial(module.probe, site)
            self.lines.append(f"{probe}(stream, {self.arguments([*real.values(), *sizes])})")

        def actual(argument: Any) -> Any:
            return (
                replace(argument, buffer=real[argument.buffer])
                if isinstance(argument, View)
                else real.get(argument, argument)
            )

        return [replace(each, arguments=tuple(map(actual, each.arguments))) for each in tiled(module.chooser)]

    def arguments(self, values: Iterable[Any]) -> str:
        def argument(given: Any) -> str:
            if isinstance(given, Buffer):
                return self.name(given) + ".item()" * (given.place not in ("", "python"))
            if isinstance(given, View):
                return self.operand((given.buffer, given.shape, given.strides, given.offset))
            return given if isinstance(given, str) else self.index(given)

        return ", ".join(map(argument, values))

    def launch_lines(self, variant: Variant) -> list[str]:
        launcher = self.module.kernels.setdefault(variant.kernel, f"k{len(self.module.kernels)}")
        arguments = self.arguments((variant.programs, *variant.arguments))
        lines = [f"{launcher}(stream, {arguments})  # {variant.kernel.name}"]
        if variant.scratch != 0:
            lines.insert(0, f"scratch = zeros({self.index(variant.scratch)}, torch.int64)")
        if variant.checks:
            sites = tuple((check.message, check.where()) for check in variant.checks)
            lines = [f"faults = zeros({3 * len(sites)}, torch.int64)", *lines, f"raise_faults(faults, {sites!a})"]
        return lines

    def call(self, call: Call) -> None:
        self.allocate((buffer for buffer, _ in call.bases), dict(call.bases))
        self.unsettled = None
        if isinstance(call.target, Opaque):
            callee = self.name(call.target)
        else:
            callee = self.module.once(f"operator({call.target!a})", call.target.removesuffix(".default"))
        arguments = [*map(self.operand, call.args)]
        if call.kwargs:
            arguments.append("**{" + ", ".join(f"{key!a}: {self.operand(value)}" for key, value in call.kwargs) + "}")
        self.receive(call.results, f"{callee}({', '.join(arguments)})")
        for buffer in buffers_in(call.results):
            if buffer.shape and buffer in self.program.strides:
                name = self.name(buffer)
                self.lines.append(f"{name} = conform({name}, {self.operand(self.program.strides[buffer])})")
