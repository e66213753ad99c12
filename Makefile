# VENV may name an environment that you already have, with this package and its `dev` extra in it.
VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
BENCH ?= --backends inductor,millihenry

.PHONY: test lint demo bench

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

# A failed install takes this target away, so the next run tries again.
.DELETE_ON_ERROR:
$(BIN)/pytest:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'
