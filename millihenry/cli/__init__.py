"""The `millihenry` command. This file reads the arguments, and imports PyTorch only once a command is to run."""

import argparse
import contextvars
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

PROGRAM = "a program saved by torch.export.save (.pt2), or IR text; - is standard input"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="millihenry", description="A small tensor compiler for PyTorch.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("millihenry"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, compiles: bool = False) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose)
        add = added.add_argument
        add(
            "--import",
            dest="modules",
            action="append",
            default=[],
            metavar="MODULE",
            help="import this first, for its operators",
        )
        if compiles:
            add("--passes", metavar="A,B", help="run these in place of the default ones; your own is MODULE:FUNCTION")
            add("--machine", metavar="PROCESSORS,BLOCK,ROW", help="the Target that the cost models plan for")
            add("--contractions", choices=["auto", "library", "generated"], default="auto", help="who computes matmuls")
            add("--dump", metavar="DIR", help="write the IR after each pass, the kernels and the host program")
        return added

    add = command("compile", "compile a program to an artifact, with no GPU", compiles=True).add_argument
    add("program", help=PROGRAM)
    add("-o", "--output", metavar="FILE", help="the artifact (default: the program's name, with .mh)")
    add("--target", action="append", metavar="sm_NN", help="a GPU to build for; may be repeated (default: sm_90)")
    add("--emit", metavar="DIR", help="also write standalone Triton files and PTX")
    add("--bounds", default="assert", choices=["assert", "raise"], help="what a bad index does")
    add("--fallback", default="allow", choices=["allow", "error"], help="what an operator with no lowering does")
    add("--verify", action="store_true", help="check the program after every pass")

    add = command("run", "run an artifact on tensors from a file").add_argument
    add("artifact")
    add("inputs", help="a safetensors file, with a tensor named after each argument")
    add("-o", "--output", metavar="FILE", help="a safetensors file for the results (default: print them)")
    add("--device", help="default: cuda if there is a GPU, else cpu")
    add("--method", default="forward", help="which of an artifact's methods to call")

    add = command("explain", "report on what a program compiles to", compiles=True).add_argument
    add("program", help=PROGRAM)
    add("--html", metavar="FILE", help="also write the full report as one page")
    add("--json", action="store_true", help="print JSON in place of the table")

    add = command("opt", "run passes over IR text, and print IR text", compiles=True).add_argument
    add("program", nargs="?", help=PROGRAM)
    add("-o", "--output", metavar="FILE", help="default: standard output")
    add("--list", action="store_true", help="name every pass")

    add = command("cache", "carry the cache to another machine of the same kind").add_argument
    add("action", choices=["save", "load"], help="write the cache to the file, or add the file's entries to the cache")
    add("file")

    add = command("calibrate", "time tilings on this GPU, and fit the cost function to them").add_argument
    add("timings", help="a file of them, which is added to")
    add("-o", "--output", metavar="FILE", default="calibration.json", help="the coefficients (default: %(default)s)")
    add("-k", dest="cases", metavar="A,B", default="", help="time only the cases whose names hold one of these")
    add("--fit-only", action="store_true", help="time nothing, so that no GPU is needed")

    command("doctor", "show versions, the GPU and the cache, and try one small compile")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        sys.path.append(os.getcwd())  # for the user's modules
        modules = list(map(importlib.import_module, arguments.modules))
        contextvars.copy_context().run(importlib.import_module("millihenry.cli.commands").execute, arguments, modules)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `millihenry opt ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if os.environ.get("MILLIHENRY_TRACEBACK"):
            raise
        text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        lines = filter(None, map(str.strip, text.splitlines()))
        print(f"millihenry: error: {'; '.join(lines) or type(error).__name__}", file=sys.stderr)
        return 1
    return 0
