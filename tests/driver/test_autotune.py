"""The autotuner. Without a GPU, candidates run in the interpreter and a stand-in gives them made-up times."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from millihenry.compiler.driver import autotune, compile_cache
from millihenry.runtime import cpu
from tests.support import DEVICE, TINY

SCALE = 1 if DEVICE.type == "cpu" else 16
TARGET = TINY if DEVICE.type == "cpu" else None


class StandInBench:
    """More programs are faster, but only in the first round, so that the search is short."""

    def __init__(self):
        self.launcher, self.spill_bytes, self.rounds = cpu.launcher, lambda kernel: 0, 0

    def microseconds(self, trials):
        self.rounds += 1
        return [1000 / trial().args[1] if self.rounds == 1 else math.pi for trial in trials]


@pytest.fixture
def tuned(monkeypatch, capsys):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(autotune, "Bench", StandInBench)
        monkeypatch.setattr(autotune, "ROUNDS", 1)
        monkeypatch.setattr(compile_cache, "_can_measure", lambda device: True)
    else:
        monkeypatch.setattr(autotune, "ROUNDS", 2)

    def compile(fn, dynamic=False, **options):
        torch.compiler.reset()
        options = {"autotune": True, "target": TARGET, **options}
        return torch.compile(fn, backend="millihenry", options=options, fullgraph=True, dynamic=dynamic)

    compile.progress = lambda: [line for line in capsys.readouterr().err.splitlines() if "tuned kernel" in line]
    return compile


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def test_mutated_inputs_change_once(tuned):
    def fn(x, table, index):
        x.mul_(2)
        table.index_add_(0, index, x)
        return x.softmax(1), x.flatten().cumsum(0)

    x, table = randn(4 * SCALE, 8 * SCALE).round(), randn(3, 8 * SCALE).round()
    index, twins = torch.randint(3, x.shape[:1], device=DEVICE), (x.clone(), table.clone())
    function = tuned(fn)
    for _ in range(2):
        assert_close((function(x, table, index), x, table), (fn(*twins, index), *twins))
    assert len(tuned.progress()) >= 2


def test_the_random_state_is_as_without_tuning(tuned):
    x, observed = randn(32 * SCALE), []
    for tuning in (True, False):
        function = tuned(lambda x: F.dropout(x), autotune=tuning)
        torch.manual_seed(3)
        observed.append((function(x), function(x), randn(4)))
    assert_close(*observed, rtol=0, atol=0)


def test_results_are_kept_in_the_cache(tuned, monkeypatch):
    artifacts, x = [], randn(8 * SCALE, 8 * SCALE)
    for module in (autotune, compile_cache):
        usual = module.Executable
        monkeypatch.setattr(module, "Executable", lambda a, *rest, usual=usual: artifacts.append(a) or usual(a, *rest))
    for _ in range(2):
        assert_close(tuned(lambda x: x.tanh())(x), x.tanh())
    probing, best, loaded = artifacts
    (line,) = tuned.progress()
    assert line.startswith("millihenry: tuned kernel 1, fused_tanh: ") and loaded == best
    assert DEVICE.type == "cuda" or best.kernels != probing.kernels


def test_other_sizes_and_cuda_graphs(tuned):
    function = tuned(lambda x: x.log_softmax(1), dynamic=True, cuda_graphs=True)
    for x in [randn(4 * SCALE, 8 * SCALE)] * 3 + [randn(3, 37)] * 3:
        assert_close(function(x), x.log_softmax(1))
    assert len(tuned.progress()) == 1


def test_each_trial_gets_the_median_of_its_own_launches(monkeypatch):
    clock, empty = [0.0], torch.empty

    class Event:
        def __init__(self, enable_timing):
            self.record = lambda: setattr(self, "at", clock[0])
            self.elapsed_time = lambda end: end.at - self.at

    def trial(*milliseconds):
        durations = itertools.cycle(milliseconds)
        return lambda: lambda: clock.append(clock.pop() + next(durations))

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "empty", lambda size, dtype, device: empty(1))
    assert autotune.Bench.microseconds([trial(2, 2, 90), trial(5)]) == [2000, 5000]
