"""The interpreter shows faults that a GPU would hide."""

import pytest
import torch
from handwritten import SCALE, kernel, launch


@pytest.mark.parametrize("offset", [-3, 8])
@pytest.mark.parametrize("access", ["load({})", "store({}, 1)", "atomic_add({}, 1)", "atomic_cas({}, 0, 1)"])
def test_access_outside_the_storage(access, offset):
    example = kernel("x:*i32 n:i32", "tl." + access.format("x + n"))
    x = torch.zeros(10, dtype=torch.int32)[2:4]
    launch(example, 1, x, -2, device="cpu")
    launch(example, 1, x, 7, device="cpu")
    with pytest.raises(RuntimeError, match=f"outside its arguments: at byte {8 + 4 * offset} of a storage of 40"):
        launch(example, 1, x, offset, device="cpu")


def test_masked_lanes_are_poison():
    x = torch.ones(2)
    launch(kernel("x:*fp32", "i = tl.arange(0, 2)\ntl.store(x + i, tl.load(x + i, i < 1))"), 1, x, device="cpu")
    assert x.isnan().tolist() == [False, True]


def test_programs_run_in_one_shuffled_order():
    example = kernel("x:*i32", "tl.store(x + 1 + tl.atomic_add(x, 1), tl.program_id(0))")
    first, second = torch.zeros(2, 17, dtype=torch.int32)
    launch(example, 16, first, device="cpu")
    launch(example, 16, second, device="cpu")
    order = first[1:].tolist()
    assert order == second[1:].tolist() != sorted(order) == list(range(16))


def test_a_failed_assert_raises_and_the_next_launch_works():
    example = kernel("n:i32", 'tl.device_assert(tl.arange(0, 4) < n, "past the end")', asserts=True)
    with pytest.raises(IndexError, match="past the end"):
        launch(example, 1, 3, device="cpu")
    launch(example, 1, 4, device="cpu")


def test_a_tensor_on_another_device():
    with pytest.raises(ValueError, match="y is on meta"):
        launch(SCALE, 1, torch.ones(4), torch.ones(4, device="meta"), 4, 1.0, device="cpu")
