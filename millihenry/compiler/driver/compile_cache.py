"""Puts the disk cache, the autotuner and CUDA graphs around a compilation."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from millihenry.codegen import cache
from millihenry.codegen.build import build
from millihenry.codegen.host import Generated, generate
from millihenry.compiler.driver import pipeline, progress, trace_cache
from millihenry.compiler.driver.autotune import Tuner, Tuning
from millihenry.compiler.driver.capture_safety import usage_of
from millihenry.compiler.driver.measured_plans import Measurer
from millihenry.compiler.driver.observation import Served, Watch, contents_of
from millihenry.compiler.driver.options import Options
from millihenry.compiler.driver.pipeline import Compiled, add_binaries
from millihenry.compiler.driver.reproducers import Diagnosed
from millihenry.compiler.frontend.capture import capture
from millihenry.compiler.frontend.eager import keeping_tangents
from millihenry.compiler.frontend.lowered import Lowered
from millihenry.compiler.frontend.torch_private import real_tensors
from millihenry.runtime.artifact import Artifact
from millihenry.runtime.cuda_graphs import GraphRunner, Runner, Usage
from millihenry.runtime.executable import Executable
from millihenry.schedule.target import target_of

Keep = Callable[[Compiled, Artifact, Usage], None]


def compile_graph(module: Any, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    """What runs one of Dynamo's graphs, from the earliest stage at which the cache has it."""
    is_for_gpu = options.target or any(getattr(x, "is_cuda", False) for x in inputs)
    if options.contractions == "auto" and not (is_for_gpu or options.batch_invariant):
        options = dataclasses.replace(options, contractions="library")  # an interpreted kernel is never the faster
    # Nothing can tell whether a user's pass or hook is the one that it was.
    caching, watch = bool(cache.limit()) and not options.experimental, Watch(module)
    compile = functools.partial(watch.serve, functools.partial(_cached if caching else _compiled, options=options))
    with progress.shown(watch.title):
        text = trace_cache.describe(module, inputs) if caching else None
        key = text and _key(options, text)
        if key and (plain := trace_cache.load(key)):
            return keeping_tangents(plain.joined(compile), module)
        captured = capture(module, inputs, Diagnosed(module, inputs, options), compile)
    if captured.left_to_eager:
        watch.leave_to_eager(captured.left_to_eager)
    if key and captured.plain:
        trace_cache.store(key, captured.plain)
    return captured.run


def _key(options: Options, text: str) -> str:
    return cache.key(f"{dataclasses.replace(options, cuda_graphs=False)} {text}")


def _compiled(graph: Lowered, options: Options, keep: Keep = lambda *_: None) -> Served:
    with relaxed_gc(), real_tensors():
        compiled = compile_lowered(graph, options)
        run = with_modes(compiled, options, graph.saved, keep)
    return Served(run, compiled.artifact, contents_of(compiled), lambda: compiled)


def compile_lowered(graph: Lowered, options: Options) -> Compiled:
    measures = options.autotune and options.contractions == "auto" and _can_measure(graph.device)
    measure = Measurer(graph.device, options) if measures else None
    return pipeline.compile_program(graph.program(), graph.device, options, measure)


def _cached(graph: Lowered, options: Options) -> Served:
    """The key is the program itself. Passes and code generation read nothing else, so no entry can be stale."""
    key = _key(options, f"{graph.device} {_machine(graph.device)}\n{graph.text()}")
    if (entry := cache.load(key)) is None:
        return _compiled(graph, options, functools.partial(_keep, key, graph))
    artifact, details = entry
    artifact.constants = {name: graph.constants[number] for name, number in details["constants"].items()}
    run: Runner = Executable(artifact, graph.device, build)
    if options.cuda_graphs:
        run = GraphRunner(run, graph.device, Usage(**details["usage"]), graph.saved)
    again = real_tensors()(functools.partial(compile_lowered, graph, options))
    return Served(run, artifact, details["contents"], again, is_hit=True)


@contextlib.contextmanager
def relaxed_gc() -> Iterator[None]:
    """Compiling makes many lasting objects, and Python's collector would spend a sixth of the time revisiting them."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 200_000), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def with_modes(compiled: Compiled, options: Options, saved: int = 0, keep: Keep = lambda *_: None) -> Runner:
    """`compiled.run`, tuned and replayed as the options ask. `keep` is given the final artifact."""
    run, program, device = compiled.run, compiled.optimised, compiled.device
    usage = usage_of(program, device, raises=options.bounds == "raise")

    def keep_tuned(tuned: Generated) -> None:
        add_binaries(tuned.artifact, device)
        keep(compiled, tuned.artifact, usage)

    if options.autotune and _can_measure(device):
        asserts = device.type == "cuda" and options.bounds == "assert"
        write = functools.partial(generate, program, asserts, unfit=compiled.unfit, overlap=options.overlap)
        run = Tuning(device, Tuner(target_of(program), options.tiling), write, keep_tuned)
    else:
        keep(compiled, compiled.artifact, usage)
    return GraphRunner(run, device, usage, saved) if options.cuda_graphs else run


def _can_measure(device: torch.device) -> bool:
    return device.type == "cuda"


def _machine(device: torch.device) -> str:
    if device.type != "cuda":
        return device.type
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name} {gpu.major}.{gpu.minor} {gpu.multi_processor_count}"


def _keep(key: str, graph: Lowered, compiled: Compiled, artifact: Artifact, usage: Usage) -> None:
    """Constants are kept as their places in the program, since each process brings its own."""
    places = {id(x): number for number, x in enumerate(graph.constants)}
    constants = {name: places[id(x)] for name, x in artifact.constants.items()}
    details = {"constants": constants, "usage": dataclasses.asdict(usage), "contents": contents_of(compiled)}
    cache.store({key: (dataclasses.replace(artifact, constants={}), details)})
