PYTHON ?= python3
VENV ?= .venv
# The PyTorch that the published figures were measured on. Any from 2.11 works.
PINS ?= torch==2.13.0

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check

.PHONY: serve test lint bench

serve: $(VENV)/installed
	$(BIN)/kvmeld serve $(ARGS)

bench: $(VENV)/installed
	$(BIN)/kvmeld bench $(ARGS)

test: $(VENV)/installed-dev
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "kvmeld needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(PIP) install $(PINS) -e .
	touch $@

$(VENV)/installed-dev: pyproject.toml | $(BIN)/pip
	$(PIP) install $(PINS) -e '.[dev]'
	touch $@ $(VENV)/installed
