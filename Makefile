PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-exhaustive test-cluster test-slurm test-newest lint soak

demo: .venv/.digits
	@exec $(BIN)/orchestrator run jobs/digits/job.yaml --storage runs $(ARGS)

# Three processes keep two cores busy while tests wait.
PYTEST := $(BIN)/python -m compileall -q orchestrator && $(BIN)/pytest -n 3 --dist worksteal

test: .venv/.dev
	$(PYTEST) $(ARGS)

test-slow: .venv/.dev
	$(PYTEST) -n 2 -m 'slow and not exhaustive' $(ARGS)

# Further cases of paths that the other targets walk once. CI leaves them out.
test-exhaustive: .venv/.dev
	$(PYTEST) -n 2 -m exhaustive $(ARGS)

# Needs root, and the programs that .ci/run installs.
test-cluster: .venv/.dev
	PATH="$(CURDIR)/build/seaweedfs/bin:$$PATH:/usr/sbin:/sbin" \
		tests/multinode/enclose $(BIN)/pytest -m multinode tests/multinode $(ARGS)

# Needs the same.
test-slurm: .venv/.dev
	PATH="$$PATH:/usr/sbin:/sbin" tests/multinode/enclose $(BIN)/pytest -m slurm tests/slurm $(ARGS)

# Runs the core tests on the newest releases of torch and Ray, in an environment of its own.
# Remove build/newest to look for newer releases again.
NEWEST := build/newest
CORE_TESTS := tests/cluster/test_private.py tests/training/test_same_bits.py tests/training/test_running_again.py \
	tests/recovery/test_healing.py tests/checkpoints tests/compatibility/test_stored_runs.py tests/features/test_norm.py \
	'tests/layouts/test_matching.py::test_a_layout_matches_one_process[shard-3]'

test-newest: $(NEWEST)/.installed
	@$(NEWEST)/bin/pip list | grep -E '^(torch|ray) '
	$(NEWEST)/bin/pytest $(CORE_TESTS) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root, and the programs nft, ss and tc. The parts wait much of the time, so three run at once.
soak: .venv/.dev
	$(PYTEST) --dist load --maxschedchunk 1 -v -m soak tests/soak $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Installs the package with one of its extras.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@

# It leaves constraints.txt out, so that pip takes the newest versions that pyproject.toml allows.
$(NEWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --upgrade --editable . torch ray hypothesis pytest pytest-timeout safetensors
	@touch $@
