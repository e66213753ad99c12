import pytest
import torch
import torch.nn.functional as F

from tests.support import check


@pytest.mark.parametrize("aligned", [False, True])
def test_linear_interpolation_at_any_scale(aligned):
    def fn(x):
        planes = [F.interpolate(x, size, mode="bilinear", align_corners=aligned) for size in [(7, 3), (1, 16)]]
        lines = [F.interpolate(x[0, :, :, :n], 9, mode="linear", align_corners=aligned) for n in (1, 5)]
        return planes, lines, F.interpolate(x[None], scale_factor=(1, 2, 0.4), mode="trilinear", align_corners=aligned)

    check(fn, torch.randn(1, 2, 3, 5), grad=True)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_the_gradient_of_upsampling_is_one_kernel_that_gathers(mode):
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    report = check(torch.nn.Upsample(scale_factor=(2, 3), mode=mode), x, grad=True)
    assert (len(report.kernels), report.temp_bytes) == (2, 0)
    assert not any("atomic" in kernel.source for kernel in report.kernels)


def test_the_gradient_of_reflection_gathers():
    report = check(lambda x: F.pad(x, (1, 2, 3, 0), "reflect"), torch.randn(2, 4, 3).bfloat16(), grad=True)
    assert len(report.kernels) == 2 and not any("atomic" in kernel.source for kernel in report.kernels)
