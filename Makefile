PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-cluster lint soak

demo: .venv/.digits
	@exec $(BIN)/orchestrator run jobs/digits/job.yaml --storage runs $(ARGS)

# Three processes keep two cores busy while tests wait.
PYTEST := $(BIN)/python -m compileall -q orchestrator && $(BIN)/pytest -n 3 --dist worksteal

test: .venv/.dev
	$(PYTEST) $(ARGS)

test-slow: .venv/.dev
	$(PYTEST) -n 2 -m slow $(ARGS)

# Needs root, and the programs that .ci/run installs.
test-cluster: .venv/.dev
	PATH="$(CURDIR)/build/seaweedfs/bin:$$PATH:/usr/sbin:/sbin" \
		tests/multinode/enclose $(BIN)/pytest -m multinode tests/multinode $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: .venv/.dev
	$(BIN)/pytest -m soak -s $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Installs the package with one of its extras.
.venv/.%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	@touch $@
