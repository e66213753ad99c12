import math

import pytest
import torch

from tests.support import DEVICE, check, compiled


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_gamma_functions(dtype):
    x = torch.tensor([-30.25, -2.5, -0.125, 0.01, 1, 1.46, 7.5, 3000]).to(dtype)
    check(lambda x: (x.lgamma(), x.digamma(), x.polygamma(3)), x, grad=True)


def test_gamma_functions_are_accurate_in_float64():
    x = torch.tensor([-7.3, -0.6, 1e-3, 0.5, 1, 2, 11, 1e6], dtype=torch.float64, device=DEVICE)
    digamma, trigamma, eighth = compiled(lambda x: (x.digamma(), x.polygamma(1), x.polygamma(8)))(x)
    # Eager's own trigamma is good to nine digits only.
    exact = x.digamma(), torch.special.zeta(2, x), -math.factorial(8) * torch.special.zeta(9, x)
    torch.testing.assert_close((digamma, trigamma, eighth), exact, rtol=1e-13, atol=0)


def test_poles():
    check(lambda x: x.digamma(), torch.tensor([0.0, -0.0, -1, -40, math.inf, -math.inf, math.nan]))
    check(lambda x: (x.polygamma(1), x.polygamma(2)), torch.tensor([0.0, math.nan]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_scaled_bessel_functions(dtype):
    x = torch.tensor([-1e5, -501, -3, 0, 0.1, 90, 499, 800], dtype=dtype)
    check(lambda x: (torch.special.i0e(x), torch.special.i1e(x), x.angle()), x)
