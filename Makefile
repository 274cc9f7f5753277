PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
BENCHMARKS ?= attack traps certify branching vnn queries scale smoothing training calibration graphs membership extraction \
	private_training private_methods private_audit federated federated_speed \
	hub_models tables large_folder wide_table first_audit zoo everything

.PHONY: setup demo test lint mutants bench

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "robaudit needs Python 3.11 or newer; name one with: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/robaudit demo

test: setup
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make mutants MUTANTS=judge` runs one group of scripts/mutate/groups.toml.
mutants: setup
	$(BIN)/python -m scripts.mutate $(MUTANTS)

# One at a time, since each is timed. `make bench BENCHMARKS=certify` runs just one.
bench: setup
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name; done
