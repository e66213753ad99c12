"""Turns an exception inside the compiler into an error that says where it happened and how to see it again."""

import contextlib
import shlex
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from millihenry.compiler.driver import progress
from millihenry.ir.program import Call, Nest, Origin, Program
from millihenry.ir.text.printer import to_text
from millihenry.ir.verifier import IllFormed
from millihenry.schedule.target import Target, target_of

NAMED_OPERATORS = 6


class CompilerError(RuntimeError):
    """A fault in a lowering, a pass or code generation. The original exception is its `__cause__`."""


@contextlib.contextmanager
def diagnosing(stage: str, program: Program, command: str) -> Iterator[None]:
    """`command` repeats the stage on the program's text, for which "FILE" stands in it."""
    progress.note(stage)
    try:
        yield
    except (CompilerError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        named = [each for each in suspects(error) if isinstance(each, Nest | Call) and each.origins]
        statements = named[:1] or program.body
        if (target := target_of(program)) != Target():
            command += f" --machine {target.processors},{target.block},{target.row}"
        origins = [origin for statement in statements for origin in statement.origins]
        raise fault(stage, error, origins, lambda: to_text(program), ".ir", command) from error


def suspects(error: Exception) -> Iterator[Any]:
    """What the failing code held, innermost frame first. So no pass has to record what it is working on."""
    if isinstance(error, IllFormed):
        yield error.culprit
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        yield from frame.f_locals.values()


def fault(
    stage: str, error: Exception, origins: Sequence[Origin], text: Callable[[], str], suffix: str, command: str
) -> CompilerError:
    operators = list(dict.fromkeys(origin.op for origin in origins))
    named = ", ".join(operators[:NAMED_OPERATORS] + ["..."] * (len(operators) > NAMED_OPERATORS))
    lines = [f"{stage} failed{f' on {named}' * bool(named)}: {type(error).__name__}: {error}"]
    lines += [f"at {origin.line}" for origin in origins if origin.line][-1:]
    try:
        contents = text().encode()
        with tempfile.NamedTemporaryFile(prefix="millihenry-", suffix=suffix, delete=False) as file:
            file.write(contents)
        lines.append(f"reproduce it with: {command.replace('FILE', shlex.quote(file.name), 1)}")
    except Exception as second:  # it must not hide the first
        lines.append(f"the graph could not be saved: {second}")
    return CompilerError("\n  ".join(lines))
