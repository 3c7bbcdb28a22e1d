# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Arguments for pytest, such as the files to run.
TESTS ?=

.PHONY: demo test lint docs packages clean
.NOTPARALLEL:

demo: $(VENV)/.has-pocl
	$(BIN)/python scripts/set_up_opencl.py demo
	$(BIN)/dgemm_bench -m 2048 -n 2048 -e

test: $(VENV)/.has-test
	$(BIN)/python scripts/set_up_opencl.py test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(TESTS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.has-docs
	$(BIN)/mkdocs build --strict

packages: $(VENV)/.has-lint
	bash .ci/check-packages $(BIN)/python

clean:
	rm -rf $(VENV) build dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --no-input --editable '.[$*]'
	@touch $@
