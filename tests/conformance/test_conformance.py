import os
import random
import time

import pytest

from tests.conformance import architectures, campaign, operator_table, operators
from tests.support import DEVICE


@pytest.mark.parametrize("variant", operators.USUAL)
def test_a_seeded_part_of_the_operator_database(variant):
    outcomes = [operators.check_case(case) for case in random.Random(variant).sample(operators.cases([variant]), 10)]
    assert sum(outcome["status"] == "passed" for outcome in outcomes) >= 7  # a mismatch has raised already


@pytest.mark.parametrize("name", ["transformers/gemma2", "timm/convmixer"])
def test_an_architecture(name):
    assert architectures.check_architecture(name) == {"status": "passed", "fallbacks": []}


def test_the_manual_lists_the_operators_that_the_code_has():
    assert operator_table.PAGE.read_text() == operator_table.page(), "run python -m tests.conformance.operator_table"


def behave(name):
    if name == "crashes":
        os._exit(1)
    if name == "hangs":
        time.sleep(60)
    assert name != "raises"
    return {"status": "passed", "process": os.getpid()}


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a spawned worker takes longer to start than a case may")
def test_a_campaign_outlives_its_workers_and_resumes(tmp_path):
    names = ["crashes", "first", "hangs", "raises", "second"]

    def conduct(*words):
        settings = ["--results", str(tmp_path / "results.jsonl"), "--case-seconds", "3"]
        return campaign.conduct(behave, names, campaign.command_line("").parse_args([*words, *settings]))

    part = conduct("--shard", "2/2")
    whole = conduct()
    assert list(part) == ["first", "raises"] and whole["first"] == part["first"]
    assert [name for name in names if whole[name]["status"] == "passed"] == ["first", "second"]
