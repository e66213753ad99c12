"""IR in, IR out: applies passes to a text, and holds the result against the reference interpreter and real kernels."""

import textwrap
from dataclasses import replace

import torch

from millihenry.compiler.driver.options import Options
from millihenry.compiler.driver.pipeline import compile_program
from millihenry.compiler.passes import default_passes
from millihenry.ir.index.atoms import estimate
from millihenry.ir.interpreter import interpret
from millihenry.ir.ops import kind
from millihenry.ir.program import Check
from millihenry.ir.text.parser import parse
from millihenry.runtime.host import operator
from tests.fuzz.oracle import round_trip
from tests.support import DEVICE, TINY, to_device


def read(text, target=TINY):
    return replace(parse(textwrap.dedent(text)), target=target)


def arguments(program, **given):
    """Random inputs at the sizes' hints, but for those that are given by name. Integers are 0 or 1."""

    def random(buffer):
        shape, strides = ([estimate(n) for n in sizes] for sizes in (buffer.shape, program.strides_of(buffer)))
        numbers = torch.randint(-16, 17, shape) / 4 if kind(buffer.dtype) == "f" else torch.randint(2, shape)
        return torch.empty_strided(shape, strides, dtype=buffer.dtype).copy_(given.get(buffer.name, numbers))

    return [*map(random, program.inputs)]


def runners(program):
    kernels = compile_program(program, DEVICE, Options(passes=[], target=program.target, bounds="raise"))
    return [lambda args: interpret(program, args, operator), lambda args: kernels.run(list(args))]


def after(passes, text, target=TINY, **given):
    """The program that the passes make of the text. It is well formed, and gives the same results and mutations."""
    before = program = read(text, target)
    for step in passes:
        program = round_trip(step(program))
    args = arguments(before, **given)
    want = to_device(args)
    want += interpret(before, want, operator)
    for run in runners(program):
        got = to_device(args)
        torch.testing.assert_close([*got, *run(got)], want, equal_nan=True, rtol=1e-5, atol=1e-4)
    return program


def optimised(text, target):
    """Without running it, so that it may be large."""
    program = read(text, target)
    for step in default_passes():
        program = step(program)
    return program


def checks(program):
    return [effect for nest in program.nests for effect in nest.effects if isinstance(effect, Check)]


def written(program):
    """The names that each statement writes."""
    return [sorted(buffer.name for buffer in statement.writes) for statement in program.body]


def homes(program):
    return {new.name: old.name for new, old in program.homes.items()}
