PYTHON ?= python3
VENV ?= .venv
NEWEST ?= .venv-newest
BIN := $(VENV)/bin
CUDA_SOURCES = $(shell git ls-files '*.cu' '*.cuh' '*.h' ':!tests/data')

.PHONY: verify test lint format bench digests lab notebooks pictures mutants

verify: $(VENV)/.ready  ## Property-test every shipped kernel on every backend that this machine has
	$(BIN)/workbench verify $(ARGS)

test: $(VENV)/.ready
	$(BIN)/pytest -n auto $(ARGS)

mutants: $(VENV)/.ready  ## Plant faults in the CUDA kernels, and see the tests catch them; ARGS picks some
	$(BIN)/python -m tests.mutants $(ARGS)

bench: $(VENV)/.ready
	$(BIN)/workbench bench $(ARGS)

lab: $(VENV)/.ready  ## Open JupyterLab on a copy of the notebooks
	$(BIN)/workbench lab $(ARGS)

notebooks: $(VENV)/.ready  ## Run every notebook, and the tour in Chromium; ARGS=--refresh saves their outputs
	$(BIN)/python scripts/notebooks.py $(ARGS)
	$(BIN)/pytest -m notebooks tests/notebooks

pictures: $(VENV)/.ready  ## Draw the README's pictures again
	$(BIN)/python -m scripts.pictures

.PHONY: newest
newest: $(NEWEST)/.ready  ## Test --emulate with the newest torch and Triton that the docs name
	$(NEWEST)/bin/pytest -n auto tests/dropin/test_python_projects.py $(ARGS)

.PHONY: soak installs
soak: $(VENV)/.ready  ## Memory over 100,000 launches and 500 kernels; cold, shared and truncated caches
	$(BIN)/python -m tests.soak

installs: $(VENV)/.ready  ## Install into new environments, and use each from outside the checkout; ARGS names some
	$(BIN)/python -m scripts.installs $(ARGS)

digests: $(VENV)/.ready  ## On a GPU: record its outputs again, for the tests that run without one
	$(BIN)/python -m tests.digests
	$(BIN)/python -m tests.own_kernels
	$(BIN)/python -m tests.random_kernels --count 40 --record tests/data/random_kernels.json

lint: $(VENV)/.ready
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy --strict
	$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)

format: $(VENV)/.ready
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CUDA_SOURCES)

$(VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[lab,numba-cuda,nvcc,triton]' --group notebooks --group test --group lint
	touch $@

$(NEWEST)/.ready: pyproject.toml Makefile
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install --quiet --no-compile torch==2.14.1 --editable '.[nvcc]' pytest pytest-xdist
	$(NEWEST)/bin/pip install --quiet --no-compile --no-deps triton==3.9.0
	touch $@
