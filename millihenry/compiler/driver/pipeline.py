"""From a lowered program to running code: the passes, code generation, and building the binaries."""

import contextlib
import dataclasses
import functools
import inspect
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from millihenry.codegen.build import build, build_all, fits
from millihenry.codegen.host import Launch, generate
from millihenry.compiler.driver import progress
from millihenry.compiler.driver.constants import constants_of, require_constants, with_constants
from millihenry.compiler.driver.diagnostics import diagnosing
from millihenry.compiler.driver.dumps import dump_code, dumper
from millihenry.compiler.driver.options import Options
from millihenry.compiler.driver.verification import check_results
from millihenry.compiler.passes import Pass, default_passes, everywhere
from millihenry.compiler.passes.atomic_sums import atomic_sums
from millihenry.compiler.passes.chunk_products import chunk_products
from millihenry.compiler.passes.fusion.fuse import fuse
from millihenry.compiler.passes.fusion.fuse_contractions import fuse_contractions
from millihenry.compiler.passes.fusion.merging import bytes_saved
from millihenry.compiler.passes.fusion.plans import Measure
from millihenry.compiler.passes.split_reductions import split_reductions
from millihenry.ir.folds import order_shows
from millihenry.ir.interning import trim_memos
from millihenry.ir.program import Program
from millihenry.ir.text.printer import to_text
from millihenry.ir.values import IRError
from millihenry.ir.verifier import verify
from millihenry.runtime import versions
from millihenry.runtime.artifact import Artifact, Build, Kernel
from millihenry.runtime.executable import Executable
from millihenry.schedule.target import Target


@dataclass(frozen=True)
class Step:
    """A pass that ran, and the program that it left."""

    name: str
    program: Program
    seconds: float
    settings: Mapping[str, Any] = field(default_factory=dict)  # the keywords that options gave it


@dataclass(frozen=True)
class Compiled:
    run: Any  # takes the arguments in a list; None for an export
    lowered: Program
    optimised: Program
    launches: tuple[Launch, ...]
    temp_bytes: int
    artifact: Artifact = field(default_factory=lambda: Artifact("", ()))
    device: torch.device = torch.device("cpu")
    steps: Sequence[Step] = ()
    unfit: frozenset[Kernel] = frozenset()  # kernels that gave way to smaller ones


def name_of(step: Callable[..., Any]) -> str:
    function = getattr(step, "func", step)
    return getattr(function, "__name__", type(function).__name__)


def _home_of(step: Pass) -> str:
    """Where another process finds a user's pass: its module if that is in a package, or else its file."""
    module: Any = inspect.getmodule(getattr(step, "func", step))
    return module.__spec__.name if getattr(module, "__package__", None) else getattr(module, "__file__", "__main__")


def _configured(options: Options, measure: Measure | None) -> list[tuple[Pass, Pass]]:
    """The passes that options bear on."""
    split_k = options.split_k is not False
    return [
        (fuse, functools.partial(fuse, score=options.fusion_score or bytes_saved)),
        (
            chunk_products,
            functools.partial(chunk_products, wanted=bool(options.chunks), mode=options.contractions, split_k=split_k),
        ),
        (
            fuse_contractions,
            functools.partial(fuse_contractions, mode=options.contractions, split_k=split_k, measure=measure),
        ),
        (atomic_sums, functools.partial(atomic_sums, allowed=options.atomics)),
        (split_reductions, functools.partial(split_reductions, split_k=split_k)),
    ]


def _restoring(step: Pass) -> Pass:
    """A user's pass may go through text, which holds neither the target nor the values of constants."""

    def restored(program: Program) -> Program:
        if not isinstance(result := step(program), Program) or result is program:
            return result
        return with_constants(dataclasses.replace(result, target=program.target), constants_of(program))

    return restored


def run_passes(program: Program, target: Target, options: Options, measure: Measure | None = None) -> Iterator[Step]:
    """The first step is the program as it was lowered."""
    dump, built_in = dumper(options, program), default_passes()

    orders = [fold.order for nest in program.nests for fold in nest.folds if fold.order or order_shows(fold)]

    def lowered(each: Program) -> Program:
        return dataclasses.replace(each, target=target)

    for number, step in enumerate([lowered, *(built_in if options.passes is None else options.passes)]):
        name, start = name_of(step), time.perf_counter()
        spelling = name if step in built_in else shlex.quote(f"{_home_of(step)}:{name}")
        stage = (f"the pass {name}", spelling) if number else ("lowering", "")
        if is_users := step not in (lowered, *built_in):
            step = _restoring(step)
        step = next((configured for plain, configured in _configured(options, measure) if plain is step), step)
        with diagnosing(stage[0], program, f"millihenry opt FILE --passes={stage[1]}"):
            program = everywhere(step, program)
            seconds = time.perf_counter() - start
            if options.verify or is_users:
                verify(program)
            if orders and all(orders) and any(order_shows(fold) for nest in program.nests for fold in nest.folds):
                raise IRError("it left the order of a sum open, in a program that had fixed them all")
        dump(f"{number:02}_{name}.ir", functools.partial(to_text, program))
        yield Step(name, program, seconds, getattr(step, "keywords", {}))


def optimise(program: Program, target: Target, options: Options) -> Program:
    return [*run_passes(program, target, options)][-1].program


def generating(program: Program) -> contextlib.AbstractContextManager[None]:
    return diagnosing("code generation", program, "millihenry compile FILE --passes= -o reproduced.mh")


def compile_to_source(
    program: Program,
    device: torch.device,
    target: Target,
    options: Options,
    asserts: bool,
    gpus: Sequence[int] = (),
    measure: Measure | None = None,
) -> Compiled:
    """The result cannot run yet. `asserts` says that a failed bounds check is to be a device assert.

    Kernels are built for the capabilities `gpus`, and get a smaller tiling if they spill or do not fit.
    """
    if options.target:  # its instructions must still be the GPUs' own
        target = dataclasses.replace(options.target, capability=target.capability) if gpus else options.target
    steps = [*run_passes(program, target, options, measure)]
    optimised = steps[-1].program
    chooser = options.tiling and functools.partial(options.tiling)  # a new object, so that no memo answers for it
    with generating(optimised):
        unfit: frozenset[Kernel] = frozenset()
        write = functools.partial(generate, optimised, asserts, chooser, overlap=options.overlap)
        while found := _unfit((code := write(unfit=unfit)).artifact.kernels, gpus) - unfit:
            unfit |= found
    dump_code(dumper(options, steps[0].program), code.artifact, code.launches)
    trim_memos()
    return Compiled(None, program, optimised, code.launches, code.temp_bytes, code.artifact, device, steps, unfit)


def _unfit(kernels: Sequence[Kernel], capabilities: Sequence[int]) -> frozenset[Kernel]:
    if capabilities:
        progress.note(f"building {len(kernels)} kernels")
    binaries = build_all(
        Build(each, capability, True) for each in kernels if not each.generic for capability in capabilities
    )
    return frozenset(
        x.kernel for x, binary in binaries.items() if not fits(binary, Target.of_architecture(x.capability))
    )


def verify_steps(compiled: Compiled, args: Sequence[Any]) -> None:
    check_results([(step.name, step.program) for step in compiled.steps], args, compiled.device)


def add_binaries(artifact: Artifact, device: torch.device) -> None:
    """Those that a call will probably need. The others are built when they are first launched."""
    if device.type == "cuda":
        capability = versions.capability(device)
        artifact.binaries |= build_all(Build(each, capability, True) for each in artifact.kernels if not each.generic)


def compile_program(
    program: Program, device: torch.device, options: Options, measure: Measure | None = None
) -> Compiled:
    asserts = device.type == "cuda" and options.bounds == "assert"
    gpus = [versions.capability(device)] if device.type == "cuda" else []
    compiled = compile_to_source(program, device, Target.of_device(device), options, asserts, gpus, measure)
    require_constants(compiled.optimised, device)
    with generating(compiled.optimised):
        add_binaries(compiled.artifact, device)
    run = Executable(compiled.artifact, device, build)

    def run_verified(args: list[Any]) -> Any:
        verify_steps(compiled, args)
        return run(args)

    return dataclasses.replace(compiled, run=run_verified if options.verify else run)
