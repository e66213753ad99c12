# VENV may name an environment that you already have, with this package and its `dev` extra in it.
VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
BENCH ?= --backends inductor,millihenry
FUZZ ?= --count 10000

.PHONY: test lint demo bench fuzz conformance architectures

test: | $(BIN)/pytest
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

lint: | $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: | $(BIN)/pytest
	$(BIN)/python examples/demo.py

bench: | $(BIN)/pytest
	$(BIN)/python benchmarks/race.py benchmarks/workloads.py $(BENCH)

fuzz: | $(BIN)/pytest
	$(BIN)/python -m tests.fuzz $(FUZZ)

conformance: | $(BIN)/pytest
	$(BIN)/python -m tests.conformance.operators --results build/operators.jsonl $(CONFORMANCE)

architectures: | $(BIN)/pytest
	$(BIN)/python -m tests.conformance.architectures $(ARCHITECTURES)

# A failed install takes this target away, so the next run tries again.
.DELETE_ON_ERROR:
$(BIN)/pytest:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
