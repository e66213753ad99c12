"""The machine that programs are planned for."""

import pytest
import torch

from millihenry import Target
from tests.support import DEVICE, TINY


def test_a_target_of_three_numbers_is_a_scale_model_of_an_h100():
    whole, scale = Target(), 4 * 8 / (132 * 1024)
    assert whole == Target.of_architecture(90) == Target(132, 1500, 32768)
    assert (TINY.bandwidth, TINY.tensor_rate) == pytest.approx((scale * whole.bandwidth, scale * whole.tensor_rate))
    assert Target(bandwidth=1e12).bandwidth == 1e12


@pytest.mark.parametrize(("capability", "kib"), [(80, 163), (86, 99), (89, 99), (90, 227), (103, 227), (120, 99)])
def test_shared_memory_by_architecture(capability, kib):
    assert Target.of_architecture(capability).shared_bytes == kib * 1024


@pytest.mark.parametrize("given", [{"capability": 75}, {"bandwidth": -1}, {"l2_bytes": "large"}, {"processors": 0}])
def test_nonsense_is_refused(given):
    with pytest.raises(ValueError, match="a target"):
        Target(**given)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_the_device_agrees_with_the_table():
    read = Target.of_device(torch.device("cuda", 0))
    usual = Target.of_architecture(read.capability)
    assert (read.shared_bytes, read.registers) == (usual.shared_bytes, usual.registers)
    assert 0.1 < read.bandwidth / usual.bandwidth < 2
