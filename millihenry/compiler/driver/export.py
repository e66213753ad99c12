"""Compiles ahead of time, for GPUs that this machine need not have."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from millihenry.codegen.build import build_all, inspect
from millihenry.compiler.driver import dumps, pipeline, progress
from millihenry.compiler.driver.capture_safety import usage_of
from millihenry.compiler.driver.constants import require_constants
from millihenry.compiler.driver.options import Options
from millihenry.compiler.driver.pipeline import Compiled
from millihenry.compiler.driver.reproducers import Diagnosed
from millihenry.compiler.frontend.export.methods import trace_methods, written_state
from millihenry.compiler.frontend.export.preparation import split_preparation
from millihenry.compiler.frontend.export.trace import DEVICE, GPU, Exported, portable, trace
from millihenry.compiler.frontend.torch_private import pytree
from millihenry.compiler.passes import everywhere
from millihenry.ir.binding import bindings
from millihenry.ir.index.atoms import Index
from millihenry.ir.interpreter import interpret
from millihenry.ir.program import Opaque, Program, calls_in, operands_in
from millihenry.ir.text.notation import index_text
from millihenry.ir.values import Buffer
from millihenry.runtime import archive, host, trees
from millihenry.runtime.archive import ArtifactError
from millihenry.runtime.artifact import Artifact, Binary, Build
from millihenry.runtime.cuda_graphs import Usage
from millihenry.runtime.interface import Dimension, Input, Interface
from millihenry.runtime.method import Code
from millihenry.runtime.model import CompiledModel
from millihenry.runtime.versions import TARGETS
from millihenry.schedule.target import Target

DEFAULT_TARGETS = ("sm_90",)

Progress = Callable[[str], None]


def export(
    model: Any,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    methods: Mapping[str, Mapping[str, Any]] | None = None,
    targets: Sequence[str] = DEFAULT_TARGETS,
    options: Options | dict[str, Any] | None = None,
) -> CompiledModel:
    """Compiles a module, a function or an FX graph with example arguments, or an `ExportedProgram`, for inference.

    It also takes a `Program` of the IR, which needs no examples.
    `dynamic_shapes` is as for `torch.export.export`, and `options` as for `torch.compile`.
    `methods` gives the `args`, `kwargs` and `dynamic_shapes` of several methods of a module, which share its state.
    """
    chosen, capabilities = Options.parse(options), capabilities_of(targets)
    if chosen.cuda_graphs or chosen.autotune:
        advice = "give cuda_graphs=True to load"
        raise ValueError(f"cuda_graphs and autotune need a running GPU, so export does not take them: {advice}")
    if methods is not None and (not isinstance(args, tuple | list) or args or kwargs or dynamic_shapes is not None):
        raise TypeError("with methods, each method has its own args, kwargs and dynamic_shapes: give them there")
    if chosen.batch_invariant and isinstance(model, Program):
        raise ValueError("batch_invariant acts as a model is lowered: in a Program, each fold says its own order")
    with progress.shown("the export"):
        stages = functools.partial(Diagnosed, options=chosen)
        if methods is not None:
            return package(trace_methods(model, methods, stages), chosen, capabilities)
        traced = model if isinstance(model, Program) else trace(model, args, kwargs, dynamic_shapes, stages)
        return package({"forward": as_exported(traced)}, chosen, capabilities)


def capabilities_of(targets: Sequence[str]) -> list[int]:
    names = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    if not names or any(name not in list(TARGETS) for name in names):
        raise ValueError(f"the targets cannot be {names}: each must be one of {', '.join(TARGETS)}")
    return sorted({TARGETS[name] for name in names})


def as_exported(program: Program | Exported) -> Exported:
    """Constants that have no values, as in parsed text, become arguments."""
    if isinstance(program, Exported):
        return program
    # Only a program for a GPU says of a buffer that it is on the CPU.
    device = GPU if any(buffer.place == "cpu" for buffer in program.strides) else torch.device("cpu")
    known = {key: x for key, x in program.constants.items() if x is not None}
    unknown = [key for key in program.constants if key not in known and key != DEVICE]
    program = dataclasses.replace(program, inputs=(*program.inputs, *unknown), constants=known | {DEVICE: device})
    program = everywhere(lambda each: portable(each, device, {}), program)
    names = [getattr(operand, "name", f"arg_{n}") for n, operand in enumerate(program.inputs)]
    shape = pytree.tree_structure(0 if len(program.outputs) == 1 else (0,) * len(program.outputs))
    result = trees.from_spec(shape, itertools.repeat(trees.LEAF))
    return Exported(program, names, dict.fromkeys(names, trees.LEAF), result, device=device)


def compile_exported(
    exported: Exported, options: Options, capabilities: Sequence[int] = (), derived: Sequence[Any] = ()
) -> Compiled:
    """As far as source code, which must suit all of these GPUs. Only `verify` needs the `derived` values."""
    machines = [Target.of_architecture(each) for each in capabilities or [90]]
    target = dataclasses.replace(machines[0], shared_bytes=min(each.shared_bytes for each in machines))
    asserts = options.bounds == "assert"
    compiled = pipeline.compile_to_source(exported.program, exported.device, target, options, asserts, capabilities)
    require_constants(compiled.optimised)
    if options.verify and exported.examples is not None:
        pipeline.verify_steps(compiled, [*exported.examples, *exported.state.values(), *derived])
    artifact = compiled.artifact
    for name in [name for name, x in artifact.constants.items() if isinstance(x, torch.device)]:
        artifact.host = f"{name} = device\n{artifact.host}"
        del artifact.constants[name]
    return compiled


def package(
    methods: Mapping[str, Exported], options: Options, capabilities: Sequence[int], tell: Progress = progress.note
) -> CompiledModel:
    written = {name for each in methods.values() for name in written_state(each)}
    codes = {name: _code(each, written, options, capabilities, tell) for name, each in methods.items()}
    state = {name: x for each in methods.values() for name, x in each.state.items()}
    keys: dict[str, str | None] = {}
    for each in methods.values():
        keys |= {key: name or keys.get(key) for key, name in each.keys.items()}
    return CompiledModel(codes, state, keys)


def _code(whole: Exported, written: set[str], options: Options, capabilities: Sequence[int], tell: Progress) -> Code:
    exported, preparation = split_preparation(whole, written)
    derived = []
    if options.verify and preparation and exported.examples is not None:
        derived = interpret(preparation.program, [*preparation.state.values()], host.operator, exported.device)
    compiled = compile_exported(exported, options, capabilities, derived)
    on_host = [
        name for name, x in (compiled.artifact.constants | exported.state).items() if getattr(x, "is_cpu", False)
    ]
    usage = usage_of(compiled.optimised, GPU, raises=options.bounds == "raise")
    interface = _interface(exported, compiled.optimised, on_host if exported.device.type == "cuda" else [], usage)
    artifact = _built(compiled, capabilities, tell)
    if preparation is None:
        return Code(artifact, interface)
    prepared = _built(compile_exported(preparation, options, capabilities), capabilities, tell)
    return Code(artifact, dataclasses.replace(interface, sources=list(preparation.state)), prepared)


def _built(compiled: Compiled, capabilities: Sequence[int], tell: Progress) -> Artifact:
    """With every binary that a call can need, since nothing can be built once it is loaded."""
    artifact, binaries = compiled.artifact, dict[Build, Binary]()
    for name, x in artifact.constants.items():
        archive.check_storable(name, x)
    for capability in capabilities:
        wanted = [Build(kernel, capability, aligned) for kernel in artifact.kernels for aligned in (False, True)]
        with pipeline.generating(compiled.optimised):
            tell(f"building {len(artifact.kernels)} kernels for sm_{capability}")
            built = build_all(map(_serving, wanted))
        binaries |= {each: built[_serving(each)] for each in wanted}
    for build, binary in binaries.items():
        if binary.shared_bytes > (most := Target.of_architecture(build.capability).shared_bytes):
            needs = f"{build.kernel.name} needs {binary.shared_bytes:,} bytes of shared memory"
            raise ArtifactError(f'{needs}, and sm_{build.capability} has {most:,}: try contractions="library"')
    constants = {name: x.detach().clone() for name, x in artifact.constants.items()}
    return Artifact(artifact.host, artifact.kernels, constants, binaries)


def emit(artifact: Artifact, capabilities: Sequence[int], folder: Path) -> None:
    """Each kernel as a Triton module and as PTX, and the host program that shows how they are launched."""
    write = dumps.writer(folder)
    dumps.dump_code(write, artifact)
    for (number, kernel), capability in itertools.product(enumerate(artifact.kernels), capabilities):
        ptx = inspect(_serving(Build(kernel, capability, True))).ptx
        write(f"k{number}_{kernel.name}.sm_{capability}.ptx", ptx.__str__)


def on_gpu(exported: Exported, compiled: Compiled) -> tuple[Compiled, list[Any]]:
    """The program and its example arguments, moved to the current GPU."""
    device = torch.device("cuda", torch.cuda.current_device())

    def moved(x: Any) -> Any:
        return x.to(device) if isinstance(x, torch.Tensor) and x.device == exported.device else x

    artifact = dataclasses.replace(
        compiled.artifact, constants={k: moved(x) for k, x in compiled.artifact.constants.items()}
    )
    args = list(map(moved, [*(exported.examples or ()), *exported.state.values()]))
    return dataclasses.replace(compiled, artifact=artifact, device=device), args


def _serving(wanted: Build) -> Build:
    """An unaligned build serves any arguments, which is good enough for a rare kernel."""
    gains = not wanted.kernel.generic and any(parameter.multiple_of_16 for parameter in wanted.kernel.parameters)
    return dataclasses.replace(wanted, aligned=wanted.aligned and gains)


def _interface(exported: Exported, program: Program, on_host: list[str], usage: Usage) -> Interface:
    calls = calls_in(program)
    for call in calls:
        if any(isinstance(x, Opaque) and x != DEVICE for x in operands_in((call.target, call.args, call.kwargs))):
            raise ArtifactError(f"{call.origin.op or 'a call'} needs a Python object, which an artifact cannot hold")
    names = [path for name, tree in exported.arguments.items() for path in trees.paths(tree, name)]
    found = list(bindings(program.inputs, program.strides, ()))
    letters = {binding.size: f"n{number}" for number, binding in enumerate(found)}

    def formula(index: Index) -> str:
        return index_text(index, letters.__getitem__)

    inputs = []
    for name, x in zip(names, program.inputs, strict=False):
        if isinstance(x, Opaque) or getattr(x, "place", "") == "python":
            raise ArtifactError(f"an artifact takes tensors and integers, and {name} is neither")
        if isinstance(x, Buffer):
            inputs.append(Input(name, str(x.dtype), [*map(formula, x.shape)], [*map(formula, program.strides_of(x))]))
            on_host = on_host + [name] * bool(x.place)
        else:
            inputs.append(Input(name, None, [formula(x)], []))
    dimensions = [
        Dimension(
            letters[size], position, source == "stride", dim, formula(scale), formula(offset), size.low, size.high
        )
        for size, position, source, dim, scale, offset in found
    ]
    for position in exported.addressed:  # each stride is its formula plus a size that can only be 0
        dimensions += (
            Dimension("_", position, True, dim, "1", x, 0, 0) for dim, x in enumerate(inputs[position].strides)
        )
    return Interface(
        positional=exported.positional,
        defaults=exported.defaults,
        arguments=exported.arguments,
        result=exported.result,
        inputs=inputs,
        state=list(exported.state),
        mutated=[position for position, x in enumerate(program.inputs) if x in program.updates],
        on_host=on_host,
        usage=dataclasses.asdict(usage),
        derived=list(exported.derived),
        sources=[],
        dimensions=dimensions,
        conditions=[
            each.format(**{size.name: letter for size, letter in letters.items()}) for each in exported.conditions
        ],
        operators=sorted({call.target for call in calls if isinstance(call.target, str)}),
    )
