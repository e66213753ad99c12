"""Under `torch.use_deterministic_algorithms`, no kernel adds floats atomically."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, check, compiled, ramp, to_device


@pytest.fixture(autouse=True)
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)  # on CUDA, eager would refuse some of these
    yield
    torch.use_deterministic_algorithms(False)


def has_atomics(report):
    return any("atomic" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_of_overlapping_reads_are_gathers(dynamic):
    def fn(x):
        n = x.shape[-1]
        windows = x.unfold(-1, 20, 1), x.unfold(-1, 5, 2), x.unfold(-1, n // 4, n // 12)
        resized = [F.interpolate(x, scale_factor=1.7, mode=mode) for mode in ("nearest", "nearest-exact", "linear")]
        return [y.sin() for y in (*windows, *resized, torch.ops.aten.replication_pad1d(x, (30, 3)))]

    assert not has_atomics(check(fn, torch.randn(2, 3, 40), grad=True, dynamic=dynamic))


@pytest.mark.parametrize("dynamic", [False, True])
def test_other_gradients_that_add_are_left_to_aten(dynamic):
    def fn(x, i):
        images = x[None, None]
        looked_up = x[i], x.gather(0, i[:, None]), F.embedding(i, x), F.embedding_bag(i[None], x), x.take(i)
        windows = x.as_strided((3, 4), (1, 2)), F.unfold(images, 2), F.interpolate(images, (9, 4), mode="bicubic")
        return *looked_up, *windows, F.fold(x[None, :4], (2, x.shape[1] + 1), 2)

    args = torch.randn(5, 6), torch.tensor([1, 4, 1, 1, 0, 4, 2])
    assert not has_atomics(check(fn, *args, grad=True, dynamic=dynamic, fallback="allow"))


def test_scatters_are_listed_fallbacks_that_repeat():
    def fn(x, index, source):
        return x.index_add(0, index, source), x.scatter_add(0, index[:, None], source), x.index_put((index,), source)

    args = torch.randn(3, 4), torch.randint(3, (500,)), torch.randn(500, 4)
    assert check(fn, *args, fallback="allow").fallbacks == ["aten.index_put.default"] * 3
    function, args = compiled(fn, fallback="allow", bounds="raise"), to_device(args)
    assert all(map(torch.equal, function(*args), function(*args)))
    with pytest.raises(IndexError):
        function(args[0], args[1] - 1, args[2])
    with pytest.raises(Exception, match="deterministic"):
        compiled(fn)(*args)


def test_scatters_whose_order_cannot_show_stay_kernels():
    def fn(x, index, source):
        return (
            x.long().index_add(0, index, source.long()),
            x.scatter_reduce(0, index[:, None], source, "amax"),
            x.index_fill(0, index, 1),
            x.scatter_add(1, index[:3, None], source),  # one update a row
        )

    check(fn, ramp(3, 4), torch.randint(3, (20,)), ramp(20, 4))


def test_a_product_is_left_to_eager_to_warn_of_or_refuse():
    def fn(x, index):
        return x.index_reduce(0, index, x, "prod")

    report = check(fn, ramp(3), torch.tensor([0, 0, 2], device=DEVICE), fallback="allow")
    assert report.fallbacks == ["aten.index_reduce.default"] and not has_atomics(report)
