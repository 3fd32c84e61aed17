PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= results/demo-$(shell date +%Y%m%d-%H%M%S)
OUT := $(OUT)
PARALLEL := --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
CHECKED := tests/test_contracts.py tests/tabular/test_solving.py tests/test_layout.py tests/core
RESULTS := tests/loop tests/tabular tests/linear tests/test_contracts.py tests/test_examples.py

# Where Python is told to keep no bytecode, every process that a test starts would compile JAX anew.
unexport PYTHONDONTWRITEBYTECODE

BENCHMARK := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m experiments.benchmarks

.PHONY: demo check test test-all test-plain lint pytest benchmark benchmark-gpu notebooks docs

demo: $(VENV)/.installed
	$(BIN)/dfpd study thesis --out "$(OUT)/thesis"
	$(BIN)/dfpd study switching --out "$(OUT)/switching"

check: $(VENV)/.installed-dev
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(MAKE) --no-print-directory --jobs 2 lint pytest PYTEST_OPTIONS="--quick $(CHECKED)"

test: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest PYTEST_OPTIONS="--quick $(PYTEST_OPTIONS)"

test-all: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

test-plain: $(VENV)/.installed-dev
	DFPD_REPLAY=0 $(BIN)/pytest $(PARALLEL) --quick $(RESULTS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: $(VENV)/.installed-dev
	$(BIN)/pytest $(PARALLEL) $(PYTEST_OPTIONS)

test-jax-%:
	$(PYTHON) -m venv .venv-jax-$*
	.venv-jax-$*/bin/pip install --quiet --no-compile --editable ".[dev]" jax==$*
	.venv-jax-$*/bin/pytest $(PARALLEL) $(PYTEST_OPTIONS)

benchmark: $(VENV)/.installed-dev
	$(BENCHMARK).sweep
	$(BENCHMARK).solvers

# Naming the platform makes this fail without a GPU, where JAX would fall back on the CPU.
benchmark-gpu: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet "jax[cuda12]"
	JAX_PLATFORMS=cuda NUMBA_NUM_THREADS=2 $(MAKE) benchmark

notebooks: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

docs: $(VENV)/.installed-dev
	$(BIN)/sphinx-build --fail-on-warning docs build/manual

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]"
	touch $@ $(VENV)/.installed
