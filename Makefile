# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Installed first. Arguments for pip, such as TORCH=torch==2.11.0.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
PROJECTS := . $(patsubst %/pyproject.toml,%,$(wildcard backends/*/pyproject.toml))
PACKAGING := hatch_build.py $(PROJECTS:%=%/pyproject.toml)

# The parts of `make test`, which run side by side. The longest come first.
PARTS := test-hip-sim test-ascend test-cuda test-core test-interpreter test-hip
JOBS ?= $(shell nproc)

.PHONY: demo test check lint docs wheels $(PARTS)
# Installs must take turns. The parts start, in a second make, once those are done.
ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:
endif

# Through the environment, so that the shell leaves a prompt's quotes alone.
export PROMPT
demo: $(VENV)/.demo
	$(BIN)/tileops demo $(if $(PROMPT),"$$PROMPT")

test: lint docs
	OMP_NUM_THREADS=1 $(MAKE) --jobs=$(JOBS) --keep-going --output-sync=line $(PARTS)

test-core: $(VENV)/.dev
	$(BIN)/pytest tests
	$(BIN)/tileops conformance --backend reference -- -q

test-interpreter: $(VENV)/.dev
	$(BIN)/pytest backends/portable
	$(BIN)/tileops conformance --backend interpreter -- -q

test-cuda: $(VENV)/.dev
	$(BIN)/pytest backends/cuda

test-hip: $(VENV)/.dev
	$(BIN)/python -m tileops_hip.toolchain
	$(BIN)/pytest backends/hip

test-hip-sim: $(VENV)/.dev
	$(BIN)/tileops conformance --backend hip-sim -- -q

test-ascend: $(VENV)/.dev
	$(BIN)/python -m tileops_ascend.toolchain
	$(BIN)/pytest backends/ascend
	$(BIN)/tileops conformance --backend ascend-sim -- -q

check: lint
	$(BIN)/pytest -m "not compile and not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.dev
	$(BIN)/mkdocs build

wheels: $(BIN)/pip
	TILEOPS_RELEASE=1 $(BIN)/pip wheel --no-deps --wheel-dir dist $(PROJECTS:%=%/)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: | $(BIN)/pip
	$(BIN)/pip install $(TORCH)
	touch $@

$(VENV)/.demo: $(VENV)/.torch $(PACKAGING)
	$(BIN)/pip install -e ".[hf]"
	touch $@

# The second install refreshes backends that pip finds already present at this version.
$(VENV)/.dev: $(VENV)/.torch $(PACKAGING)
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/pip install --no-deps --no-build-isolation $(PROJECTS:%=-e %)
	touch $@ $(VENV)/.demo
