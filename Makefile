PYTHON ?= python3
# A requirement to install first, such as TORCH=torch==2.13.0. By default pip picks any supported torch.
TORCH ?= torch>=2.11
BIN := .venv/bin

DEVICE ?= cuda
UPSTREAM ?= .upstream

.PHONY: train test lint docs cuda-check gpu-check upstream-check

train: .venv/.runs
	$(BIN)/python train.py $(ARGS)

test: .venv/.installed
	$(BIN)/python -m pytest --numprocesses=2 --dist=worksteal $(ARGS)

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Write docs/reference/settings.md from the comments in gpusim/settings.
docs: .venv/.runs
	$(BIN)/python -m docs.generate_settings

# It needs no GPU. `make test` runs a quick part of it.
cuda-check: .venv/.installed
	$(BIN)/python -m pytest --numprocesses=2 -m 'not cuda' tests/runtime/test_cuda_on_host.py $(ARGS)

# With PYTHON if it is given, or else that of .venv if there is one. It installs nothing, and needs no network.
gpu-check:
	$(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check --device=$(DEVICE)

# Hand written files to the real programs or their schemas. It needs Debian, micromamba and root, for network namespaces.
upstream-check: .venv/.installed $(UPSTREAM)/.installed
	GPUSIM_UPSTREAM=$(abspath $(UPSTREAM)) GPUSIM_SLURM=$(abspath $(UPSTREAM))/debian \
	GPUSIM_KUBERNETES=$(abspath $(UPSTREAM))/conda/bin GPUSIM_FUZZ_ROUNDS=2000 $(BIN)/python -m pytest \
	tests/test_kubernetes.py tests/pull/test_real_prometheus.py tests/serve \
	$(addprefix tests/autoscalers/test_,programs.py slurmctld.py fuzz_manifests.py) $(ARGS)

$(UPSTREAM)/.installed: .ci/install_upstream .ci/install_slurm
	.ci/install_upstream $(UPSTREAM)
	touch $@

.venv/.runs: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed: .venv/.runs
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
