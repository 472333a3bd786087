PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CUDA_SOURCES = $(shell git ls-files '*.cu' '*.cuh' '*.h' ':!tests/data')

.PHONY: verify test lint format bench digests

verify: $(VENV)/.ready  ## Property-test every shipped kernel on every backend that this machine has
	$(BIN)/workbench verify $(ARGS)

test: $(VENV)/.ready
	$(BIN)/pytest -n auto $(ARGS)

bench: $(VENV)/.ready
	$(BIN)/workbench bench $(ARGS)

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
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[triton]' --group test --group lint
	touch $@
