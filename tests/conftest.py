import gc
import json
import logging
import os
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import HealthCheck, settings

from gpusim import runtime
from gpusim.cli import main
from gpusim.evaluation.optimum import budget
from gpusim.runtime.kernels import kernel

settings.register_profile(
    "quick", max_examples=30, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


# Torch and its compilers hold millions of objects, and looking through them for garbage would take a tenth of the time.
gc.set_threshold(50_000, 20, 100)


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def cuda_scans_of_any_size(monkeypatch):
    """The tests' batches are small, and would otherwise never reach the GPU."""
    monkeypatch.setattr(kernel, "FEWEST_CUDA_CLUSTERS", 0)


@pytest.fixture(autouse=True)
def fresh_warnings():
    runtime._warn_once.cache_clear()


@pytest.fixture(scope="session", autouse=True)
def each_optimum_solved_once():
    """Every run on a classic preset reports its optimum, which takes longer to solve than a short run to train."""
    solve, solved = budget.solve, {}

    def solve_once(spec, device):
        if (key := (spec.model, spec.nominal, spec.longest_episode, device)) not in solved:
            solved[key] = solve(spec, device)
        return solved[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(budget, "solve", solve_once)
        yield


@pytest.fixture
def unconverted_exports(monkeypatch):
    """Leave out torch's conversion to ONNX, which takes seconds and has its own tests in test_export.py.

    An export still runs its module and writes its metadata. The list gains a function of named arrays for each.
    """
    from onnxscript import ir  # `make gpu-check` does without it.

    functions = []

    def export(module, arguments, input_names, output_names, **options):
        assert len(module(*arguments)) == len(output_names)
        functions.append(lambda inputs: module([torch.from_numpy(inputs[name]) for name in input_names]))
        return torch.onnx.ONNXProgram(ir.Model(ir.Graph([], [], nodes=[]), ir_version=10), None)

    monkeypatch.setattr(torch.onnx, "export", export)
    return functions


@pytest.fixture
def traces():
    if "GPUSIM_TRACES" not in os.environ:
        pytest.skip("GPUSIM_TRACES is not set to the folder of public traces")
    return Path(os.environ["GPUSIM_TRACES"])


class Result(NamedTuple):
    code: int
    out: str
    err: str


class Command:
    """`gpusim ...`, in this process and in an empty folder."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments):
        code = main([str(argument) for argument in arguments])
        return Result(code, *self.capsys.readouterr())

    def summary(self, *arguments, out="run"):
        result = self(*arguments, f"out={out}")
        assert result.code == 0, result.err
        return json.loads(Path(out, "summary.json").read_text())

    def error(self, *arguments):
        result = self(*arguments)
        lines = [line for line in result.err.splitlines() if not line.startswith("warning:")]
        assert (result.code, result.out, len(lines)) == (2, "", 1), result
        return lines[0]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", [])  # a sweep adds Hydra's, which would outlive this test's stderr
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    return Command(capsys)
