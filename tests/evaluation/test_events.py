import dataclasses
import heapq

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusim import GpusimError, make_env
from gpusim.autoscalers.catalogue import build, resolve
from gpusim.evaluation.events import segment, simulate_events
from gpusim.evaluation.scores import score_all
from gpusim.runtime.stepper import Stepper
from gpusim.settings.rules import HpaSettings, KpaSettings, PredictiveSettings
from tests.event_simulation import simulate
from tests.fleet_cases import both_simulations, random_jobs, write_jobs
from tests.helpers import IDEAL, problem, static


def by_events(built, policy, **keys):
    return simulate_events(built.scored, policy, dataclasses.replace(built.settings.eval, **keys))


def default_rule(built, rule):
    return build([resolve(rule, built.spec)], built.spec)


def logged(folder, times, durations, *overrides):
    path = write_jobs(folder / "jobs.csv", (times, durations, np.ones(len(times))))
    return problem("env=inference", f"workload.path={path}", "split=all", "workload.test_days=0", *overrides)


@pytest.mark.parametrize(("kind", "step_s"), [("inference", 15), ("batch", 300)])
def test_it_matches_an_independent_simulation_under_a_changing_fleet(kind, step_s, tmp_path):
    metrics, gpu_hours, waits = both_simulations(kind, step_s, tmp_path, by_events=True)
    assert metrics["gpu_hours"] == pytest.approx(gpu_hours, rel=0.005)
    found = [metrics[f"wait_{name}_s"] for name in ("mean", "p95", "p99")]
    assert found == pytest.approx([waits.mean(), *np.quantile(waits, [0.95, 0.99])], rel=0.02)


@pytest.mark.parametrize("delay_s", [0, 30])
def test_the_loop_is_closed_on_measurements_of_the_given_age(delay_s, tmp_path):
    """A fleet that only grows releases nothing, so both simulations are exact."""
    times, durations, gpus = (each[:3000] for each in random_jobs("inference", 1))
    fleet = ("env.slots_per_gpu=2", "env.cold_start_s=30", "env.initial_gpus=1", f"env.metric_delay_s={delay_s}")
    built, seen = logged(tmp_path, times, durations, *IDEAL, *fleet), [0] * (delay_s // 15)

    def scalar(now, active, ready, load):
        seen.append(load["waiting"])
        return active + 3 * (seen[-1 - delay_s // 15] > 20)

    metrics = by_events(built, lambda obs: 3 * (obs["queue_size"] > 20)).metrics
    jobs = list(zip(times, durations, gpus, strict=True))
    gpu_hours, waits = simulate("inference", jobs, [1] * built.scored.steps, 15, 30, 2, scalar)
    assert (metrics["gpu_hours"], metrics["wait_mean_s"]) == pytest.approx((gpu_hours, waits.mean()), rel=1e-5)


@pytest.mark.parametrize("kind", ["inference", "batch"])
def test_an_env_reports_old_metrics_and_its_own_size_at_once(kind):
    step_s = {"inference": 15, "batch": 300}[kind]
    keys = ["env.gauges=sample"] * (kind == "inference")
    fresh, late = (make_env(kind, 2, "cpu", 0, [*keys, f"env.metric_delay_s={age}"]) for age in (0, 1.5 * step_s))
    steps = [[env.step(torch.tensor([1, -1]))[:2] for _ in range(8)] for env in (fresh, late)]
    for (before, _), (now, reward), (seen, same_reward) in zip(steps[0], steps[0][2:], steps[1][2:], strict=False):
        assert all(torch.equal(seen[key], before[key]) for key in ("incoming_jobs", "waiting_slots", "busy_slots"))
        assert torch.equal(seen["active_gpus"], now["active_gpus"]) and torch.equal(reward, same_reward)


def scalar_waits(times, durations, queues, slots, limit):
    """Each request joins the queue that holds the fewest. None: it was dropped."""
    free_at, held, waits = [[0.0] * slots for _ in range(queues)], [[] for _ in range(queues)], []
    for now, duration in zip(times, durations, strict=True):
        chosen = min(range(queues), key=lambda queue: sum(end > now for _, end in held[queue]))
        start = max(now, free_at[chosen][0])
        if start > now and limit is not None and sum(begin > now for each in held for begin, _ in each) >= limit:
            waits.append(None)
            continue
        heapq.heapreplace(free_at[chosen], start + duration)
        held[chosen].append((start, start + duration))
        waits.append(start - now)
    return waits


@settings(max_examples=20)
@given(st.integers(0, 99), st.integers(1, 3), st.integers(1, 3), st.sampled_from([None, 0, 4]), st.booleans())
def test_a_fixed_fleet_matches_a_scalar_queue(tmp_path, monkeypatch, seed, gpus, slots, limit, is_shared):
    monkeypatch.setattr(segment, "BATCH_REQUESTS", 7)  # so that queues outlast a batch
    rng = np.random.default_rng(seed)
    times, durations = np.append(0, rng.exponential(2, 99).cumsum()).round(4), rng.exponential(9, 100).round(4)
    fleet = (
        f"env.slots_per_gpu={slots}",
        f"env.initial_gpus={gpus}",
        f"env.queue_limit={limit}".replace("None", "null"),
        f"eval.routing={'shared' if is_shared else 'least_busy'}",
    )
    built = logged(tmp_path, times, durations, *fleet, "slo.p99_wait_s=3", "slo.every_s=60", "slo.miss_share=0.5")
    metrics = by_events(built, static(gpus)).metrics

    waits = scalar_waits(times, durations, *((1, gpus * slots) if is_shared else (gpus, slots)), limit)
    assert metrics["dropped"] == waits.count(None)
    waits = np.array([300 if wait is None else wait for wait in waits])  # also those that start after the last step
    assert metrics["wait_mean_s"] == pytest.approx(waits.mean(), rel=1e-5, abs=1e-6)
    assert metrics["wait_p95_s"] == pytest.approx(np.quantile(waits, 0.95, method="inverted_cdf"), rel=1e-5, abs=1e-6)
    assert metrics["late_share"] == (waits > 3).mean()
    missed = [(waits[times // 60 == window] > 3).mean() > 0.01 for window in np.unique(times // 60)]
    assert (metrics["windows_missed"], metrics["windows"]) == (sum(missed), len(missed))
    assert metrics["meets_objective"] == (np.mean(missed) <= 0.5)


def test_random_routing_gives_each_replica_an_mm1_queue():
    load = ("workload=poisson", "workload.days=0.1", "workload.durations=exponential", "workload.duration_s=0.1")
    built = problem("env=inference", *load, "env.job_arrival_rate=60", "env.slots_per_gpu=1", "env.initial_gpus=10")
    metrics = by_events(built, static(10)).metrics
    assert (metrics["wait_mean_s"], metrics["wait_p95_s"]) == pytest.approx((0.15, 0.25 * np.log(12)), rel=0.05)


def test_a_released_replica_works_through_its_own_queue_and_is_billed_for_it(tmp_path):
    fleet = ("env.slots_per_gpu=1", "env.initial_gpus=2", "eval.routing=least_busy", "env.grace_s=60")
    built = logged(tmp_path, [0, 1, 2, 3, 4, 119], [40, 20, 40, 30, 1, 1], *fleet)
    metrics = by_events(built, lambda obs: -(obs["time_step"] > 0).int()).metrics
    assert metrics["gpu_hours"] * 3600 == pytest.approx(120 + 51)  # the second ran 1 to 21, and 21 to 51
    assert metrics["wait_mean_s"] == pytest.approx((38 + 18 + 76) / 6)


@pytest.mark.parametrize("rule", [HpaSettings(), PredictiveSettings(), KpaSettings()], ids=["hpa", "predictive", "kpa"])
def test_a_compiled_controller_gives_the_eager_metrics(rule, device, monkeypatch):
    load = ("env=inference", "workload=bursts", "workload.every_s=600", "workload.days=0.06", "env.metric_delay_s=20")
    eager = problem(*load, "eval.warm_up_s=300", f"device={device}")
    expected = by_events(eager, default_rule(eager, rule)).metrics
    monkeypatch.setattr(Stepper, "_bind_python", None)
    built = problem(*load, "eval.warm_up_s=300", f"device={device}", "compile=true")
    assert by_events(built, default_rule(built, rule)).metrics == expected
    assert expected["scaling_actions"] > 2


def test_a_sample_of_hours_estimates_the_whole():
    built = problem(
        *("env=inference", "workload=bursts", "workload.days=4", "workload.test_days=3", "env.job_arrival_rate=20"),
        *("slo.p95_wait_s=5", "eval.draws=1", "compile=true"),
    )
    policy = default_rule(built, HpaSettings())
    whole, part = (by_events(built, policy, replay_requests=limit).metrics for limit in (10**8, 2_000_000))
    assert whole["replayed_share"] == 1 and part["replayed_share"] < 0.4
    for name, tolerance in {"cost": 0.03, "late_share": 0.15, "wait_p99_s": 0.15, "worst_hour_wait_s": 0.2}.items():
        assert part[name] == pytest.approx(whole[name], rel=tolerance), name
    assert abs(part["hours_missed"] - whole["hours_missed"]) <= 0.25 * whole["hours_missed"]
    fluid = score_all(built.scored, [(policy, 1)])[0].metrics
    for name in ("cost", "late_share", "hours_missed", "worst_hour_wait_s"):
        assert fluid[name] == pytest.approx(whole[name], rel=0.15), name


def test_a_queue_that_never_clears_is_not_sampled(cli):
    load = ("env=inference", "workload=poisson", "workload.days=2", "env.step_s=60", "rules.static.gpus=1")
    summary = cli.summary("compare", *load, "slo.p95_wait_s=5", "eval.replay_requests=1000", "policies=[static]")
    assert summary["policies"]["static"]["replay"] is None
    assert "no event simulation" in summary["warnings"][-1] and summary["verdict"][0].startswith("No policy has")


def test_a_failing_policy_is_reported(tmp_path):
    built = logged(tmp_path, [0, 100], [1, 1])
    with pytest.raises(GpusimError, match="NaN"):
        by_events(built, lambda obs: torch.where(obs["time_step"] > 2, torch.nan, 0.0))
    with pytest.raises(ZeroDivisionError):
        by_events(built, lambda obs: obs["active_gpus"] * (0 / (int(obs["time_step"]) - 3)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("env=easy", "eval.replay=true"), "has no event simulation"),
        (("env=batch", "eval.routing=random"), "share one queue"),
        (("env=easy", "env.metric_delay_s=3"), "fleets only"),
        (("env=inference", "slo.every_s=3600"), "needs a limit"),
        (("env=inference", "slo.p99_wait_s=1", "slo.miss_share=0.1"), "add slo.every_s"),
        (("env=inference", "slo.p99_wait_s=1", "slo.every_s=1"), "shorter than a step"),
    ],
)
def test_settings_that_do_not_apply_are_refused(cli, overrides, message):
    assert message in cli.error("compare", *overrides)
