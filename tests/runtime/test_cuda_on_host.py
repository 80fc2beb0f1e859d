"""`make cuda-check`: every CUDA kernel builds, and its source gives the CPU kernel's results to the bit."""

import dataclasses
import importlib.util
import shutil
from functools import partial

import numpy as np
import pytest
import torch

import gpusim
from gpusim import runtime
from gpusim.autoscalers import catalogue
from gpusim.autoscalers.catalogue import settings_at
from gpusim.autoscalers.spaces import DIMENSIONS
from gpusim.evaluation.rollout import EVERYTHING, _first_carry, _scan_for
from gpusim.rl.training import Training
from gpusim.runtime import Runtime, graphs
from gpusim.runtime.budget import CompileBudget
from gpusim.runtime.kernels.kernel import map_kernel
from gpusim.settings.rules import QueueSettings, StaticSettings
from tests import recorded_graphs
from tests.agents.test_captured import CASES, SMALL, advanced
from tests.helpers import PRESETS, problem, without
from tests.host_driver import HostDriver
from tests.runtime.test_kernels import TABLE, arguments, every_operation
from tests.test_no_host_sync import MISHAPS, SUPPLY

pytestmark = pytest.mark.skipif(
    not (importlib.util.find_spec("nvidia") and shutil.which("g++")), reason="needs nvidia-cuda-nvrtc and g++"
)
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
CLUSTERS = 45  # They fill no block.


def cases(quick, others):
    """`make test` runs only the quick case."""
    marked = [pytest.param(each, marks=pytest.mark.cuda_check) for each in others if each != quick]
    return pytest.mark.parametrize("case", [quick, *marked], ids=lambda case: " ".join(case))


@pytest.fixture
def use_cuda(tmp_path, monkeypatch, caplog):
    yield lambda: HostDriver(tmp_path, monkeypatch)
    assert "eagerly" not in caplog.text


@pytest.mark.parametrize("rows", [5, 80])
def test_every_operation(use_cuda, rows):
    def function(*given):
        return every_operation(TABLE, *given), given[0].exp(), given[2].log1p(), given[2].tanh()

    on_cpu = map_kernel(function)(*arguments(CLUSTERS, rows))
    use_cuda()
    assert_equal(map_kernel(function)(*arguments(CLUSTERS, rows)), on_cpu)


ENVS = [(name,) for name in PRESETS] + [(name, *SUPPLY) for name in ("inference", "batch", "llm")]
ENVS += [("inference", *MISHAPS), ("inference", *MISHAPS, *SUPPLY, "eval.routing=shared")]
ENVS += [("inference", *MISHAPS, "workload.duration_s={low:1,high:30}", "workload.scale={low:0.5,high:2}")]


@cases(("hard", "env.sampler=table"), [*ENVS, ("tide", "env.sampler=table")])
def test_the_step_of_every_env(use_cuda, case):
    keys = without(case[1:], "env.spot_fallback")  # `make_env` refuses it with no trace of spot.

    def steps():
        env = gpusim.make_env(case[0], CLUSTERS, "cpu", overrides=["compile=true", "env.max_steps=9", *keys])
        actions = torch.randn(20, CLUSTERS, generator=torch.Generator().manual_seed(0)) * 3
        return [(dict(obs), *rest, dict(extras["final_obs"])) for obs, *rest, extras in map(env.step, actions)]

    on_cpu, driver = steps(), use_cuda()
    assert_equal(steps(), on_cpu)
    assert driver.launches == 1 + 20  # The first is the check against eager mode.
    if case[0] in ("easy", "medium", "hard"):
        assert driver.usage[0].registers <= 64 and driver.usage[0].spilled_bytes == 0


RULES = [(env, rule) for env in ("medium", "inference", "llm", "batch") for rule in catalogue.NAMES.values()]
RULES = [(env, rule) for env, rule in RULES if rule != "pretrained" or env == "inference"]
RULES += [("inference", "keda", *MISHAPS, "env.queue_limit=200"), ("llm", "keda", "workload.prefix_hit_rate=0.5")]
MOST_SPILLED_BYTES = {"inference": 128, "llm": 768}  # These hold for HPA.


@cases(("inference", "hpa"), [*RULES, ("batch", "slurm", *SUPPLY), ("inference", "kpa", "env.step_s=1")])
def test_the_scan_of_every_rule(use_cuda, case):
    env, system, *overrides = case

    def piece():
        load = ["eval.episodes=5"] if env == "medium" else ["workload.days=1", "eval.draws=5"]
        scenario = problem(f"env={env}", "compile=true", *load, *overrides).scored
        spec, points = scenario.spec, np.random.default_rng(0).random((9, DIMENSIONS))
        base = catalogue.resolve(getattr(problem().settings.rules, system), spec)
        numbered = {"static": lambda n: StaticSettings(gpus=n), "queue": lambda n: QueueSettings(extra_gpus=n)}
        numbered["pretrained"] = lambda n: dataclasses.replace(base, headroom=n / 10)
        rules = (
            list(map(numbered[system], range(9)))
            if system in numbered
            else [settings_at(base, each, spec, 32) for each in points]
        )
        policy = catalogue.build(rules, spec).starting_at(scenario.origins, scenario.runtime)
        scan, carry = (each(scenario, policy, EVERYTHING, (9, 5)) for each in (_scan_for, _first_carry))
        arrivals = next(scenario.blocks())[1].at(slice(60))
        return scan(carry, (policy.settings, policy.limited(scenario.params)), arrivals, (9, 5))

    on_cpu, driver = piece(), use_cuda()
    assert_equal(piece(), on_cpu)
    assert driver.launches == (1 + 1) * (1 + (system == "pretrained"))  # Its memory of the past has a kernel too.
    if system == "hpa" and env in MOST_SPILLED_BYTES:
        assert driver.usage[0].spilled_bytes <= MOST_SPILLED_BYTES[env]


@cases(CASES[0], CASES[:4])
def test_training_as_a_graph_of_kernels(use_cuda, case, monkeypatch):
    monkeypatch.setattr(CompileBudget, "pays", lambda self, is_kernel: is_kernel)
    monkeypatch.setattr(runtime, "fused", lambda function: function)  # On CUDA, torch runs the networks.
    monkeypatch.setattr(graphs, "capture", recorded_graphs.capture)

    def trained(has_graphs):
        monkeypatch.setattr(Runtime, "has_graphs", has_graphs)
        training = Training(problem(*SMALL, "compile=auto", *case))
        training.learner.buffer._size_is_on_device = True
        return advanced(training, range(25))["ranks"], training.learner

    on_cpu, driver = trained(False)[0], use_cuda()
    captured, learner = trained(True)
    torch.testing.assert_close(captured, on_cpu)
    launches = driver.launches
    with recorded_graphs.Launches() as outside:
        learner.advance(0.7)
    assert driver.launches == launches
    if case == CASES[0]:  # Besides the replay, torch writes the seed and the offset of each of two generators.
        assert len(outside.operations) + 1 + 2 * 2 <= 10
