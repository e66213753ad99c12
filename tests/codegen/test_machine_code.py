"""Full-size programs, compiled for sm_90: the widths of their accesses and indices, and their spills."""

import re
import subprocess
import textwrap

import pytest
import torch
import triton

from millihenry.codegen.build import TOLERATED_SPILL, inspect
from millihenry.codegen.host import generate
from millihenry.compiler.driver import pipeline
from millihenry.compiler.driver.options import Options
from millihenry.extend import parse
from millihenry.runtime.artifact import Build
from millihenry.schedule import streaming
from millihenry.schedule.target import Target
from millihenry.schedule.tiling import Tiling
from tests.frontend.ops.test_scans import every_scan
from tests.passes.harness import optimised, read
from tests.support import DEVICE, TINY, check, compiled, ramp

WIDE = r"\.v4\.[bf]32|\.v2\.[bf]64|async\.cg"  # 16 bytes


def rows(dtype, m, n, value, sizes="", layout=""):
    return f"""
        {sizes}
        def program(x: {dtype}[{m}, {n}]{layout}, k: i64[{m}]):
            y = {dtype}[{m}, {n}]
            for i, j in loops({m}, {n}):
                y[i, j] = {dtype}({value.format(n=n)})
            return y
    """


def kernels(text):
    return generate(optimised(text, Target()), asserts=True).artifact.kernels


def accesses(text):
    """The loads and stores of the usual kernel, which must not spill."""
    (kernel,) = (kernel for kernel in kernels(text) if not kernel.generic)
    built = inspect(Build(kernel, 90, aligned=True))
    assert built.spill_bytes == 0
    return [re.findall(pattern, built.ptx) for pattern in (r"\bld\.global\S*|\bcp\.async\.c[ag]", r"\bst\.global\S*")]


SCALED = "f32(x[i, j]) * 2"
CENTRED = "f32(x[i, j]) - reduce(add, [f32(x[i, r]) for r in range({n})])"
SCANNED = "scan(add, [f32(x[i, r]) for r in range({n})], at=j)"
ALIGNED = {
    "pointwise": rows("f32", 4096, 4096, SCALED),
    "pointwise bf16": rows("bf16", 4096, 4096, SCALED),
    "dynamic": rows("bf16", "m", "n", SCALED, sizes="m = size(low=2, hint=4096); n = size(low=2, hint=4096)"),
    "transpose": rows("f32", 4096, 4096, SCALED, layout="(strides=(1, 4096))"),
    "short row": rows("bf16", 16384, 768, CENTRED),
    "row in registers": rows("f32", 4096, 16384, CENTRED),
    "looped row": rows("f32", 2048, 262144, CENTRED),
    "scan": rows("f32", 4096, 4096, SCANNED),
}


@pytest.mark.parametrize("name", ALIGNED)
def test_aligned_rows_move_only_in_16_byte_accesses(name):
    for instructions in accesses(ALIGNED[name]):
        assert instructions and all(re.search(WIDE, each) for each in instructions), set(instructions)


@pytest.mark.parametrize(
    "text",
    [
        rows("bf16", 4096, 50257, CENTRED),
        rows("f32", 1, 10_000_019, SCALED),
        rows("f32", 8192, 1024, "x[indirect(k[i], below=8192), j]"),
    ],
    ids=["odd row", "odd length", "gather"],
)
def test_awkward_rows_keep_16_byte_accesses(text):
    for instructions in accesses(text):
        assert any(re.search(WIDE, each) for each in instructions), set(instructions)


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_mask_beside_wider_data_needs_no_shared_memory(dtype):
    (kernel,) = kernels(f"""
        def program(x: {dtype}[4096, 4096], keep: bool[4096, 4096]):
            y = {dtype}[4096, 4096]
            for i, j in loops(4096, 4096):
                y[i, j] = {dtype}(where(keep[i, j], f32(x[i, j]), 0.0))
            return y
    """)
    assert inspect(Build(kernel, 90, aligned=True)).binary.shared_bytes == 0


def is_wide(kernel):
    return "program_id(0).to(tl.int64)" in kernel.source


@pytest.mark.parametrize("value", [SCALED, CENTRED, SCANNED], ids=["pointwise", "reduction", "scan"])
def test_indices_have_64_bits_only_where_32_could_overflow(value):
    assert [*map(is_wide, kernels(rows("bf16", 2**19, 2048, value)))] == [False]
    assert [*map(is_wide, kernels(rows("bf16", 2**20 + 1, 2048, value)))] == [True]
    assert [*map(is_wide, kernels(rows("bf16", "m", 2048, value, sizes="m = size(low=2, hint=4096)")))] == [False, True]


def test_a_few_elements_that_lie_far_apart_take_64_bits():
    assert [*map(is_wide, kernels(rows("f32", 3, 8, SCALED, layout=f"(strides=({2**30}, 1))")))] == [True]


def test_results_stay_right_when_addresses_pass_32_bits_after_compiling():
    def program(x, rows):
        return x + 1, x.sum(0), x.cumsum(1), x[rows], x.t().flatten()

    storage = torch.empty(2**31 + 64, dtype=torch.int8, device=DEVICE)  # only the pages that are touched cost memory
    function, rows = compiled(program, dynamic=True), torch.tensor([2, -1, 0, 1], device=DEVICE)
    for stride in (100, 2**30 + 1):
        x = storage.as_strided((3, 8), (stride, 1)).copy_(ramp(3, 8) + stride % 7)
        torch.testing.assert_close(function(x, rows), program(x, rows))
    assert len(function.graphs) == 1


def test_positions_in_a_huge_tensor_that_is_never_stored():
    def program(x, at):
        return x.expand(2**30, 7).flatten()[at], torch.arange(2**33, device=x.device)[at] // 3

    x, at = ramp(7).to(DEVICE), torch.tensor([5, 2**31, 2**32 + 3], device=DEVICE)
    torch.testing.assert_close(compiled(program)(x, at), (x[at % 7], at // 3))


def test_sweeps_that_never_meet_each_get_a_whole_block():
    (kernel,) = kernels("""
        def program(x: f32[4096, 8192], y: f32[4096, 12288]):
            z = f32[4096]
            for i in loops(4096):
                z[i] = reduce(add, [x[i, r] for r in range(8192)]) + reduce(add, [y[i, r] for r in range(12288)])
            return z
    """)
    blocks = [int(block) for block in re.findall(r"y\d = .*arange\(0, (\d+)", kernel.source)]
    assert len(blocks) == 2 and min(blocks) >= 512


def test_a_scan_beside_lanes_that_it_does_not_use():
    """Triton 3.6 shuffles the wrong lanes in a scan of an [n, 1] block, so the scan must be of a flat one."""
    function = compiled(lambda a, b: a.cumsum(0)[:, None] * b)
    a, b = ramp(8).to(DEVICE), ramp(8, 2).to(DEVICE)
    assert torch.equal(function(a, b), a.cumsum(0)[:, None] * b)
    (kernel,) = function.report().kernels
    assert re.search(r"tl.associative_scan\(tl.reshape\(\w+, \[8\]\), 0,", kernel.source)


def test_a_reduction_of_tuples_beside_lanes_that_it_does_not_use():
    """With `axis=None`, Triton pairs values with the wrong positions."""

    def program(x):
        y = x.abs() - x.abs().argmax()
        z = y[1::2].flip(0)
        y[1::2] *= z
        return x.abs(), y, z

    x = ramp(33) / 64
    x[6] = 3
    (kernel,) = check(program, x).kernels
    first, second = re.findall(r"tl.reduce\(\(.*axis=(\w+)", kernel.source)
    assert first.isdigit() and second == "None"


def test_rows_that_read_the_same_records_share_a_program():
    (kernel,) = kernels("""
        def program(points: f32[8192, 2]):
            y = f32[8192, 8192]
            for i, j in loops(8192, 8192):
                y[i, j] = points[i, 0] * points[j, 0] + points[i, 1] * points[j, 1]
            return y
    """)
    assert len({*re.findall(r"x(\d) = .*arange", kernel.source)}) == 2


def test_a_long_body_gets_more_warps_so_that_each_thread_has_less_code_to_build():
    def warps(taps):
        terms = " + ".join(f"exp(f32(x[i, r]) * {n + 2})" for n in range(taps))
        return [each.warps for each in kernels(rows("bf16", 4096, 925, f"reduce(add, [{terms} for r in range(925)])"))]

    assert (warps(1), warps(40)) == ([1], [2])


def test_dots_avoid_what_ptxas_assembles_wrongly():
    text = """
        def program(x: bf16[1024, 4096], w: i8[4096, 4096]):
            y = f32[1024, 4096]
            for i, j in loops(1024, 4096):
                y[i, j] = reduce(add, [f32(x[i, k]) * f32(bf16(w[j, k])) for k in range(4096)])
            return y
    """
    ptx = inspect(Build(kernels(text)[0], 90, aligned=True)).ptx
    assert re.search(r"wgmma.mma_async\S* \{[^}]*\}, \{", ptx), "the left factor is not in registers"
    assert re.findall(r"wgmma.wait_group.sync.aligned (\d)", ptx)[-2:] == ["0", "0"]  # in the loop, and after it
    assert not re.search(r"add\.s64 .*, \d{19};", ptx)


STORED_FACTOR = """
    def program(x: bf16[12544, 384], w: bf16[384, 512]):
        copy = bf16[12544, 384]
        y = f32[12544, 512]
        with nest():
            for i, k in loops(12544, 384):
                copy[i, k] = x[(i + 3) % 12544, k]
            for i, j in loops(12544, 512):
                y[i, j] = reduce(add, [f32(x[(i + 3) % 12544, r]) * f32(w[r, j]) for r in range(384)])
        return y, copy
"""


def pipelined(stages, descriptors):
    def tiling(outline, usual):
        blocks = tuple(256 if dim.axis.extent == 512 else 64 for dim in outline.dims)
        return Tiling(blocks, tuple("grid" if dim.spread else "loop" for dim in outline.dims), 4, stages, descriptors)

    return tiling


@pytest.mark.parametrize("descriptors", [False, True])
@pytest.mark.parametrize("stages", [2, 3])
def test_a_dot_ends_before_its_factor_is_fetched_again_if_that_is_also_stored(stages, descriptors):
    """Triton gives such a tile no spare slot in shared memory."""

    def is_synchronous(text):
        (kernel, *_) = generate(read(text, Target()), True, pipelined(stages, descriptors)).artifact.kernels
        ptx = inspect(Build(kernel, 90, aligned=True)).ptx
        return set(re.findall(r"wgmma\.commit_group\S*\s+(\S+ ?\d*)", ptx)) == {"wgmma.wait_group.sync.aligned 0"}

    assert is_synchronous(STORED_FACTOR)
    assert not is_synchronous(STORED_FACTOR.replace("= x[(i + 3) % 12544, k]", "= bf16(1.0)"))


@pytest.mark.skipif(DEVICE.type != "cuda", reason="only a GPU can race")
@pytest.mark.parametrize("descriptors", [False, True])
@pytest.mark.parametrize("stages", [2, 3])
def test_a_product_whose_factor_is_also_stored_is_right_every_time(stages, descriptors):
    options = Options(passes=[], tiling=pipelined(stages, descriptors and Target.of_device(DEVICE).capability == 90))
    run = pipeline.compile_program(read(STORED_FACTOR, None), DEVICE, options).run
    x, w = (torch.randint(-3, 4, shape, device=DEVICE).bfloat16() for shape in [(12544, 384), (384, 512)])
    want = x.roll(-3, 0).double() @ w.double()
    assert all(torch.equal(run([x, w])[0].double(), want) for _ in range(20))


def test_a_row_that_spills_gives_way_to_a_smaller_block(monkeypatch):
    def held_first(outline, *arguments):
        return sorted(cheapest(outline, *arguments[:2], 2000), key=lambda each: "loop" in each.tiling.modes)

    def built(gpus):
        program = parse(textwrap.dedent(rows("f64", 512, 32768, CENTRED.replace("f32", "f64"))))
        (launch,) = pipeline.compile_to_source(program, DEVICE, Target(), Options(), True, gpus).launches
        return inspect(Build(launch.kernel, 90, aligned=True)).spill_bytes

    cheapest = streaming.cheapest
    monkeypatch.setattr(streaming, "cheapest", held_first)
    assert built([]) > TOLERATED_SPILL >= built([90])


def test_staged_loads_whose_addresses_seldom_move_still_count_as_whole_blocks():
    """Heads that share their keys, summed together with the queries. The usual tiling must fit shared memory."""
    text = """
        def program(k: bf16[4, 768, 96], q: bf16[6152, 96], g: bf16[6152, 96], v: bf16[4, 768, 96]):
            y = f32[768]
            for j in loops(768):
                for r in loops(6152):
                    s[r] = reduce(add, [f32(k[r // 1538, j, d]) * f32(q[r, d]) for d in range(96)])
                    t[r] = reduce(add, [f32(v[r // 1538, j, d]) * f32(g[r, d]) for d in range(96)])
                y[j] = reduce(add, [fast_exp(s[r]) * t[r] for r in range(6152)])
            return y
    """
    target = Target(bandwidth=1e9)
    (kernel,) = generate(read(text, target), asserts=True).artifact.kernels
    assert inspect(Build(kernel, 90, aligned=True)).binary.shared_bytes <= target.shared_bytes


def test_the_registers_of_a_shared_launch_do_not_grow_with_its_parts():
    steps = "".join(
        f"""
            y{n} = f32[4096]
            for i in loops(4096):
                y{n}[i] = x{n}[i] * 2"""
        for n in range(100)
    )
    (kernel,) = kernels(f"""
        def program({", ".join(f"x{n}: f32[4096]" for n in range(100))}):{steps}
            return {", ".join(f"y{n}" for n in range(100))}
    """)
    assert inspect(Build(kernel, 90, aligned=True)).registers <= 32


def test_a_part_is_tiled_for_the_warps_of_its_launch():
    """The long rows take many warps. Under those, the block that suits the other part alone would have no vectors."""
    text = """
        def program(x: f32[4096, 16384], z: f32[16777216]):
            y = f32[4096, 16384]
            w = f32[16777216]
            with nest():
                for i, j in loops(4096, 16384):
                    y[i, j] = x[i, j] - reduce(add, [x[i, r] for r in range(16384)])
                for k in loops(16777216):
                    w[k] = z[k] * 2
            return y, w
    """
    (kernel,) = generate(read(text, Target()), asserts=True).artifact.kernels
    found = re.findall(r"\b(?:ld|st)\.global\S*", inspect(Build(kernel, 90, aligned=True)).ptx)
    assert found and all(re.search(WIDE, access) for access in found)


def test_no_instruction_computes_two_predicates(tmp_path):
    """The flags of these reversed scans made ptxas pair an `and` with an `or`, and the gradient lost its last term."""
    x = 1 + torch.randn(2, 37, 3, dtype=torch.float64) / 8
    kernel = check(lambda x: every_scan(x, 1), x, grad=True, target=TINY).kernels[-1].kernel
    (path := tmp_path / "kernel.bin").write_bytes(inspect(Build(kernel, 90, aligned=True)).binary.cubin)
    code = subprocess.run([triton.knobs.nvidia.nvdisasm.path, "-c", path], capture_output=True, text=True).stdout
    assert {*re.findall(r"PLOP3.LUT \w+, U?(\w+)", code)} == {"PT"}


@pytest.mark.parametrize(("count", "instruction"), [(4, "redux.sync.min"), (16, "shfl.sync.bfly")])
def test_a_short_row_is_sorted_within_a_warp(count, instruction):
    (kernel,) = kernels(f"""
        def program(x: i32[65536, 128]):
            y = i64[65536, {count}]
            for i, j in loops(65536, {count}):
                key, position = sort([(x[i, t], index(t)) for t in range(128)], at=j)
                y[i, j] = position
            return y
    """)
    built = inspect(Build(kernel, 90, aligned=True))
    assert kernel.warps == 1 and not built.spill_bytes and instruction in built.ptx
