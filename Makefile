PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OUT ?= results/demo-$(shell date +%Y%m%d-%H%M%S)
OUT := $(OUT)
PARALLEL := --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

# The newer releases of jax need Python 3.12 or later. `newest` is the cap in pyproject.toml.
JAX_VERSIONS := 0.11.2 newest
BENCHMARK := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m experiments.benchmarks

.PHONY: demo test lint pytest test-versions test-lowest benchmark benchmark-gpu notebooks docs

demo: $(VENV)/.installed
	$(BIN)/dfpd study thesis --out "$(OUT)/thesis"
	$(BIN)/dfpd study switching --out "$(OUT)/switching"

test: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory --jobs 2 lint pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: $(VENV)/.installed-dev
	$(BIN)/pytest $(PARALLEL) $(PYTEST_OPTIONS)

test-versions: test-lowest $(addprefix test-jax-,$(JAX_VERSIONS))

# Every lower bound in pyproject.toml becomes a pin, so a bound that cannot be met fails here.
# Old releases use what their own dependencies have since deprecated.
test-lowest:
	$(PYTHON) -m venv .venv-jax-lowest
	sed -nE 's/^ +"([a-z0-9-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' pyproject.toml > .venv-jax-lowest/pins.txt
	.venv-jax-lowest/bin/pip install --quiet --no-compile --constraint .venv-jax-lowest/pins.txt --editable ".[dev]"
	.venv-jax-lowest/bin/pytest -W ignore::DeprecationWarning $(PARALLEL) $(PYTEST_OPTIONS)

test-jax-%:
	$(PYTHON) -m venv .venv-jax-$*
	.venv-jax-$*/bin/pip install --quiet --no-compile --upgrade --editable ".[dev]" $(if $(filter newest,$*),jax jaxlib,jax==$*)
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
