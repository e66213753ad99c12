"""From a lowered program to running code: the passes, code generation, and building the binaries."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from millihenry.codegen.build import build, build_all
from millihenry.codegen.host import Launch, generate
from millihenry.compiler.passes import Pass, default_passes
from millihenry.ir.program import Call, Operand, Program
from millihenry.ir.target import Target
from millihenry.runtime.artifact import Build
from millihenry.runtime.executable import Executable

if TYPE_CHECKING:
    from millihenry.compiler.options import Options


@dataclass(frozen=True)
class Compiled:
    run: Callable[[list[Any]], Any]
    lowered: Program
    optimised: Program
    launches: tuple[Launch, ...]
    temp_bytes: int


def target_of(device: torch.device) -> Target:
    if device.type != "cuda":
        return Target()
    return Target(processors=torch.cuda.get_device_properties(device).multi_processor_count)


def everywhere(step: Pass, program: Program) -> Program:
    """Applies a pass to a program and to those nested in it."""

    def operand(given: Operand) -> Operand:
        if isinstance(given, Program):
            return everywhere(step, given)
        return tuple(map(operand, given)) if isinstance(given, tuple) else given

    def holds_program(call: Call) -> bool:
        return any(isinstance(each, Program) for each in call.args)

    nested = {call: operand(call.args) for call in program.body if isinstance(call, Call) and holds_program(call)}
    if nested:
        program = program.with_body(
            [dataclasses.replace(s, args=nested[s]) if s in nested else s for s in program.body]
        )
    return step(program)


def optimise(program: Program, target: Target, options: Options) -> Program:
    program = everywhere(lambda each: dataclasses.replace(each, target=target), program)
    for step in default_passes() if options.passes is None else options.passes:
        program = everywhere(step, program)
    return program


def compile_program(program: Program, device: torch.device, options: Options) -> Compiled:
    optimised = optimise(program, options.target or target_of(device), options)
    generated = generate(optimised, asserts=device.type == "cuda" and options.bounds == "assert")
    artifact = generated.artifact
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        artifact.binaries |= build_all(Build(k, 10 * major + minor, True) for k in artifact.kernels if not k.rare)
    return Compiled(Executable(artifact, device, build), program, optimised, generated.launches, generated.temp_bytes)
