# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Installed first. Arguments for pip, such as TORCH=torch==2.11.0.
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
PROJECTS := . $(patsubst %/pyproject.toml,%,$(wildcard backends/*/pyproject.toml))
PACKAGING := hatch_build.py $(PROJECTS:%=%/pyproject.toml)

.PHONY: demo test check lint wheels
.NOTPARALLEL:

# Through the environment, so that the shell leaves a prompt's quotes alone.
export PROMPT
demo: $(VENV)/.demo
	$(BIN)/tileops demo $(if $(PROMPT),"$$PROMPT")

test: lint
	$(BIN)/pytest
	$(BIN)/tileops conformance --backend reference -- -q
	$(BIN)/tileops conformance --backend interpreter -- -q

check: lint
	$(BIN)/pytest -m "not compile and not slow"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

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
