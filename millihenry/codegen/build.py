"""Builds kernels into binaries, with no GPU and no C compiler. The same build always gives the same bytes."""

import functools
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from millihenry.codegen import cache
from millihenry.codegen.ptx import made_safe, pairs_predicates, with_unpaired_predicates
from millihenry.runtime.artifact import Artifact, Binary, Build
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import WARP

Item = TypeVar("Item")
Result = TypeVar("Result")

TOLERATED_SPILL = 64  # bytes of a thread
_LINE_INFO = re.compile(r"^\s*\.(?:loc|file)\s.*\n|^\s*\.section\s+\.debug_\w+\s*\{[^}]*\}", re.MULTILINE)


@dataclass(frozen=True)
class Inspection:
    binary: Binary
    ptx: str
    registers: int  # of one thread
    spill_bytes: int


@functools.lru_cache(maxsize=4096)
def inspect(wanted: Build) -> Inspection:
    from millihenry.codegen import triton_private  # late, so that a warm cache never loads Triton

    ptx, *needs = triton_private.compile_to_ptx(wanted)
    free = _assemble(wanted, made_safe(_LINE_INFO.sub("", ptx)), *needs)
    # One program on an SM leaves memory idle while it computes, so cap the registers if two then fit without spills.
    target = Target.of_architecture(wanted.capability)
    half = target.registers // (2 * WARP * wanted.kernel.warps)
    has_room = 2 * free.binary.shared_bytes <= target.shared_bytes and "wgmma" not in ptx  # whose tiles need them all
    if 64 <= half < free.registers and has_room and not free.spill_bytes:
        capped = _assemble(wanted, free.ptx.replace("\n.reqntid", f"\n.maxnreg {half}\n.reqntid"), *needs)
        return free if capped.spill_bytes else capped
    return free


def _assemble(wanted: Build, ptx: str, *needs: Any) -> Inspection:
    cubin, log = _run_ptxas(wanted, ptx)
    if pairs_predicates(cubin):
        cubin, log = _run_ptxas(wanted, ptx := with_unpaired_predicates(ptx))
    if pairs_predicates(cubin):
        cubin, log = _run_ptxas(wanted, ptx, "-O0")
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)))
    spill_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
    return Inspection(Binary(cubin, needs[0], needs[1], spill_bytes), ptx, registers, spill_bytes)


def _run_ptxas(wanted: Build, ptx: str, *flags: str) -> tuple[bytes, str]:
    from millihenry.codegen import triton_private

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [*triton_private.assembler(wanted.capability), *flags, "-v", "kernel.ptx", "-o", "kernel.bin"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"ptxas could not assemble {wanted.kernel.name}:\n{result.stderr}")
        return Path(folder, "kernel.bin").read_bytes(), result.stderr


def fits(binary: Binary, target: Target) -> bool:
    """One that does not gives way to a smaller tiling."""
    return binary.spill_bytes <= TOLERATED_SPILL and binary.shared_bytes <= target.shared_bytes


def build(wanted: Build) -> Binary:
    return build_all([wanted])[wanted]


def build_all(builds: Iterable[Build]) -> dict[Build, Binary]:
    """Builds those that the disk cache lacks, and keeps them there."""
    keys = {wanted: cache.key(repr(wanted)) for wanted in builds}
    found = {wanted: entry[0].binaries[wanted] for wanted, key in keys.items() if (entry := cache.load(key))}
    missing = sorted(keys.keys() - found.keys(), key=lambda wanted: -len(wanted.kernel.source))  # the slowest first
    found |= {wanted: each.binary for wanted, each in on_threads(inspect, missing).items()}
    cache.store({keys[each]: (Artifact("", (each.kernel,), {}, {each: found[each]}), None) for each in missing})
    return {wanted: found[wanted] for wanted in keys}


def on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> dict[Item, Result]:
    """For a function that builds a kernel: all but Triton's front end runs without the GIL."""
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        return dict(zip(items, pool.map(function, items), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C waits for no more than the builds that have begun
