"""Complex arithmetic, as pairs of reals."""

import pytest
import torch

from tests.support import check, compiled, to_device


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


def agrees(fn, *args, dynamic=False, **options):
    """In its results and their strides, and in the gradients of complex and real arguments."""
    function, seen = compiled(fn, dynamic, **options), []
    for each in (function, fn):
        inputs = [x.requires_grad_() for x in to_device(args)]
        outputs = each(*inputs)
        loss = sum((x.resolve_conj() * (n + 1 - 2j)).real.sum() for n, x in enumerate(outputs))
        seen.append((outputs, torch.autograd.grad(loss, inputs), [x.stride() for x in outputs]))
    torch.testing.assert_close(*seen)
    return function.report()


def rotary(x, turns):
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns[: x.shape[1]].view(1, -1, 1, pairs.shape[-1])).flatten(3).type_as(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rotary_embedding_is_one_kernel_each_way(dynamic):
    report = check(rotary, torch.randn(2, 5, 3, 8).bfloat16(), numbers(7, 4), grad=True, dynamic=dynamic)
    assert len(report.kernels) == 2 and report.temp_bytes == 0


PROGRAMS = {
    "arithmetic": lambda z, w, x: (z * w + x, 2j - z / w, -z.conj() * x - 1.5, x / z, z.reciprocal()),
    "scaled": lambda z, w, x: (torch.add(z, w, alpha=2j), torch.sub(x, z, alpha=3), torch.rsub(z, w, alpha=0.5)),
    "polar": lambda z, w, x: (torch.polar(x.abs(), x) * z.exp(), z.abs() + w.angle(), torch.complex(x, z.imag)),
    "moves": lambda z, w, x: ((z * w).t()[1:].sum(0), torch.cat([z, x[None]]).flip(0).mean(1), (z.t() * 2).flatten()),
    "choices": lambda z, w, x: (torch.where(z != w, z, w * 3), (z + x).to(torch.complex128) * x.double(), z.t() * 2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    agrees(PROGRAMS[name], numbers(3, 4), numbers(4), torch.randn(4))


def test_operands_that_are_large_small_or_zero():
    z = torch.tensor([1e30 + 1e30j, 1e-30 - 2e-30j, 1, -2j, 0, 88.9 + 0.8j])
    w = torch.tensor([2e30 - 1e30j, 1e-30 + 3e-30j, 0, 1e-20j, 0, 1])

    def fn(z, w):
        return z / w, z.abs(), z.sgn(), z[2:].exp()

    got, want = (each(*to_device((z, w))) for each in (compiled(fn), fn))
    for pair in zip(got, want, strict=True):
        parts = (torch.view_as_real(x) if x.is_complex() else x for x in pair)
        torch.testing.assert_close(*parts, equal_nan=True, atol=0, rtol=1e-6)


def test_an_input_that_is_conjugated_by_a_flag():
    z = to_device(numbers(4)).conj()
    torch.testing.assert_close(compiled(lambda z: z * 2j + z)(z), z * 2j + z)


def test_views_keep_their_storage():
    def views(x, z):
        product = torch.view_as_complex(x) * z
        return torch.view_as_complex(x)[1:], z.t(), product, torch.view_as_real(product), product.t().imag

    check(views, torch.randn(3, 4, 2), numbers(3, 4))


def test_beside_an_fft_and_an_operator_that_falls_back():
    def filtered(x, w):
        return (torch.fft.irfft((torch.fft.rfft(x) * w + 1).sqrt() * w),)

    report = agrees(filtered, torch.randn(3, 8), numbers(5), fallback="allow")
    assert "aten.sqrt.default" in report.fallbacks and "aten.mul.Tensor" not in report.fallbacks


def test_a_square_and_writes_to_inputs():
    def update(x, z):
        torch.view_as_complex(x).mul_(z.square())
        return z.add_(1j) * torch.view_as_complex(x)

    check(update, torch.randn(4, 2), numbers(4))
