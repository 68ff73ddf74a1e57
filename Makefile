PYTHON ?= python3
VENV := .venv
# Versions to install in place of the newest, such as jax==0.10.2.
PINS :=
BIN := $(VENV)/bin

# The tests that train no model and start no process.
FAST := checks compare config drawn_logs examples imports metrics model ordinary_files own_code \
	periods power ranking reading scheduling statistics text trends

.PHONY: train test test-fast install

train: install
	$(BIN)/python -m bst_jax.main --config=configs/base.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

test-fast: install
	$(BIN)/pytest -q -n 2 --dist loadfile $(FAST:%=tests/test_%.py)

install: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
