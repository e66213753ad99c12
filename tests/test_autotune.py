"""The autotuner. Without a GPU, candidates run in the interpreter and a stand-in gives them made-up times."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from millihenry.compiler import autotune, serving
from millihenry.runtime import interpreter
from tests.support import DEVICE, TINY

SCALE = 1 if DEVICE.type == "cpu" else 16
TARGET = TINY if DEVICE.type == "cpu" else None


class StandInStopwatch:
    """Fewer programs are faster, but only in the first round, so that the search is short."""

    def __init__(self):
        self.launcher, self.spill_bytes, self.rounds = interpreter.launcher, lambda kernel: 0, 0

    def microseconds(self, trials):
        self.rounds += 1
        return [10.0 * trial().args[1] if self.rounds == 1 else math.pi for trial in trials]


@pytest.fixture
def tuned(monkeypatch, caplog):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(autotune, "Stopwatch", StandInStopwatch)
        monkeypatch.setattr(autotune, "ROUNDS", 1)
        monkeypatch.setattr(serving, "_can_measure", lambda device: True)
    else:
        monkeypatch.setattr(autotune, "ROUNDS", 2)
    caplog.set_level(logging.DEBUG, "millihenry.autotune")

    def compile(fn, dynamic=False, **options):
        torch.compiler.reset()
        options = {"autotune": True, "target": TARGET, **options}
        return torch.compile(fn, backend="millihenry", options=options, fullgraph=True, dynamic=dynamic)

    compile.lines = lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.INFO]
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
    assert len(tuned.lines()) >= 2 and all("chosen (" in line and " us; best (" in line for line in tuned.lines())


def test_the_random_state_is_as_without_tuning(tuned):
    x, observed = randn(32 * SCALE), []
    for tuning in (True, False):
        function = tuned(lambda x: F.dropout(x), autotune=tuning)
        torch.manual_seed(3)
        observed.append((function(x), function(x), randn(4)))
    assert_close(*observed, rtol=0, atol=0)


def test_results_are_kept_in_the_cache(tuned, monkeypatch):
    artifacts, x = [], randn(8 * SCALE, 8 * SCALE)
    for module in (autotune, serving):
        usual = module.Executable
        monkeypatch.setattr(module, "Executable", lambda a, *rest, usual=usual: artifacts.append(a) or usual(a, *rest))
    for _ in range(2):
        assert_close(tuned(lambda x: x.tanh())(x), x.tanh())
    probing, best, loaded = artifacts
    assert len(tuned.lines()) == 1 and loaded == best
    assert (best.kernels != probing.kernels) == ("kept" in tuned.lines()[0])
    assert DEVICE.type == "cuda" or best.kernels != probing.kernels


def test_other_sizes_and_cuda_graphs(tuned):
    function = tuned(lambda x: x.log_softmax(1), dynamic=True, cuda_graphs=True)
    for x in [randn(4 * SCALE, 8 * SCALE)] * 3 + [randn(3, 37)] * 3:
        assert_close(function(x), x.log_softmax(1))
    assert len(tuned.lines()) == 1


def test_progress_shows_without_logging(tuned, caplog, capsys):
    caplog.set_level(logging.WARNING, "millihenry.autotune")
    tuned(lambda x: x + 1)(randn(32 * SCALE))
    assert "tuned kernel 1, fused_add" in capsys.readouterr().err
