"""What each command does. The compiler is imported inside those that need it, so that `run` does without."""

from __future__ import annotations

import codecs
import functools
import importlib.metadata
import inspect
import io
import itertools
import logging
import os
import pkgutil
import platform
import shlex
import sys
import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch

import millihenry
from millihenry.runtime import archive, inputs, trees

if TYPE_CHECKING:
    from millihenry.compiler.driver.options import Options
    from millihenry.compiler.frontend.export.trace import Exported
    from millihenry.ir.program import Program


def execute(arguments: Namespace, modules: Iterable[Any]) -> None:
    for name in filter(None, map(vars(arguments).get, ("program", "artifact", "inputs"))):
        inputs.protect(sys.stdin.fileno() if name == "-" else name)
    _protect_sources(modules)
    COMMANDS[arguments.command](arguments)


def compile_program(arguments: Namespace) -> None:
    from millihenry.compiler.driver import export

    start = time.perf_counter()

    def progress(text: str) -> None:
        print(f"[{time.perf_counter() - start:5.1f} s] {text}", file=sys.stderr, flush=True)

    targets = [name for given in arguments.target or export.DEFAULT_TARGETS for name in given.split(",")]
    capabilities = export.capabilities_of(targets)
    options = _options(arguments, bounds=arguments.bounds, fallback=arguments.fallback, verify=arguments.verify)
    output = _output(arguments.output or Path(arguments.program).with_suffix(".mh"))
    if arguments.emit:
        Path(arguments.emit).mkdir(parents=True, exist_ok=True)
    exported = export.as_exported(_read(arguments.program, options))
    progress(f"optimising {len(exported.program.body)} statements")
    model = export.package({"forward": exported}, options, capabilities, progress)
    model.save(output)
    progress(f"wrote {output} ({output.stat().st_size:,} bytes)")
    if arguments.emit:
        code = model.forward.code
        export.emit(code.artifact, capabilities, Path(arguments.emit))
        if code.preparation:
            export.emit(code.preparation, capabilities, Path(arguments.emit, "preparation"))
        progress(f"wrote the kernels and their PTX in {arguments.emit}")


def run(arguments: Namespace) -> None:
    output = arguments.output and _output(arguments.output)
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU here: use --device cpu")
    model, data = millihenry.load(arguments.artifact, device), Path(arguments.inputs).read_bytes()
    with archive.refusing(f"{arguments.inputs} is not a safetensors file"):
        tensors = archive.read_tensors(data)
    if arguments.method not in model.methods:
        raise ValueError(f"the artifact has no {arguments.method}: give --method one of {', '.join(model.methods)}")
    method = model.methods[arguments.method]
    interface = method.interface
    names = _distinct(wanted.name for wanted in interface.inputs)
    if len(names) == len(tensors) == 1:
        keys = list(tensors)
    else:
        keys = [name if name in tensors else str(position) for position, name in enumerate(names)]
    if missing := [name for name, key in zip(names, keys, strict=True) if key not in tensors]:
        raise ValueError(f"{arguments.inputs} lacks the inputs {missing}: it has {sorted(tensors)}")
    given = [
        tensors[key].to("cpu" if wanted.name in interface.on_host else device) if wanted.dtype else tensors[key].item()
        for key, wanted in zip(keys, interface.inputs, strict=True)
    ]
    mutated = [position for position in interface.mutated if position < len(names)]
    labels = _distinct([*trees.paths(interface.result, "output"), *(names[position] for position in mutated)])
    values = [*method.call_flat(given), *(given[position] for position in mutated)]
    results = {name: _as_saved(x) for name, x in zip(labels, values, strict=True) if x is not None}
    if output:
        with archive.refusing("safetensors cannot store the results"):
            data = safetensors.torch.save(results)
        archive.write_atomically(output, data)
    else:
        print("\n".join(f"{name} = {x}" for name, x in results.items()))


def explain(arguments: Namespace) -> None:
    from millihenry.compiler.driver import export, timing
    from millihenry.compiler.driver.report.summary import Graph, Report

    options = _options(arguments)
    page = arguments.html and _output(arguments.html)
    exported = export.as_exported(_read(arguments.program, options))
    compiled, timings = export.compile_exported(exported, options), {}
    if page and exported.examples is not None and torch.cuda.is_available():
        compiled, args = export.on_gpu(exported, compiled)
        timings = timing.time_graph(compiled, args)
    report = Report([Graph(lambda: compiled, timings=timings)])
    if page:
        report.save_html(page)
    print(report.to_json() if arguments.json else report)


def opt(arguments: Namespace) -> None:
    from millihenry.compiler.driver.pipeline import optimise
    from millihenry.ir.program import Program
    from millihenry.ir.text.printer import to_text

    if arguments.list:
        for name, step in _passes().items():
            summary = (inspect.getdoc(inspect.getmodule(step)) or "").partition("\n\n")[0]
            print(f"{name:<19}{' '.join(summary.split())}")
        return
    if arguments.program is None:
        raise ValueError("opt needs a file of IR text, or --list")
    options = _options(arguments, verify=True)
    output = arguments.output and _output(arguments.output)
    given = _read(arguments.program, options)
    program = given if isinstance(given, Program) else given.program
    text = to_text(optimise(program, options.target or millihenry.Target(), options))
    if output:
        archive.write_atomically(output, text.encode())
    else:
        sys.stdout.write(text)


def carry_cache(arguments: Namespace) -> None:
    from millihenry.codegen import cache

    if arguments.action == "save":
        output = _output(arguments.file)
        data, count = cache.packed()
        archive.write_atomically(output, data)
        print(f"saved {count} entries of {cache.folder()} in {output} ({len(data):,} bytes)")
        return
    with open(arguments.file, "rb") as file:
        try:
            print(f"loaded {cache.unpack(file)} entries into {cache.folder()}")
        except ValueError as error:
            raise ValueError(f"nothing was loaded from {arguments.file}: {error}") from error


def calibrate(arguments: Namespace) -> None:
    from millihenry.compiler.driver.calibration import campaign
    from millihenry.schedule.coefficients import VARIABLE

    timings = Path(arguments.timings)
    steps = () if arguments.fit_only else campaign.record(timings, arguments.cases.split(","))
    if not arguments.fit_only and torch.cuda.is_available():
        _output(timings).touch()
    if timings.exists():
        inputs.protect(timings)
    output = _output(arguments.output)
    for line in itertools.chain(steps, campaign.refit(timings, output)):
        print(line, file=sys.stderr, flush=True)
    print(f"To use them: export {VARIABLE}={shlex.quote(str(output.resolve()))}")


def doctor(arguments: Namespace) -> None:
    from millihenry.codegen import cache

    def show(name: str, text: str) -> None:
        print(f"{name:<15}{text}", flush=True)

    def example(x: torch.Tensor) -> torch.Tensor:
        return (2 * x).softmax(-1)

    show("python", platform.python_version())
    for package in ("millihenry", "torch", "triton", "cuda-bindings"):
        show(package, importlib.metadata.version(package))
    gpus = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
    described = "; ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {gpu.total_memory >> 30} GiB)" for gpu in gpus)
    show("GPU", described or "none: kernels can be built, and checked in Triton's interpreter")
    used = sum(entry.stat().st_size for entry in cache.folder().glob("*.mh"))
    show("cache", f"{cache.folder()} ({used >> 20} of {cache.limit() >> 20} MB used)" if cache.limit() else "off")
    start, x = time.perf_counter(), torch.randn(4, 64, device="cuda" if gpus else "cpu")
    torch.testing.assert_close(torch.compile(example, backend="millihenry", fullgraph=True)(x), example(x))
    show("compile", f"ok: a softmax on {x.device} agrees with eager ({time.perf_counter() - start:.1f} s)")
    show("export", f"ok: built for {millihenry.export(example, (x,)).targets[0]}")


COMMANDS = {
    "compile": compile_program,
    "run": run,
    "explain": explain,
    "opt": opt,
    "cache": carry_cache,
    "calibrate": calibrate,
    "doctor": doctor,
}


def _distinct(names: Iterable[str]) -> list[str]:
    """`x["a.b"]` and `x["a"]["b"]` are spelled alike, so the later one gains a prime."""
    taken: dict[str, None] = {}
    for name in names:
        while name in taken:
            name += "'"
        taken[name] = None
    return list(taken)


def _as_saved(x: Any) -> Any:
    if isinstance(x, str):
        return x
    x = torch.as_tensor(x, dtype=torch.float64 if isinstance(x, float) else None)
    return x.cpu().clone(memory_format=torch.contiguous_format)


def _protect_sources(objects: Iterable[Any]) -> None:
    for path in filter(os.path.exists, (getattr(inspect.getmodule(each), "__file__", None) or "" for each in objects)):
        inputs.protect(path)


def _passes() -> dict[str, Callable[..., Any]]:
    return {step.__name__: step for step in millihenry.default_passes()}


def _options(arguments: Namespace, **options: Any) -> Options:
    known = _passes()

    def find(name: str) -> Callable[..., Any]:
        home, _, function = name.rpartition(":")
        if home.endswith(".py"):
            sys.path.insert(0, str(Path(home).parent))
            return getattr(importlib.import_module(Path(home).stem), function)
        if not home and name not in known:
            raise ValueError(f"unknown pass {name!r}: it must be MODULE:FUNCTION, or one of {', '.join(known)}")
        return known.get(name) or pkgutil.resolve_name(name)

    if arguments.passes is not None:
        options["passes"] = [find(name.strip()) for name in arguments.passes.split(",") if name.strip()]
        _protect_sources(options["passes"])
    if arguments.machine is not None:
        numbers = [int(part) if part.strip().isdecimal() else 0 for part in arguments.machine.split(",")]
        if len(numbers) != 3 or 0 in numbers:
            raise ValueError(f"--machine takes three positive numbers, as in 132,1024,32768, not {arguments.machine!r}")
        options["target"] = millihenry.Target(*numbers)
    options["contractions"] = arguments.contractions
    return millihenry.Options.parse(options | ({"dump": arguments.dump} if arguments.dump else {}))


def _output(name: str | Path) -> Path:
    """Checked before the work, rather than after."""
    path = Path(name)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    inputs.check_spared(path)
    return path


def _read(name: str, options: Options) -> Exported | Program:
    from millihenry.compiler.driver.reproducers import Diagnosed
    from millihenry.compiler.frontend.export.trace import trace
    from millihenry.ir.text.parser import parse
    from millihenry.ir.text.syntax import MAX_CHARACTERS, ParseError

    with open(sys.stdin.fileno() if name == "-" else name, "rb", closefd=name != "-") as file:
        data = file.read(4 * MAX_CHARACTERS + 1)  # enough to be refused
        if data.startswith(b"PK\3\4") or name.endswith(".pt2"):
            return trace(
                _load_exported(name, data + file.read()), (), None, None, functools.partial(Diagnosed, options=options)
            )
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        return parse(data.decode(encoding, errors="replace"))
    except ParseError as error:
        raise ValueError(f"{name}: {error}") from None


def _load_exported(name: str, data: bytes) -> torch.export.ExportedProgram:
    """PyTorch logs the cause of a failure with its traceback, and then raises an error that does not name it."""
    if data[30:].startswith(archive.MANIFEST.encode()):
        raise ValueError(f"{name} is an artifact, which is compiled already: give the .pt2 file or the IR text")
    causes: list[BaseException | None] = []

    def note(record: logging.LogRecord) -> bool:
        causes.append(record.exc_info[1] if record.exc_info else None)
        return False

    log = logging.getLogger("torch.export")
    log.addFilter(note)
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.export.load(io.BytesIO(data))
    except Exception as error:
        cause: BaseException = next(filter(None, causes), error)
        while cause.__cause__ is not None:
            cause = cause.__cause__
        advice = "if it uses custom operators or classes, name their module with --import"
        reason = str(cause).partition(". ")[0]
        raise ValueError(f"{name} cannot be read by torch.export.load: {reason:.300} ({advice})") from error
    finally:
        log.removeFilter(note)
