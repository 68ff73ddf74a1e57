PYTHON ?= python3
VENV := .venv
# Versions to install in place of the newest, such as jax==0.10.2.
PINS :=
# Flags of `make hardware`'s benchmark, such as --dtype=bfloat16.
BENCHMARK :=
BIN := $(VENV)/bin

# The tests that train no model and start no process.
FAST := tests/test_imports.py tests/config tests/data/batches tests/data/derived tests/model/test_model.py \
	$(patsubst %,tests/data/reading/test_%.py,drawn_logs ordinary_files reading) \
	$(patsubst %,tests/evaluation/test_%.py,metrics power ranking statistics) \
	tests/data/store/test_periods.py tests/reports tests/runs/test_own_code.py \
	tests/sweeps/test_compare.py tests/sweeps/test_scheduling.py

.PHONY: train test test-fast hardware install

train: install
	$(BIN)/python -m bst_jax.main --config=configs/base.py

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile

test-fast: install
	$(BIN)/pytest -q -n 2 --dist loadfile $(FAST)

hardware: install
	PATH="$(abspath $(BIN)):$$PATH" experiments/hardware.sh --install $(BENCHMARK)

install: $(VENV)/installed

$(VENV)/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
