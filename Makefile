# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Installed first. Arguments for pip, such as TORCH=torch==2.11.0.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
PROJECTS := . $(patsubst %/pyproject.toml,%,$(wildcard backends/*/pyproject.toml))
PACKAGING := hatch_build.py $(PROJECTS:%=%/pyproject.toml)

# The parts of `make test`, which run side by side. After `lint`, the longest come first.
PARTS := lint test-core test-hip-sim test-cuda test-ascend test-interpreter test-device test-hip docs
JOBS ?= $(shell nproc)
# Where they leave their results, for `make report`.
RESULTS := build/results
# In a clone, a test's result is reused if nothing that it depends on has changed. REUSE= runs all.
REUSE ?= $(if $(CI),,$(if $(wildcard .git),-p reuse_results))
PYTEST = $(BIN)/pytest $(REUSE)
conformance = $(BIN)/tileops conformance --backend $(1) --json $(RESULTS)/cpu-conformance-$(1).json -- -q $(REUSE)

.PHONY: demo test check report wheels $(PARTS)
# Installs must take turns. The parts start, in a second make, once those are done.
ifeq ($(MAKELEVEL),0)
.NOTPARALLEL:
endif

# TileLang's compiler makes and frees large blocks all the time. Keeping them saves a tenth of its time.
test $(PARTS): export GLIBC_TUNABLES := glibc.malloc.mmap_threshold=1073741824:glibc.malloc.trim_threshold=4000000000
check $(PARTS): export PYTHONPATH := $(CURDIR)/tests/start:$(CURDIR)/tests/reuse$(if $(PYTHONPATH),:$(PYTHONPATH))

# The tests start hundreds of processes, which would each compile our source anew.
unexport PYTHONDONTWRITEBYTECODE

# Through the environment, so that the shell leaves a prompt's quotes alone.
export PROMPT
demo: $(VENV)/.demo
	$(BIN)/tileops demo $(if $(PROMPT),"$$PROMPT")

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(MAKE) --jobs=$(JOBS) --keep-going --output-sync=line $(PARTS)

$(PARTS): | $(RESULTS)

test-core: $(VENV)/.dev
	$(PYTEST) tests --ignore tests/devices
	$(call conformance,reference)

test-interpreter: $(VENV)/.dev
	$(PYTEST) backends/portable
	$(call conformance,interpreter)

test-device: $(VENV)/.dev
	$(PYTEST) tests/devices

test-cuda: $(VENV)/.dev
	$(PYTEST) backends/cuda --junitxml=$(RESULTS)/compiled-cuda.xml

test-hip: $(VENV)/.dev
	$(BIN)/python -m tileops_hip.toolchain
	$(PYTEST) backends/hip --junitxml=$(RESULTS)/compiled-hip.xml

test-hip-sim: $(VENV)/.dev
	$(call conformance,hip-sim)

test-ascend: $(VENV)/.dev
	$(BIN)/python -m tileops_ascend.toolchain
	$(PYTEST) backends/ascend
	$(call conformance,ascend-sim)

check: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses=$(JOBS) --dist=worksteal -m "not compile and not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.docs
	$(BIN)/mkdocs build

report: $(VENV)/.dev
	$(BIN)/python -m benchmarks.report $(wildcard $(RESULTS)/*.json $(RESULTS)/*.xml)

# BUNDLES="sm_80 sm_90" adds the standard bundle of compiled kernels for each.
wheels: $(BIN)/pip $(if $(BUNDLES),$(VENV)/.dev)
	TILEOPS_RELEASE=1 $(BIN)/pip wheel --no-deps --wheel-dir dist $(PROJECTS:%=%/)
	for arch in $(BUNDLES); do $(BIN)/tileops build --arch $$arch --out dist || exit; done

$(RESULTS):
	mkdir -p $@

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: | $(BIN)/pip
	$(BIN)/pip install $(TORCH)
	touch $@

$(VENV)/.demo: $(VENV)/.torch $(PACKAGING)
	$(BIN)/pip install -e ".[hf]"
	touch $@

$(VENV)/.docs: $(VENV)/.torch $(PACKAGING)
	$(BIN)/pip install -e ".[docs]"
	touch $@

# The second install refreshes backends that pip finds already present at this version.
$(VENV)/.dev: $(VENV)/.torch $(PACKAGING)
	$(BIN)/pip install -e ".[dev]"
	$(BIN)/pip install --no-deps --no-build-isolation $(PROJECTS:%=-e %)
	touch $@ $(VENV)/.demo $(VENV)/.docs
