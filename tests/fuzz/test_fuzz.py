"""A seeded minute of the differential fuzzer, and faults planted in the passes to show that it can fail."""

import collections
import importlib
import itertools
import runpy

import pytest
import torch

from millihenry.codegen.variants import variants
from millihenry.ir.index.arithmetic import floordiv, minimum
from millihenry.ir.rewrite import substitute
from tests import support
from tests.fuzz import aliases, attention, oracle, steps
from tests.fuzz.campaign import judge, save
from tests.fuzz.case import Case
from tests.fuzz.programs import programs

# In a pass, a name and a faulty meaning for it. The steps that the search favours only make it short.
PLANTED = {
    "a guard is lost in inlining": (
        "ir.inlining.substitute",
        lambda value, point, conditions: substitute(value, point),
        [steps.binary, steps.join],
    ),
    "a check is dropped unproved": ("compiler.passes.prove_bounds.in_range", lambda *args: True, [steps.gather]),
    "a gather ignores a condition": ("ir.access.between", lambda *args: (), [steps.scatter_into_view]),
    "a narrowed row is one short": (
        "compiler.passes.narrow_ranges.minimum",
        lambda *ends: minimum(*ends) - 1,
        [steps.jagged],
    ),
    "a split loses the last chunk": ("schedule.reductions.ceildiv", floordiv, [steps.reduction]),
    "an operand is not zeroed past its end": ("codegen.dots._zeroed", lambda factor, *_: factor, [steps.matmul]),
    "a buffer that is still read is overwritten": (
        "compiler.passes.memory.linearise",
        lambda *args: 0,
        [steps.permute_in_place],
    ),
}


@pytest.mark.parametrize(("seed", "sequences"), [(0, False), (1, False), (2, True)])
def test_random_programs_agree_with_eager(seed, sequences, tmp_path):
    cases = enumerate(itertools.islice(programs(seed, sequences=sequences), 25))
    counts = collections.Counter(judge(case, tmp_path / f"{number}.py") for number, case in cases)
    assert not counts["failed"], "\n".join(path.read_text() for path in tmp_path.iterdir())
    assert counts["agreed"] >= 20


def test_a_program_is_found_again_by_its_number():
    *_, third = itertools.islice(programs(7), 3)
    assert next(programs(7, first=2)).script() == third.script() != next(programs(8, first=2)).script()


def test_random_views_and_writes_agree_with_eager():
    counts = collections.Counter(aliases.judge(aliases.drawn(seed)) for seed in range(60))
    assert counts["agreed when compiled"] >= 30


def test_random_attention_agrees_with_eager():
    assert sum(map(attention.compare, range(12))) >= 8  # that many store no scores


@pytest.mark.parametrize("seed", [21384, 22286, 50213, 30057, 100319])
def test_gradients_that_a_few_rows_decide_or_whose_terms_cancel(seed):
    attention.compare(seed)


def test_a_mask_of_rows_that_are_themselves_a_loop():
    attention.compare(101953)


def plant(name, monkeypatch):
    module, attribute = PLANTED[name][0].rsplit(".", 1)
    for user in (support, oracle):  # on a GPU a stray access may pass unseen, or end the context
        monkeypatch.setattr(user, "DEVICE", torch.device("cpu"))
    monkeypatch.setenv("MILLIHENRY_CACHE_MB", "0")  # the cache cannot tell that a pass has changed
    monkeypatch.setattr(importlib.import_module(f"millihenry.{module}"), attribute, PLANTED[name][1])


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_fault_is_caught(name, monkeypatch):
    with monkeypatch.context() as patch:
        plant(name, patch)
        cases = itertools.islice(programs(name, PLANTED[name][2]), 300)
        case = next(filter(Case.fault, cases))
    variants.cache_clear()  # it would remember a faulty kernel
    case.run()  # the planted fault was the cause


def test_a_failure_shrinks_to_a_short_script(monkeypatch, tmp_path):
    plant("a check is dropped unproved", monkeypatch)
    matrix, rows = "data([5, 3], torch.float32, seed=0)", "indices([5], 0, 5, seed=0)"
    case = Case(
        inputs={"x0": [matrix], "x1": [rows]},
        lines=("v0 = x0.cumsum(0)", "v1 = v0[x1]", "v2 = v1 * 2", "v3 = x0.flip(0)"),
        outputs=("v2", "v3"),
        rounded=frozenset(),
        settings={"grad": True},
        spoiled=("x1", rows.replace(")", ", first=5)")),
        stand_ins={f"v{n}": [matrix] for n in range(4)},
    )
    small, fault = case.shrunk(case.fault())
    assert (small.lines, small.settings) == (("v1 = v0[x1]",), {})
    save(small, fault, tmp_path / "case.py")
    with pytest.raises(AssertionError, match="unreported"):
        runpy.run_path(str(tmp_path / "case.py"))
