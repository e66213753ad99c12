"""as_strided: a slice where it is one, and equal to eager where it is not."""

import pytest
import torch

from tests.support import check, compiled, ramp, to_device

SLICES = {
    "same rank": ((4, 6, 1), (60, 10, 1), 0),
    "lower rank": ((4, 6), (60, 10), 0),
    "several dimensions": ((2, 3, 4), (60, 10, 1), 60 + 20 + 5),
    "permuted": ((5, 4, 2), (1, 60, 20), 3),
    "uneven step": ((4, 6, 4), (60, 10, 3), 0),
}


@pytest.mark.parametrize("view", SLICES.values(), ids=SLICES)
def test_a_slice_fuses_and_computes_only_its_elements(view):
    report = check(lambda x: (x * 2).as_strided(*view) + 1, ramp(4, 6, 10))
    assert (len(report.kernels), report.temp_bytes) == (1, 0)
    assert "//" not in report.ir and "%" not in report.ir


def test_a_slice_of_symbolic_sizes():
    def corner(x):
        rows, columns = x.shape
        return (x * 2).as_strided((rows - 1, columns - 2), (columns, 1), columns + 1) + 1

    report = check(corner, ramp(5, 7), dynamic=True, also=[(ramp(8, 11),)])
    assert (len(report.kernels), report.temp_bytes) == (1, 0)
    assert "//" not in report.ir and "%" not in report.ir


def general_views(x):
    return (
        x.as_strided((4, 5), (2, 1)),
        x.as_strided((3, 4), (0, 2), 1),
        x[1:].as_strided((2, 2), (7, 3)),
        x[1:].as_strided((3,), (4,), 0),
        x.as_strided((0, 3), (1, 1), 2),
        x.as_strided((), (), 5),
        torch.as_strided_copy(x, (2, 3), (1, 4), 2),
    )


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(
    "base",
    [lambda x: x, lambda x: x * 2, lambda x: x.t() * 2, lambda x: x.new_empty_strided((4, 6), (6, 1)).copy_(x)],
    ids=["input", "computed", "transposed", "filled"],
)
def test_general_views_equal_eager(base, scale):
    check(lambda x: [view * 3 if scale else view for view in general_views(base(x))], ramp(4, 6))


def test_an_inputs_offset_is_read_at_run_time():
    calls = [(ramp(60)[start : start + 24].view(4, 6),) for start in (5, 9, 0)]
    check(lambda x: [view * 3 for view in general_views(x)], *calls[0], also=calls[1:])


def test_a_base_with_gaps():
    def gapped(x):
        base = torch.empty_strided((3, 4), (8, 1), device=x.device).copy_(x)
        return base.as_strided((2, 2), (8, 2), 9) + 1

    check(gapped, ramp(3, 4))


def test_a_view_as_another_dtype_keeps_the_whole_storage():
    check(lambda x: (x * 2)[1:].view(torch.int32).as_strided((2, 2), (6, 1), 0) + 1, ramp(4, 6))


def test_gradients():
    check(lambda x: [view * 3 for view in general_views(x * 2)], ramp(4, 6), grad=True)


@pytest.mark.parametrize(
    "windows",
    [
        lambda x: x.unfold(1, 4, 2),
        lambda x: (x * 2).as_strided((3, 5, 4), (12, 2, 1)),
        lambda x: x.as_strided((6, 10, 3, 3), (12, 1, 12, 1)),
    ],
    ids=["unfold", "strided", "patches"],
)
def test_the_gradient_of_overlapping_windows_is_a_gather(windows):
    report = check(lambda x: windows(x).square().sum(-1), ramp(8, 12), grad=True)
    assert report.kernels and not any("atomic" in kernel.source for kernel in report.kernels)


def test_the_gradient_of_dynamic_windows_is_a_gather():
    def windows(x):
        rows, length = x.shape
        return x.as_strided((rows, (length - 4) // 2 + 1, 4), (length, 2, 1)).square()

    report = check(windows, ramp(3, 11), grad=True, dynamic=True)
    assert report.kernels and not any("atomic" in kernel.source for kernel in report.kernels)


def test_scatters():
    def scatters(x, y):
        computed = (x.t() * 2).as_strided_scatter(y, (2, 3), (7, 2), 3)
        return computed, x.as_strided_scatter(y, (2, 3), (6, 1)) + 1, computed.as_strided((4,), (5,), 1) + 1

    check(scatters, ramp(4, 6), -ramp(2, 3))


def test_a_scatter_keeps_the_rest_of_an_inputs_storage():
    def reach(x, y):
        return x.as_strided_scatter(y, (2,), (2,), 4).as_strided((8,), (1,), 0) + 1

    check(reach, ramp(20)[3:15], -ramp(2))


def test_writing_through_a_view():
    def write(x):
        y = x * 2
        y.as_strided((2, 2), (6, 2), 7).neg_()
        x.as_strided((3,), (7,)).add_(100)
        return y

    check(write, ramp(4, 6))


@pytest.mark.parametrize("base", [lambda x: x, lambda x: x * 2], ids=["input", "computed"])
def test_a_view_outside_its_storage_is_an_error(base):
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(lambda x: base(x).as_strided((3, 4), (5, 1)) + 1)(to_device(ramp(12)))


@pytest.mark.parametrize("part", [slice(5, 15), slice(3, 23, 2)], ids=["offset", "gaps"])
def test_a_mutated_input_keeps_its_storage(part):
    def twice(x):
        x += 1
        first = x.as_strided((3,), (1,)) * 2
        return first, torch.as_strided(x.mul_(3), (2, 2), (1, 3), 2) + 1

    check(twice, ramp(40)[part])


def test_under_vmap():
    check(torch.vmap(lambda x: x.sin().as_strided((2, 2), (1, 2)) + 1), ramp(3, 6))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_empty_view_keeps_its_place_in_the_storage(dynamic):
    def fn(x, empty, written):
        views = x[2:2].view(0, 3), (x * 2).split([1, 0, 4])[1].flatten(), empty[:, 1:], written[:, 1:-1].add_(1)
        return [view.as_strided([2], [2]) + 1 for view in views]

    check(fn, ramp(5, 6), ramp(3, 6)[1:1], ramp(3, 6)[:0], dynamic=dynamic)
