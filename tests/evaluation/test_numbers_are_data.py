"""Prices, rates, durations and delays are tensors, so one batch holds many fleets and one kernel serves them all."""

import numpy as np
import pytest
import torch

import gpusim
from gpusim.evaluation.conditions import Conditions
from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.runtime.kernels import cpu
from tests.helpers import policy_named, problem

KEYS = ("gpu_hour_price", "wait_hour_penalty", "job_arrival_rate", "cold_start_s", "metric_delay_s")
SHORT = ("workload.days=0.3", "eval.draws=2", "slo.p95_wait_s=2")


def keys_of(values, duration_scale):
    return [*map("env.{}={}".format, KEYS, values), f"workload.duration_scale={duration_scale}"]


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("env", ["inference", "llm"])
def test_one_batch_of_different_fleets_matches_separate_runs(env, compile, device):
    """A fleet under conditions is the fleet whose keys say the same."""
    common = (f"env={env}", *SHORT, "workload.days=0.05", "eval.warm_up_s=300", "eval.draws=3", "env.gauges=sample")
    common += ("env.job_arrival_rate=20", f"device={device}", f"compile={compile}")
    starts, delays = np.array([180, 45, 90]), np.array([30, 15, 60])
    built = problem(*common, "env.cold_start_s=180", "env.metric_delay_s=30")
    policy, fleets = policy_named(built, "hpa"), Conditions(cold_start=starts / 180, metric_delay=delays / 30)
    together = rollout(built.scored.under(fleets), policy, COUNTS)
    assert len(set(together.totals["cost"].tolist())) == 3 and together.totals["waiting"].min() > 0
    for draw, (start, delay) in enumerate(zip(starts, delays, strict=True)):
        own = problem(*common, f"env.cold_start_s={start}", f"env.metric_delay_s={delay}")
        own = own.replace(spec=own.spec.with_room_for(cold_start=12, metric_delay=4))
        apart = rollout(own.scored, policy, COUNTS)
        for name, total in together.totals.items():
            assert float(total[draw]) == pytest.approx(float(apart.totals[name][draw]), rel=1e-9), name
        torch.testing.assert_close(together.late[0].own.late[:, draw], apart.late[0].own.late[:, draw])


def test_each_cluster_of_an_env_has_its_own_metric_delay():
    env = gpusim.make_env("inference", 3, "cpu", overrides=["env.metric_delay_s=[0,15,45]"])
    first = env.reset()["incoming_jobs"].tolist()
    seen = [env.step(torch.zeros(3), torch.full((3,), jobs))[0]["incoming_jobs"].tolist() for jobs in (1, 2, 3, 4)]
    assert seen == [[1, first[1], first[2]], [2, 1, first[2]], [3, 2, first[2]], [4, 3, 1]]


def test_the_event_simulation_starts_replicas_as_fast_as_its_draw_does():
    starts = ("env.num_envs=2", "env.cold_start_s=[30,300]")
    built = problem("env=inference", *SHORT, "workload.days=0.02", *starts, "eval.warm_up_s=0")
    ready = simulate_events(built.scored, lambda obs: 50 - obs["active_gpus"], built.settings.eval).timeline["ready"]
    assert ready[0] < 25 < ready[2] and ready[3] == 50  # Starts of 30 s take one to three steps.


def test_a_second_tune_with_other_numbers_builds_no_kernel(cli, monkeypatch, tmp_path):
    built, build = [], cpu._build
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cpu, "_build", lambda text: built.append(text) or build(text))
    keys = ("tune", *SHORT, "device=cpu", "compile=true", "tune.candidates=8", "policies=[static,hpa]")
    first = cli.summary(*keys, *keys_of((2.5, 0.5, 40, 60, 15), 1.0), out="first")
    count = len(built)
    second = cli.summary(*keys, *keys_of((3.1, 0.2, 70, 60, 15), 1.3), out="second")
    assert first["policies"]["hpa_tuned"]["settings"] != second["policies"]["hpa_tuned"]["settings"]
    assert len(built) == count > 0
