"""MILLIHENRY_TEST_REFERENCE=1 runs lowered programs in the reference interpreter, to tell whose fault a failure is."""

import os

import pytest
import torch

from millihenry.compiler.driver import compile_cache, pipeline
from millihenry.ir.interpreter import interpret
from millihenry.runtime.host import operator
from tests import audit


def compile_for_reference(program, device, *_):
    return pipeline.Compiled(lambda args: interpret(program, args, operator, device), program, program, (), 0)


if os.environ.get("MILLIHENRY_TEST_REFERENCE") == "1":
    pipeline.compile_program = compile_for_reference
    os.environ["MILLIHENRY_CACHE_MB"] = "0"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    """No test's fault can hide behind another's cache entry, and no stale entry behind a test."""
    monkeypatch.setattr(compile_cache, "compile_graph", audit.audited)
    monkeypatch.setenv("MILLIHENRY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
