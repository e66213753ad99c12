import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, check, compiled


@pytest.mark.parametrize("shape", [(5,), (6, 5), (2, 5, 3, 2)])
def test_nll_loss(shape):
    labels = torch.randint(5, shape[:1] + shape[2:] if len(shape) > 1 else ())

    def fn(x, labels):
        weights = torch.arange(1, 6, device=DEVICE).to(x.dtype)
        settings = [{}, {"weight": weights, "ignore_index": 2}]
        return [F.nll_loss(x, labels, reduction=r, **each) for r in ("none", "mean", "sum") for each in settings]

    check(fn, torch.randn(shape), labels, grad=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_cross_entropy(dtype):
    def fn(x, labels):
        return F.cross_entropy(x.float(), labels), F.cross_entropy(x, labels, label_smoothing=0.1)

    x = torch.randn(4, 37, dtype=dtype) * 3
    also = [(x, torch.full((4,), -100)), (x[:3, :20].clone(), torch.tensor([19, 0, 4]))]
    check(fn, x, torch.tensor([0, 36, -100, 5]), grad=True, dynamic=True, also=also)


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_out_of_range_is_reported(label):
    loss = compiled(lambda x, labels: F.cross_entropy(x, labels), bounds="raise")
    with pytest.raises(IndexError, match=f"target {label} is out of bounds for 5 classes"):
        loss(torch.randn(2, 5, device=DEVICE), torch.tensor([1, label], device=DEVICE)).item()


def test_losses_between_values():
    def fn(x, y):
        names = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits"
        return [getattr(F, name)(x, y) for name in names.split()], F.binary_cross_entropy(x.sigmoid(), y)

    check(fn, torch.randn(4, 6) * 2, torch.rand(4, 6), grad=True)


@pytest.mark.parametrize("label", [-100, 1, 2])
def test_the_mean_of_one_target_that_is_ignored_or_weighs_nothing(label):
    check(F.nll_loss, torch.randn(3).requires_grad_(), torch.tensor(label), torch.tensor([0.5, 0.0, 2.0]))
