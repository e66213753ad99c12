# VENV may name an environment that you already have, with this package and its `dev` extra in it.
VENV ?= .venv
PYTHON ?= python3
BIN = $(VENV)/bin
JOBS ?= 1
RACE = $(BIN)/python benchmarks/race.py --jobs $(JOBS)
FUZZ ?= --count 10000
SANITIZED ?= $(addprefix ops/test_,indexing scans associative_scan jagged matmuls) test_attention test_masks test_flex
OLDEST ?= .venv-oldest
ON_OLDEST = driver/test_cache codegen/test_kernel_ir runtime/test_binaries \
	$(addprefix frontend/test_,gradients writes mutation streams user_lowerings) \
	$(addprefix frontend/ops/test_,edge_values eager_errors eager_strides determinism)

.PHONY: test test-oldest lint demo bench workflows fuzz sanitize conformance architectures

test: | $(BIN)/pytest
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2

test-oldest: | $(OLDEST)/bin/pytest
	OMP_NUM_THREADS=1 $(OLDEST)/bin/python -m pytest -n 2 $(ON_OLDEST:%=tests/%.py) \
		tests/codegen/test_machine_code.py::test_no_instruction_computes_two_predicates \
		tests/codegen/test_machine_code.py::test_a_dot_ends_before_its_factor_is_fetched_again_if_that_is_also_stored \
		tests/fuzz/test_regressions.py::test_bytes_that_a_warp_shuffles_keep_their_places \
		tests/fuzz/test_regressions.py::test_a_kernel_for_which_triton_fails_to_remove_conversions_still_builds \
		tests/fuzz/test_fuzz.py::test_random_programs_agree_with_eager \
		tests/conformance/test_conformance.py::test_a_seeded_part_of_the_operator_database

lint: | $(BIN)/pytest
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: | $(BIN)/pytest
	$(BIN)/python examples/demo.py

bench: | $(BIN)/pytest
	mkdir -p build
	$(RACE) benchmarks/workloads.py -k dense/ --backends inductor,inductor-tuned,millihenry --json build/dense.json
	$(RACE) benchmarks/workloads.py -k dense/ --backends millihenry --dynamic
	$(RACE) benchmarks/workloads.py -k index/,scan/,jagged/ --backends inductor,millihenry --json build/sparse.json
	$(RACE) benchmarks/workloads.py -k model/ --backends inductor,millihenry
	$(RACE) benchmarks/shapes.py --backends inductor,millihenry
	$(RACE) benchmarks/models.py --backends inductor,millihenry
	$(RACE) benchmarks/workloads.py -k bert --backends inductor-graphs,millihenry-graphs
	$(RACE) benchmarks/decoding.py --backends inductor-graphs,millihenry-graphs,millihenry-graphs-serial
	$(RACE) benchmarks/sweep.py --backends millihenry --json build/sweep.json
	$(RACE) benchmarks/matmuls.py --backends inductor,millihenry-library,millihenry
	$(RACE) benchmarks/matmuls.py -k experts_ --backends inductor,millihenry,millihenry-generated
	$(RACE) benchmarks/windows.py --backends inductor,millihenry-library,millihenry
	$(RACE) benchmarks/attention.py --backends expert,inductor,millihenry
	$(BIN)/python benchmarks/attention_lengths.py measure build/attention_lengths.json
	$(BIN)/python benchmarks/attention_lengths.py plot build/attention_lengths.json build/attention_lengths.png
	$(RACE) benchmarks/selection.py --backends inductor,millihenry
	$(RACE) benchmarks/matmul_sweep.py --backends millihenry-library,millihenry-generated,millihenry --json build/mm.json
	$(BIN)/python benchmarks/charts.py heat build/matmul_sweep.png build/mm.json --over millihenry-library
	$(BIN)/python benchmarks/charts.py bars build/kernels.png build/dense.json build/sparse.json
	$(BIN)/python benchmarks/charts.py heat build/sweep.png build/sweep.json
	$(BIN)/python benchmarks/host_time.py --backends eager,inductor,millihenry
	$(BIN)/python benchmarks/compile_time.py models --jobs $(JOBS) --batch 2
	$(RACE) benchmarks/everyday.py --backends inductor,millihenry
	$(RACE) benchmarks/jagged_variants.py --backends millihenry
	$(BIN)/python benchmarks/offline.py build build/offline
	$(BIN)/python benchmarks/offline.py run build/offline
	$(BIN)/python benchmarks/offline.py decode build/offline
	$(BIN)/python benchmarks/invariance.py
	$(BIN)/python benchmarks/scan_lengths.py build/scan_lengths.png
	$(BIN)/python benchmarks/compile_time.py scaling --jobs $(JOBS)

workflows: | $(BIN)/pytest
	$(BIN)/python benchmarks/workflows.py --jobs $(JOBS)

fuzz: | $(BIN)/pytest
	$(BIN)/python -m tests.fuzz $(FUZZ)

# Without PyTorch's caching, each tensor is an allocation of its own, whose ends the sanitizer knows.
sanitize: | $(BIN)/pytest
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --launch-timeout 600 --error-exitcode 1 --report-api-errors no \
		--target-processes application-only --kernel-name kns=fused \
		$(BIN)/python -m pytest $(SANITIZED:%=tests/frontend/%.py)

conformance: | $(BIN)/pytest
	$(BIN)/python -m tests.conformance.operators --results build/operators.jsonl $(CONFORMANCE)

architectures: | $(BIN)/pytest
	$(BIN)/python -m tests.conformance.architectures $(ARCHITECTURES)
	$(BIN)/python -m tests.conformance.experts

# A failed install takes this target away, so the next run tries again.
.DELETE_ON_ERROR:
$(BIN)/pytest:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[dev]'

$(OLDEST)/bin/pytest:
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --editable '.[dev]' 'torch==2.11.*'
