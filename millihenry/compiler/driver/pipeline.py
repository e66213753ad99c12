"""From a lowered program to running code: the passes, code generation, and building the binaries."""

import contextlib
import dataclasses
import functools
import inspect
import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from millihenry.codegen.build import build, build_all
from millihenry.codegen.host import Launch, generate
from millihenry.compiler.driver.diagnostics import diagnosing
from millihenry.compiler.driver.dumps import dump_code, dumper
from millihenry.compiler.driver.options import Options
from millihenry.compiler.driver.verification import check_results
from millihenry.compiler.passes import Pass, default_passes, everywhere
from millihenry.compiler.passes.fusion.fuse import fuse
from millihenry.ir.program import Program
from millihenry.ir.text.printer import to_text
from millihenry.ir.verifier import verify
from millihenry.runtime import versions
from millihenry.runtime.artifact import Artifact, Build
from millihenry.runtime.executable import Executable
from millihenry.schedule.target import Target


@dataclass(frozen=True)
class Step:
    """A pass that ran, and the program that it left."""

    name: str
    program: Program
    seconds: float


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


def name_of(step: Pass) -> str:
    function = getattr(step, "func", step)
    return getattr(function, "__name__", type(function).__name__)


def _home_of(step: Pass) -> str:
    """Where another process finds a user's pass: its module if that is in a package, or else its file."""
    module: Any = inspect.getmodule(getattr(step, "func", step))
    return module.__spec__.name if getattr(module, "__package__", None) else getattr(module, "__file__", "__main__")


def run_passes(program: Program, target: Target, options: Options) -> Iterator[Step]:
    """The first step is the program as it was lowered."""
    dump, built_in = dumper(options, program), default_passes()

    def lowered(each: Program) -> Program:
        return dataclasses.replace(each, target=target)

    for number, step in enumerate([lowered, *(built_in if options.passes is None else options.passes)]):
        name, start = name_of(step), time.perf_counter()
        spelling = name if step in built_in else shlex.quote(f"{_home_of(step)}:{name}")
        stage = (f"the pass {name}", spelling) if number else ("lowering", "")
        if step is fuse and options.fusion_score is not None:
            step = functools.partial(fuse, score=options.fusion_score)
        with diagnosing(stage[0], program, f"millihenry opt FILE --passes={stage[1]}"):
            program = everywhere(step, program)
            seconds = time.perf_counter() - start
            if options.verify:
                verify(program)
        dump(f"{number:02}_{name}.ir", functools.partial(to_text, program))
        yield Step(name, program, seconds)


def optimise(program: Program, target: Target, options: Options) -> Program:
    return [*run_passes(program, target, options)][-1].program


def generating(program: Program) -> contextlib.AbstractContextManager[None]:
    return diagnosing("code generation", program, "millihenry compile FILE --passes= -o reproduced.mh")


def compile_to_source(
    program: Program, device: torch.device, target: Target, options: Options, asserts: bool
) -> Compiled:
    """The result cannot run yet. `asserts` says that a failed bounds check is to be a device assert."""
    steps = [*run_passes(program, options.target or target, options)]
    optimised = steps[-1].program
    chooser = options.tiling and functools.partial(options.tiling)  # a new object, so that no memo answers for it
    with generating(optimised):
        code = generate(optimised, asserts, chooser)
    dump_code(dumper(options, steps[0].program), code.artifact, code.launches)
    return Compiled(None, program, optimised, code.launches, code.temp_bytes, code.artifact, device, steps)


def verify_steps(compiled: Compiled, args: Sequence[Any]) -> None:
    check_results([(step.name, step.program) for step in compiled.steps], args, compiled.device)


def add_binaries(artifact: Artifact, device: torch.device) -> None:
    """Those that a call will probably need. The others are built when they are first launched."""
    if device.type == "cuda":
        capability = versions.capability(device)
        artifact.binaries |= build_all(Build(each, capability, True) for each in artifact.kernels if not each.generic)


def compile_program(program: Program, device: torch.device, options: Options) -> Compiled:
    asserts = device.type == "cuda" and options.bounds == "assert"
    compiled = compile_to_source(program, device, Target.of_device(device), options, asserts)
    with generating(compiled.optimised):
        add_binaries(compiled.artifact, device)
    run = Executable(compiled.artifact, device, build)

    def run_verified(args: list[Any]) -> Any:
        verify_steps(compiled, args)
        return run(args)

    return dataclasses.replace(compiled, run=run_verified if options.verify else run)
