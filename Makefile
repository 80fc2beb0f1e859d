PYTHON ?= python3
# A requirement to install first, such as TORCH=torch==2.13.0. By default pip picks any supported torch.
TORCH ?= torch>=2.11
BIN := .venv/bin

.PHONY: train test lint

train: .venv/.installed
	$(BIN)/python train.py $(ARGS)

test: .venv/.installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
