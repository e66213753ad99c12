"""Programmatic dependent launch: what a kernel does before it waits, and that nothing races."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from millihenry.codegen.build import inspect
from millihenry.runtime import cpu, emulation
from millihenry.runtime.artifact import Build
from millihenry.schedule.target import Target
from tests.support import DEVICE, TINY, check, compiled

WAIT = "griddepcontrol.wait;"


def chain(x, counts, *weights):
    """Each product reads what the last one wrote. Its temporaries have one size, so their memory is used again."""
    for w in weights:
        x = x + (w @ F.rms_norm(x, x.shape)).tanh()
        counts.add_((x > 0).flip(0))
    return x * counts.roll(1)


def arguments(width, layers):
    return torch.randn(width), torch.zeros(width), *(torch.randn(width, width) / width**0.5 for _ in range(layers))


@pytest.fixture
def early_loads(monkeypatch):
    """On the interpreter: fails a store before the wait, or a load there of what a kernel that may still run writes."""
    written, early, state, interpret = set(), [], {}, cpu.interpret
    for text, waits in (("griddepcontrol.launch_dependents;", True), (WAIT, False)):
        plain = emulation.ASSEMBLY[text]
        monkeypatch.setitem(emulation.ASSEMBLY, text, lambda waits=waits, f=plain: state.update(waits=waits) or f())

    def watched(kernel, values, order, check_access):
        if not kernel.overlaps:
            written.clear()
        earlier = set(written)

        def access(action, addresses, width):
            check_access(action, addresses, width)
            if state["waits"]:
                assert action == "loads" and earlier.isdisjoint(addresses.ravel().tolist())
                early.append(addresses.size)
            written.update(addresses.ravel().tolist() if action != "loads" else ())

        state["waits"] = kernel.overlaps
        interpret(kernel, values, order, access)
        assert not state["waits"]

    monkeypatch.setattr(cpu, "interpret", watched)
    return early


@pytest.mark.parametrize(("target", "least"), [(Target(processors=4), 2 * 64 * 64), (replace(TINY, bandwidth=1e10), 0)])
def test_weights_load_before_the_wait_and_results_after_it(target, least, early_loads):
    """On the tiny target the norm's loop comes first, and no load crosses it."""
    first, *later = check(chain, *arguments(64, 3), target=target, overlap=True).kernels
    assert not first.kernel.overlaps and all(each.kernel.overlaps for each in later)
    assert DEVICE.type == "cuda" or sum(early_loads) >= least


def test_a_launch_waits_in_full_after_a_call_or_one_that_may_be_empty():
    def fn(x, w):
        return ((x.softmax(0).softmax(1) @ w).softmax(0).softmax(1)[2:].cumsum(0) * w[0]).softmax(1)

    args = torch.randn(8, 8).double(), torch.randn(8, 8).double()
    assert [each.kernel.overlaps for each in check(fn, *args, overlap=True).kernels][:4] == [False, True, False, True]
    picked = check(lambda x: x[x[:, 0] > 0].softmax(1).cumsum(0), args[0], overlap=True)
    assert not any(each.kernel.overlaps for each in picked.kernels[-2:])


def test_only_short_kernels_overlap_and_that_is_the_default():
    kernels = check(chain, *arguments(64, 3), target=Target(processors=4, bandwidth=2e8)).kernels
    assert {(each.bytes_moved > 64 * 64 * 4, each.kernel.overlaps) for each in kernels[1:]} == {
        (True, False),
        (False, True),
    }


def test_older_gpus_get_plain_launches():
    report = check(chain, *arguments(8, 2), overlap=True, target=Target(capability=80))
    assert DEVICE.type == "cuda" or not any(each.kernel.overlaps for each in report.kernels)


def test_the_built_kernel_waits_between_its_loads():
    kernel = check(chain, *arguments(256, 2), overlap=True, target=Target(processors=4)).kernels[1].kernel
    before, after = inspect(Build(kernel, 90, True)).ptx.split(WAIT)
    assert "ld.global.v4" in before and "st.global" not in before and "ld.global" in after


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a CUDA GPU")
@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("width", [64, 2048, 3840])
def test_nothing_races_under_stress(width, cuda_graphs):
    """The two sets of kernels compute alike, so a stale read shows in the bits. The weights change between calls."""
    x, counts, *weights = (each.to(DEVICE) for each in arguments(width, 12))
    results = []
    for overlap in (False, True):
        step, state, own = compiled(chain, overlap=overlap, cuda_graphs=cuda_graphs), x, counts.clone()
        for turn in range(500):
            weights[turn % 2].neg_()
            state = step(state, own, *weights).sin()
        results.append(torch.stack([state, own]))
    assert torch.equal(*results)
