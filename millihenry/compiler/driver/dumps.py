"""The `dump` option: a folder for each graph, named after its contents so that processes never clash."""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from millihenry.codegen import kernel as kernel_ir
from millihenry.codegen.host import Launch
from millihenry.compiler.driver.options import Options
from millihenry.ir.program import Program
from millihenry.ir.text.printer import to_text
from millihenry.runtime.artifact import Artifact, Kernel
from millihenry.runtime.inputs import check_spared

Dump = Callable[[str, Callable[[], str]], None]  # takes a file's name, and a function that makes its text


def dumper(options: Options, lowered: Program) -> Dump:
    if options.dump is None:
        return lambda name, text: None
    return writer(
        Path(options.dump).expanduser() / f"graph_{hashlib.sha256(to_text(lowered).encode()).hexdigest()[:8]}"
    )


def writer(folder: Path) -> Dump:
    def write(name: str, text: Callable[[], str]) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        check_spared(path := folder / re.sub(r"[^\w.]", "_", name))
        path.write_text(text(), encoding="utf-8", errors="backslashreplace")

    return write


def dump_code(dump: Dump, artifact: Artifact, launches: Sequence[Launch] = ()) -> None:
    dump("host.py", lambda: artifact.host)
    functions = {launch.kernel: launch.function for launch in launches}
    for number, kernel in enumerate(artifact.kernels):
        dump(f"k{number}_{kernel.name}.py", functools.partial(_standalone, kernel))
        if kernel in functions:
            dump(f"k{number}_{kernel.name}.kernel", functools.partial(kernel_ir.to_text, functions[kernel]))


def _standalone(kernel: Kernel) -> str:
    """With what `triton.compile` needs to know."""
    signature = {parameter.name: parameter.type for parameter in kernel.parameters}
    options = {"num_warps": kernel.warps, "enable_fp_fusion": False}
    return f"{kernel.source}\n\nSIGNATURE = {signature}\nOPTIONS = {options}\n"
