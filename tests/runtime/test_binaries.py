"""Kernels build for a GPU without one."""

import struct
import subprocess

import pytest
from handwritten import SCALE, kernel

from millihenry.codegen.build import build, build_all, inspect
from millihenry.codegen.ptx import pairs_predicates
from millihenry.codegen.triton_private import assembler
from millihenry.runtime.artifact import Build


def test_only_the_aligned_build_uses_vectors():
    aligned, unaligned = inspect(Build(SCALE, 90, True)), inspect(Build(SCALE, 90, False))
    assert "st.global.v4" in aligned.ptx and ".v4" not in unaligned.ptx
    assert 0 < aligned.registers <= 32 and aligned.spill_bytes == 0


def test_the_same_build_gives_the_same_bytes():
    wanted = Build(SCALE, 90, True)
    assert inspect.__wrapped__(wanted).binary == build(wanted)
    assert b"debug_line" not in build(wanted).cubin


def test_build_all_builds_each_once():
    builds = [Build(SCALE, capability, True) for capability in (80, 90, 100, 90)]
    binaries = build_all(builds)
    assert len(set(binaries.values())) == 3 and all(binaries[each] == build(each) for each in builds)


def test_arithmetic_is_neither_contracted_nor_flushed():
    ptx = inspect(Build(kernel("x:*fp32", "v = tl.load(x)\ntl.store(x, libdevice.sqrt(v * v + v))"), 90, True)).ptx
    assert "fma" not in ptx and "ftz" not in ptx


@pytest.mark.parametrize("asserts", [False, True])
def test_asserts_are_kept_on_request(asserts):
    example = kernel("n:i32", 'tl.device_assert(n + 1 > 0, "negative")', asserts=asserts)
    assert ("__assertfail" in inspect(Build(example, 90, True)).ptx) == asserts


def test_ptxas_13_gets_tritons_workaround():
    for capability in (90, 100):
        command = assembler(capability)
        is_13 = "release 13." in subprocess.check_output([command[0], "--version"], text=True)
        assert ("--regAllocOptLevel=2" in command) == is_13


def test_the_assembler_that_inductor_puts_in_the_environment_is_not_used(monkeypatch, tmp_path):
    wanted, other = Build(SCALE, 90, True), tmp_path / "ptxas"
    expected = inspect.__wrapped__(wanted).binary
    other.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13.0.88'\n")
    other.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(other))
    assert inspect.__wrapped__(wanted).binary == expected


def test_only_machine_code_is_searched_for_paired_predicates():
    """An offset of 0x81C in the file's tables looks like that instruction, and would cost a kernel all optimisation."""
    cubin, lookalike = build(Build(SCALE, 90, True)).cubin, struct.pack("<QQ", 0x81C, 0)
    last = cubin.rindex(struct.pack("<Q", 0x7918))  # a no-op, of those that pad the code
    assert not pairs_predicates(cubin.ljust(1 << 16) + lookalike)
    assert pairs_predicates(cubin[:last] + lookalike + cubin[last + 16 :])


def test_scratch_memory_is_refused():
    body = "d = tl.make_tensor_descriptor(x, [64, 64], [64, 1], [8, 32])\nd.store([8, 0], d.load([0, 0]))"
    with pytest.raises(NotImplementedError, match="scratch"):
        build(Build(kernel("x:*fp32!", body), 90, True))
