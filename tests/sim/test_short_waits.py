import math

import numpy as np
import pytest
import torch

from gpusim import make_env
from gpusim.evaluation.scores import score
from tests.fleet_cases import stable_queue, write_jobs
from tests.helpers import problem, static


@pytest.mark.parametrize(
    ("slots", "load", "mean_s", "sigma"),
    [(64, 9 * 6.57 / 64, 6.57, 0.7), (4, 0.7, 2, 0), (4, 0.9, 0.5, None), (16, 0.8, 2, None), (64, 0.95, 2, 0)],
)
def test_the_p95_of_a_stable_queue_matches_an_event_simulation(slots, load, mean_s, sigma, tmp_path):
    logged, drawn, real = stable_queue(
        tmp_path, slots, load, mean_s, sigma, requests=int(40_000 * slots * load / mean_s)
    )
    assert real > 0.5
    assert (logged, drawn) == pytest.approx((real, real), rel=0.15, abs=0.2)


def test_the_tail_follows_erlang_c_where_requests_are_far_shorter_than_a_step():
    slots, load, duration = 8, 6.4, 0.05
    last = load**slots / math.factorial(slots) * slots / (slots - load)
    waits = last / (last + sum(load**k / math.factorial(k) for k in range(slots)))
    p95, p99 = (math.log(waits / share) * duration / (slots - load) for share in (0.05, 0.01))
    built = problem(
        *("env=inference", "workload=poisson", "workload.days=0.05", "workload.durations=exponential"),
        *(f"workload.duration_s={duration}", f"env.job_arrival_rate={load / duration}", f"env.slots_per_gpu={slots}"),
        f"slo.p95_wait_s={p95}",
    )
    metrics = score(built.scored, static(1)).metrics
    assert (metrics["wait_p95_s"], metrics["wait_p99_s"]) == pytest.approx((p95, p99), rel=0.15)
    assert 0.05 < metrics["late_share"] < 0.07


def test_evenly_spaced_requests_do_not_wait_and_clumped_ones_do(tmp_path):
    def mean_wait(times):
        path = write_jobs(tmp_path / "jobs.csv", (times, np.full(len(times), 0.5), np.ones(len(times))))
        built = problem("env=inference", f"workload.path={path}", "split=all", "env.initial_gpus=1")
        return score(built.scored, static(1)).metrics["wait_mean_s"]

    even = np.arange(14_400) / 24  # 12 of 16 slots
    assert mean_wait(even) < 1e-3 and mean_wait(even // 15 * 15) > 1


def test_the_reward_charges_the_waits_that_are_reported():
    overrides = ["workload=poisson", "workload.days=0.1", "env.job_arrival_rate=7", "env.wait_hour_penalty=3600"]
    metrics = score(problem("env=inference", *overrides).scored, static(1)).metrics
    waited_s = -metrics["return_mean"] - metrics["cost"] - metrics["unserved_cost"]
    assert waited_s / metrics["arrivals"] == pytest.approx(metrics["wait_mean_s"], rel=0.1)
    env = make_env("inference", 1, "cpu", overrides=[*overrides, "env.initial_gpus=1", "env.metric_delay_s=0"])
    busy, idle = (env.step(torch.zeros(1), arrivals=torch.tensor([count]))[0] for count in (100, 0))
    for _ in range(5):
        idle = env.step(torch.zeros(1), arrivals=torch.zeros(1))[0]
    assert busy["queue_size"] == 0 < busy["waiting_slots"] and idle["waiting_slots"] == 0
