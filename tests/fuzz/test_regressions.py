"""Faults that the fuzzer, or reading the code, once found."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from millihenry import Target, jagged
from millihenry.codegen.build import inspect
from millihenry.codegen.shuffles import may_misplace_bytes
from millihenry.runtime.artifact import Build
from tests.fuzz.oracle import Mistraced, compare, data, indices, offsets
from tests.support import TINY, check, compiled, ramp, to_device

f32 = torch.float32


def test_a_load_that_varies_only_along_a_ragged_axis():
    def program(x, pick, ends):
        return [jagged.from_padded(x[:, pick.argmax(-1)], ends, 1)]

    compare(program, [[data([2, 2, 2, 9], f32, 0), data([2, 2], f32, 1), offsets(2, 1, 2, 0)]], audit=True)

    def program(x, ends):
        padded = jagged.to_padded(x, ends, 6)
        return [(padded * torch.arange(6, device=x.device).bfloat16()).sum(1)]

    compare(program, [[data([9], torch.bfloat16, 0), offsets(4, 9, 6, 0)]], rounded=["output 0"], audit=True)


def test_a_check_along_an_unaligned_row_that_does_not_know_the_row():
    def program(x, columns):
        return [x[x.argmax(-1)][:, columns]]

    compare(program, [[data([9, 9], torch.float16, 1), indices([9], -9, 9, 1)]], target=TINY)


def test_the_variance_of_a_long_scan():
    compare(lambda x: [x.cumsum(0).var(0)], [[data([70], f32, 0)]], rounded=["output 0"], target=TINY)


@pytest.mark.parametrize("stride", [0, 1])
def test_a_scatter_onto_an_input_that_overlaps_itself(stride):
    def program(x, rows, updates):
        return [x.index_add(0, rows, updates).sum(1)]

    compare(program, [[data([6, 5], f32, 1, tied=(0, stride)), indices([3], 0, 6, 1), data([3, 5], f32, 2)]])


def test_the_host_never_divides_by_a_size_that_is_zero():
    def selected(x):
        return [x[x[:, 0] > 50].t().flatten().repeat(2) + 1]

    compare(selected, [[data([9, 3], f32, 0) + 100], [data([9, 3], f32, 0)]])

    def filled(x, y):
        x.reshape(3, -1).copy_(y)
        return []

    compare(filled, [[data(shape, f32, 0), data([3, 1], f32, 1)] for shape in ([6, 4], [12, 3])], dynamic=True)


def test_a_cat_of_pieces_that_are_empty_along_another_dimension():
    def program(x, none):
        return [torch.cat([(x > 50).nonzero(), none], 1), torch.cat([none] * 20, 1)]

    compare(program, [[data([3], f32, 0), data([0, 13], torch.int64, 0)]])


def test_a_loop_beside_a_row_that_fills_the_block():
    def program(table, x, updates):
        rows = x.clamp(0, 1)
        doubled = rows.repeat_interleave(2, 2)
        return [table.scatter_add(0, 1 - rows, updates), doubled, (1 - rows).amin(1), F.pad(doubled, [1, 0], "reflect")]

    x, updates = data([16, 5, 1], torch.int64, 1, [1, 0, 2], step=2), data([16, 5, 1], torch.float64, 2, [2, 0, 1])
    compare(program, [[data([2, 5, 1], torch.float64, 0), x, updates]], target=Target(processors=1, block=8, row=32))


def test_a_returned_view_of_a_mutated_input_that_has_an_offset():
    def program(x):
        rows = x.permute(1, 0)
        rows[1::2].neg_()
        return [rows.unflatten(1, (1, -1))]

    args = [data([17, 8], f32, 0, order=[1, 0], offset=1)]
    assert torch.equal(compiled(program, dynamic=True)(*to_device(args))[0], program(*to_device(args))[0])


def test_a_pass_that_runs_after_memory_is_planned():
    def program(x):
        doubled = x * 2
        x.add_(1)
        return [doubled.flip(0) + x]

    compare(program, [[data([40], f32, 0)]], target=TINY, passes="plan_memory inline")


def test_a_sweep_inside_a_sweep_of_the_same_dimension():
    calls = [[data(shape, f32, 0, tied=(1, 0))] for shape in ([4, 257], [5, 514])]
    settings = {"grad": True, "dynamic": True, "target": Target(processors=2, block=64, row=256)}
    compare(lambda x: [x.log_softmax(0).log_softmax(1)], calls, rounded=["output 0"], **settings)


def test_equal_operators_with_several_results_give_outputs_of_their_own():
    def program(x):
        return x.max(0)[1], x.max(0)[1][1:], x.max(0)[0], x.max(0)[0]

    check(program, ramp(3, 4), grad=True)


def test_small_index_arithmetic_is_not_packed_for_an_assembler_that_drops_its_constant():
    def program(x, ends):
        return jagged.from_padded(torch.stack([x, x + 1]), ends, 20)

    def wide(outline, usual):
        return replace(usual, blocks=(16, 32), warps=4)

    arguments = ramp(13, 1, 3).half(), torch.tensor([0, 13, 20], dtype=torch.int32)
    (launch,) = check(program, *arguments, tiling=wide, bounds="raise").kernels
    ptx = inspect(Build(launch.kernel, 90, aligned=True)).ptx
    assert "s16x2" not in ptx and "u16x2" not in ptx  # Triton 3.6 packs this kernel's


def test_a_result_far_from_eager_passes_only_if_it_is_as_near_to_float64():
    def program(x, updates):
        return [x.index_put((torch.zeros_like(updates, dtype=torch.int64),), updates, accumulate=True)]

    def spoiled(x, updates):
        return [program(x, updates)[0] + 900 * torch.compiler.is_compiling()]

    calls = [[torch.zeros(2, dtype=torch.bfloat16), torch.ones(400, dtype=torch.bfloat16)]]  # eager may stop at 256
    compare(program, calls, rounded=["output 0"])
    with pytest.raises(Mistraced, match="is off by"):
        compare(spoiled, calls, rounded=["output 0"])


@pytest.mark.parametrize("scan", [lambda x: x.cumprod(0), lambda x: x.cumsum(0), lambda x: x.logcumsumexp(0)])
def test_a_scan_of_a_length_that_only_a_guard_shows_to_be_one(scan):
    calls = [[data([length], f32, 0)] for length in (6, 5)]
    compare(lambda x: [scan(x.chunk(3)[-1].sigmoid())], calls, dynamic=True, rounded=["output 0"])


def test_bytes_that_a_warp_shuffles_keep_their_places():
    """Triton 3.6 moves these flags from one layout to another, and took the second of each row for the third."""

    def chained(outline, usual):
        return replace(usual, blocks=(128, 8), modes=("grid", "chain"), warps=4)

    def program(x):
        return (sums := x.to(torch.int8).cumsum(2)), sums.tril()

    (launch,) = check(program, data([6, 32, 4], torch.bool, 196), tiling=chained).kernels
    assert not may_misplace_bytes(inspect(Build(launch.kernel, 90, aligned=True)).ptx)


def test_a_kernel_for_which_triton_fails_to_remove_conversions_still_builds():
    def looped(outline, usual):
        return replace(usual, blocks=(4, 8, 64), modes=("grid", "loop", "loop"), warps=2)

    def program(x, picks):
        weights, columns = x.softmax(1), torch.arange(len(picks), device=x.device) * 2 % x.size(1)
        return [weights, weights.index_select(1, columns).softmax(1)]

    options = {"target": Target(processors=2, block=64, row=256), "tiling": looped, "audit": True}
    compare(program, [[ramp(5, 5) / 8, ramp(63)]], dynamic=True, rounded=["output 0", "output 1"], **options)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: (padded := F.pad(x, [1, 0], value=1))[padded > 0].cumsum(0),
        lambda x: x.expand(-1, 5).flatten().sum(),
        lambda x: x.expand(-1, 5).flatten().cumsum(0),
        lambda x: x.expand(-1, 5).sum(),
    ],
)
def test_a_load_that_leaves_an_empty_loop_stays_inside_its_buffer(use):
    """The slice has one row or none, so its address needs no axis. With none, it starts at the end of `found`."""

    def program(x):
        found = x.nonzero() * 2
        return [use(found[3:4]), found]

    compare(program, [[torch.arange(4) < count] for count in (4, 3, 0)])
