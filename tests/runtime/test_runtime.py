from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from gpusim import GpusimError
from gpusim.common import progress
from gpusim.runtime import Runtime, compiling, memory, threads, trees
from gpusim.workloads import poisson

CPU, CUDA, GIB = torch.device("cpu"), torch.device("cuda", 0), 2**30


def double(values):
    return (values * 2,)


@pytest.mark.parametrize("mode", ["auto", True])
def test_without_a_compiler_it_says_so_once_and_runs_eagerly(mode, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(torch, "compile", lambda *_, **__: 1 / 0)
    assert Runtime("cpu", mode).compile_fn(double, eager_s=99, is_pure=True)(torch.ones(3))[0].sum() == 6
    assert not caplog.records  # A kernel needs no compiler.
    for _ in range(2):
        assert Runtime("cpu", mode).compile_fn(double, eager_s=99)(torch.ones(3))[0].sum() == 6
    assert ["no-such-compiler was not found" in record.message for record in caplog.records] == [True]


def test_any_failure_to_compile_is_a_warning_under_auto_and_an_error_under_true(monkeypatch, caplog):
    def broken(*_, **__):
        raise OSError("the linker is missing\nand more")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    function = Runtime("cpu", "auto").compile_fn(double, eager_s=99)
    assert [function(torch.ones(3))[0].sum() for _ in range(2)] == [6, 6]
    assert caplog.messages == ["running eagerly, as compiling failed: the linker is missing"]
    with pytest.raises(GpusimError, match=r"linker is missing.*compile=auto"):
        Runtime("cpu", True).compile_fn(double)(torch.ones(3))
    with pytest.raises(ZeroDivisionError):  # a fault of the function's own is not blamed on the compiler
        Runtime("cpu", "auto").compile_fn(lambda: 1 / 0, eager_s=99)()


def test_auto_compiles_once_the_eager_calls_have_cost_as_much(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda: "compiled")
    function = Runtime("cpu", "auto").compile_fn(lambda: "eager", eager_s=12)
    assert [function() for _ in range(4)] == ["eager", "eager", "compiled", "compiled"]
    planned = [
        Runtime("cpu", "auto").expecting_calls(calls).compile_fn(lambda: "eager", eager_s=12) for calls in (2, 3)
    ]
    assert [each() for each in planned] == ["eager", "compiled"]


def test_a_function_with_no_kernel_waits_until_torch_compile_pays(monkeypatch, caplog):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: lambda values: "compiled")
    function = Runtime("cpu", "auto").compile_fn(lambda values: (values.sin(),), eager_s=12, is_pure=True)
    assert [function(torch.ones(3)) == "compiled" for _ in range(4)] == [False, False, True, True]
    assert not caplog.records


def test_two_fields_of_one_name_cannot_be_saved():
    with pytest.raises(ValueError, match="budget"):
        trees.named_tensors(({"budget": torch.ones(1)}, {"budget": torch.zeros(1)}))


@pytest.mark.parametrize(
    ("programs", "triton", "capability", "missing"),
    [
        (["clang++"], True, 9, "g++"),  # Inductor tries no other compiler on Linux
        (["g++"], False, 9, "Triton was not found"),
        (["g++"], True, 6, "compute capability 7"),
        (["g++"], True, 7, None),
    ],
)
def test_the_compiler_check_asks_for_what_inductor_needs(programs, triton, capability, missing, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr(compiling.shutil, "which", programs.__contains__)
    monkeypatch.setattr(compiling.importlib.util, "find_spec", lambda name: triton or None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (capability, 0))
    found = compiling.missing_compiler(CUDA)
    assert found is None if missing is None else missing in found


def test_memory_in_torchs_cache_counts_as_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 70 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 10 * GIB)
    assert memory.free_memory(CUDA) == 61 * GIB


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "cached"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_limit_on_the_process_or_its_parents_bounds_free_memory(
    line, folder, limit, used, cached, tmp_path, monkeypatch
):
    for level, most in ((tmp_path / folder, 4 * GIB), (tmp_path / folder / "step", "max")):
        level.mkdir(parents=True)
        for name, value in ((limit, most), (used, 3 * GIB), ("memory.stat", f"anon 5\n{cached} {GIB}")):
            (level / name).write_text(f"{value}\n")
    (tmp_path / "own").write_text(f"7:cpu:/other\n{line}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    with pytest.raises(GpusimError, match=r"cpu has 2\.0 GiB free"):
        memory.require_memory(3 * GIB, CPU, "this", "use less")


class CudaLikeGenerator:
    """As in torch's source: a call sets 20 numbers aside, and cuRAND multiplies uniforms until they pass exp(-rate)."""

    device, offset = CUDA, 0
    uniforms = np.random.default_rng(0).random((200, 45_000))

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        self.offset = offset

    def poisson(self, rate):
        counts = (-np.log(self.uniforms[:, self.offset : self.offset + 150]).cumsum(1) < rate[0].item()).sum(1)
        self.offset += 20
        return torch.as_tensor(counts)


@pytest.mark.parametrize(("skipped", "correlation"), [(0, 1 - 20 / 40), (poisson.CUDA_NUMBERS, 0)])
def test_successive_cuda_draws_share_no_random_numbers(skipped, correlation, monkeypatch):
    """Without the skip, each draw at a rate of 40 shares all but 20 of its gaps between arrivals with the next."""
    monkeypatch.setattr(poisson, "CUDA_NUMBERS", skipped)
    monkeypatch.setattr(torch, "poisson", lambda rate, generator: generator.poisson(rate))
    sampler = poisson.SeededPoisson(torch.full((200,), 40.0), CudaLikeGenerator())
    draws = torch.stack([sampler.sample() for _ in range(40)]).numpy()
    assert np.corrcoef(draws[1:].ravel(), draws[:-1].ravel())[0, 1] == pytest.approx(correlation, abs=0.06)


def test_small_work_gets_one_thread_unless_the_user_chose(monkeypatch):
    counts = [8]
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for elements, expected in ((512 * 64, 1), (2**18, 4), (2**30, 8)):
        with threads.threads_for(elements):
            assert counts[-1] == expected
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    with threads.threads_for(1):
        assert counts[-1] == 8


def test_progress_off_a_terminal_is_an_occasional_plain_line_with_an_estimate(monkeypatch, capsys):
    clock = iter(range(0, 1000, 10))
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with progress.progress("tuning") as shown:
        for _ in range(5):
            shown.advance(0.2)
    assert capsys.readouterr().err == "tuning: 40% done, about 00:30 left\ntuning: 80% done, about 00:10 left\n"


def test_a_slow_first_step_gives_no_estimate(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 60]).__next__))
    with progress.progress("dqn") as shown:
        shown.advance(0.0004)
    assert capsys.readouterr().err == "dqn: 0% done\n"
