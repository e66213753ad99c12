import pytest
import torch
import torch.nn.functional as F

from tests.support import check, compiled, to_device


def assert_close(fn, x, dynamic):
    """Results and gradients, against eager's in the same dtype."""

    def outcome(function):
        leaf = to_device(x).requires_grad_()
        results = function(leaf)
        weights = [torch.arange(y.numel()).view(y.shape).to(y) % 5 for y in results]
        return results, torch.autograd.grad(results, leaf, weights)

    torch.testing.assert_close(outcome(compiled(fn, dynamic)), outcome(fn), equal_nan=True, rtol=1e-5, atol=1e-4)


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


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_scales_that_keep_or_double_a_size(mode, dynamic):
    def fn(x):
        return [F.interpolate(x, scale_factor=scales, mode=mode) for scales in [(1.2, 2.1), (1.2, 1.1), (0.6, 1.15)]]

    assert_close(fn, torch.randn(1, 2, 4, 6), dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_how_far_a_pixel_that_is_not_finite_spreads(dynamic):
    def fn(x):
        linear = [F.interpolate(x, size, mode="bilinear") for size in [(3, 5), (3, 10), (6, 10)]]
        return *linear, F.interpolate(x, x.shape[2:], mode="bicubic")

    x = torch.randn(1, 2, 3, 5)
    x[0, 0, 1, 1], x[0, 1, 2, 4] = torch.nan, torch.inf
    assert_close(fn, x, dynamic)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample_outside_the_image_and_at_nan(mode):
    def fn(x, grid):
        paddings = "zeros", "border", "reflection"
        return [F.grid_sample(x, grid, mode, padding, aligned) for padding in paddings for aligned in (False, True)]

    x, coordinates = torch.randn(1, 2, 3, 4), torch.tensor([torch.nan, -torch.inf, -3.3, -1, 0.1, 0.9, 1.2])
    x[0, 1, 0, 0] = torch.nan
    args = to_device((x, torch.cartesian_prod(coordinates, coordinates)[None, None]))
    function = compiled(fn, fallback="allow" if args[0].is_cuda else "error")  # eager gives one of them to cuDNN
    torch.testing.assert_close(function(*args), fn(*args), equal_nan=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_replication_gathers(dynamic):
    def fn(x):
        return (
            F.pad(x, (1, 3, 0, 2), "replicate"),
            F.pad(x, (-1, 2), "replicate"),
            F.pad(x[..., :1], (2, 2), "replicate"),
        )

    report = check(fn, torch.randn(2, 4, 3), grad=True, dynamic=dynamic)
    assert not any("atomic" in kernel.source for kernel in report.kernels)
