PYTHON ?= python3
# A requirement to install first, such as TORCH=torch==2.13.0. By default pip picks any supported torch.
TORCH ?= torch>=2.11
BIN := .venv/bin

DEVICE ?= cuda

.PHONY: train test lint gpu-check

train: .venv/.installed
	$(BIN)/python train.py $(ARGS)

test: .venv/.installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With PYTHON if it is given, or else that of .venv if there is one. It installs nothing, and needs no network.
gpu-check:
	$(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check --device=$(DEVICE)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
