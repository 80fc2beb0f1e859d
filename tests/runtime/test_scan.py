import random

import pytest
import torch

from gpusim.autoscalers.catalogue import build, resolve, settings_at
from gpusim.autoscalers.spaces import DIMENSIONS
from gpusim.evaluation.metrics import compute_metrics
from gpusim.evaluation.rollout import COUNTS, EVERYTHING, rollout
from gpusim.runtime import scan
from gpusim.runtime.kernels import kernel
from gpusim.settings.rules import HpaSettings
from tests.autoscalers.random_settings import random_settings
from tests.helpers import problem

FLEET = ("workload=bursts", "workload.days=0.1", "workload.every_s=600", "eval.draws=3", "eval.warm_up_s=600")


@pytest.mark.parametrize(
    ("system", "overrides"),
    [
        ("hpa", ("env=inference", *FLEET, "env.step_s=5", "env.queue_limit=900", "workload.durations=lognormal")),
        ("kpa", ("env=inference", *FLEET, "env.min_gpus=0", "env.initial_budget={low:5,high:90}")),
        ("ray_serve", ("env=batch", *FLEET, "env.step_s=30", "env.job_arrival_rate=0.01", "env.max_gpus=16")),
        ("keda", ("env=medium", "eval.episodes=3", "env.cold_start_s=2")),
        ("predictive", ("env=inference", *FLEET)),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_the_compiled_scan_gives_the_eager_metrics(system, overrides, device, caplog, monkeypatch):
    monkeypatch.delattr(scan, "compiled")  # so that only a kernel can pass
    rng, results = random.Random(0), []
    settings = [random_settings(system, rng) for _ in range(7)]
    for mode in (False, True):
        scenario = problem(*overrides, f"device={device}", "slo.p95_wait_s=20", f"compile={mode}").scored
        result = rollout(scenario, build(settings, scenario.spec), EVERYTHING, 7)
        results.append((compute_metrics(scenario, result), result.timeline))
    assert not caplog.records and len(set(results[0][0]["return_mean"])) > 2
    torch.testing.assert_close(*results, rtol=1e-6, atol=0 if device == "cpu" else 1e-6)


def test_a_second_batch_of_candidates_compiles_nothing(device, monkeypatch):
    compilations, lower = [], kernel.lower_scan
    monkeypatch.setattr(kernel, "lower_scan", lambda *given: compilations.append(given[0]) or lower(*given))
    built, eager = (problem("env=inference", *FLEET, f"device={device}", f"compile={mode}") for mode in (True, False))
    spec, rng = built.spec, random.Random(0)
    base = resolve(HpaSettings(), spec)
    space = [base, *(settings_at(base, [end] * DIMENSIONS, spec, 30) for end in (0, 1))]
    for size, highest in ((9, 0.3), (14, 1.0)):  # short windows first, and then more candidates with longer ones
        batch = [settings_at(base, [rng.uniform(0, highest) for _ in range(10)], spec, 30) for _ in range(size)]
        policy = build(batch, spec, space=space)
        totals = [rollout(each.scored, policy, COUNTS, size).totals for each in (built, eager)]
        torch.testing.assert_close(*totals)
        assert sum(len(each.nodes) > 99 for each in compilations) == 1


def test_chunks_and_their_remainder_make_one_scan():
    lengths = []

    def run(total, _, values):
        lengths.append(len(values))
        return scan.scan(lambda total, _, value: (total + value,) * 2, total, None, values)

    total, sums = scan._in_chunks(run, 4, run)(torch.zeros(1), None, torch.arange(11.0)[:, None])
    assert (lengths, total.item(), sums[:, 0].tolist()) == ([4, 4, 3], 55, torch.arange(11).cumsum(0).tolist())
