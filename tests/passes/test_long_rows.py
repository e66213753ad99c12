"""Jagged rows that are far longer than the rest, and column sums for each sample."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from millihenry.compiler.passes.balance_rows import balance_rows
from millihenry.jagged import to_padded
from millihenry.schedule.target import Target
from tests.passes.harness import after
from tests.support import check, compiled, to_device

QUICK = Target(processors=16, block=16, row=64, launch_seconds=1e-9)  # further launches are worth it on little data


def batch(*lengths, width=(24,)):
    return torch.randn(sum(lengths), *width), F.pad(torch.tensor(lengths).cumsum(0), (1, 0))


def pooled(values, offsets, how="sum"):
    return torch.segment_reduce(values, how, offsets=offsets, unsafe=True)


@pytest.mark.parametrize("how", ["sum", "mean", "max"])
def test_a_long_row_is_shared_among_programs_whichever_it_is(how):
    others = [batch(0, 64, 16, 17, 8), batch(21, 21, 21, 21, 21), batch(0, 0, 0, 0, 105)]
    ends, chunks, rows = check(lambda *x: pooled(*x, how), *batch(3, 90, 0, 7, 5), also=others, target=QUICK).kernels
    assert ends.nest.writes[0].shape == (5,) and chunks.nest.writes[0].shape[0] >= 4
    assert chunks.nest.writes[0] in rows.nest.reads


def test_dynamic_sizes_and_statistics_of_several_members():
    def fn(values, offsets):
        padded = to_padded(values, offsets, values.shape[0], -torch.inf)
        return padded.argmax(1), padded.amax(1)

    report = check(fn, *batch(3, 90, 1, 7), also=[batch(2, 1, 33)], dynamic=True, target=QUICK)
    assert len(report.kernels) == 3


def test_a_long_bag_of_embeddings():
    def fn(values, offsets):
        return F.embedding_bag(offsets[0], values[0], offsets[1], mode="sum")

    bags = torch.randint(50, (120,)), torch.tensor([0, 2, 100, 100, 119])
    assert len(check(fn, [torch.randn(50, 24)], bags, target=QUICK).kernels) == 4  # one checks the indices


def test_short_or_bounded_rows_and_small_data_keep_one_kernel():
    assert len(check(pooled, *batch(3, 90, 0, 7, 5)).kernels) == 1
    assert len(check(pooled, *batch(*[1] * 99, width=()), target=QUICK).kernels) == 1
    assert len(check(lambda *x: to_padded(*x, 8).sum(1), *batch(*[7] * 16), target=QUICK).kernels) == 1


def test_bad_offsets_are_still_an_error():
    values, offsets = to_device(batch(3, 90, 0, 7, 5))
    offsets[2] = 500
    with pytest.raises(IndexError, match=r"length|offset"):
        compiled(pooled, target=QUICK, bounds="raise")(values, offsets)


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
@pytest.mark.parametrize(("dynamic", "rows"), [(False, 37), (False, 32), (True, 37)])
def test_a_gain_for_each_sample_gets_its_gradient_in_the_pass_of_the_inputs(norm, dynamic, rows):
    def fn(x, gain, shift):
        return norm(x, (12,)) * (1 + gain) + shift

    def arguments(samples, rows):
        return torch.randn(samples, rows, 12), *torch.randn(2, samples, 1, 12).unbind()

    also = [arguments(2, 5), arguments(5, 70)] * dynamic
    report = check(fn, *arguments(3, rows), also=also, grad=True, dynamic=dynamic, target=replace(QUICK, processors=4))
    assert sum(each.bytes_moved > 3 * rows * 12 * 4 for each in report.kernels) == 2  # one forward, and one backward


def test_rows_that_overlap_do_the_rest_themselves_when_the_chunks_run_out():
    text = """
        def program(x: f32[100, 24], starts: i64[5]):
            y = f32[5, 24]
            for i, j in loops(5, 24):
                start = indirect(starts[i], below=101)
                length = indirect(99 - index(start), below=101 - start)
                y[i, j] = reduce(add, [x[start + r, j] for r in range(length)])
            return y
    """
    assert len(after([balance_rows], text, QUICK, starts=torch.tensor([0, 9, 1, 99, 30])).nests) == 3
