"""Operators with no lowering run through ATen, one at a time, and are listed."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention

from tests.support import DEVICE, check, compiled, ramp


def test_a_fallback_is_listed_and_its_neighbours_are_compiled():
    report = check(lambda x: (x.t() * 2).mode()[0] + 1, torch.randn(5, 3), grad=True, fallback="allow")
    assert report.fallbacks == ["aten.mode.default"]
    assert report.kernels


def test_refusing_names_the_operator_and_the_line():
    with pytest.raises(Exception, match=r"no lowering for aten\.mode\.default(.|\n)*test_fallback\.py:\d+"):
        compiled(lambda x: x.mode())(ramp(4).to(DEVICE))


def test_complex_tensors_and_their_views():
    def rotate(x, angle):
        z = torch.view_as_complex((x * 2).view(3, -1, 2)) * torch.polar(torch.ones_like(angle), angle).sqrt()
        return torch.view_as_real(z).flatten(1) + 1, z.t(), z.conj().imag * 2

    report = check(rotate, torch.randn(3, 4), torch.randn(2), fallback="allow")
    assert "aten.sqrt.default" in report.fallbacks


def test_a_dtype_that_the_ir_lacks():
    report = check(lambda x: (x * 2).to(torch.float8_e4m3fnuz).t().float() + 1, torch.randn(3, 4), fallback="allow")
    assert "aten._to_copy.default" in report.fallbacks


def test_a_higher_order_operator():
    def attend(q, k, bias):
        return flex_attention(q * 2, k, k, score_mod=lambda score, b, h, i, j: score + bias[j]) + 1

    q, k, bias = (torch.randn(shape, device=DEVICE) for shape in [(1, 2, 4, 16), (1, 2, 4, 16), (4,)])
    function = compiled(attend, fallback="allow", contractions="library")
    torch.testing.assert_close(function(q, k, bias), F.scaled_dot_product_attention(q * 2, k, k, bias[None]) + 1)
    assert "flex_attention" in function.report().fallbacks


def test_a_nested_region_is_compiled_in_place():
    layer = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
    check(lambda x: layer(layer(x)) + 1, torch.randn(3, 4), grad=True)


def test_cpu_tensors_beside_the_devices():
    def mixed(x):
        on_host = torch.tensor([1.0, 2.0, 3.0]).sin()
        return x * on_host.sum() + on_host.to(x.device), (x + 1).cpu(), torch.tensor(2.0) * x

    check(mixed, ramp(2, 3))


def test_a_dual_tensor_keeps_its_tangent_or_is_refused():
    x = ramp(3).to(DEVICE)
    with forward_ad.dual_level():
        try:
            y = torch.compile(lambda x: x.sin(), backend="millihenry")(forward_ad.make_dual(x, torch.ones_like(x)))
        except torch._dynamo.exc.BackendCompilerFailed as refusal:
            assert "would lose its tangent" in str(refusal)
        else:
            torch.testing.assert_close(forward_ad.unpack_dual(y).tangent, x.cos())
