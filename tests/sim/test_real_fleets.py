"""Routing, bursts, varied starts, grace, timeouts, failures and sampled gauges, in both models."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gpusim.evaluation.events import segment, simulate_events
from gpusim.evaluation.scores import score, score_all
from gpusim.policy.rule import as_rule
from gpusim.runtime.trees import map_tensors
from gpusim.sim.engines import DROPPED
from gpusim.sim.routing import Picks, Queues, route
from gpusim.sim.shocks import failure_luck, gauge_noise, mixed, start_luck
from gpusim.sim.state import initial_state
from gpusim.sim.step import step
from gpusim.workloads.bursts import draw_counts
from tests.event_simulation import routed_fleet
from tests.fleet_cases import both_models, routed_queue, write_jobs
from tests.helpers import policy_named, problem, static

STEP_S = 15


def follow(sizes):
    schedule = torch.as_tensor(sizes)
    return lambda obs: schedule[obs["time_step"].clamp_max(len(sizes) - 1)] - obs["active_gpus"]


def steady(*overrides):
    return problem("env=inference", "workload=poisson", "split=all", "compile=true", "eval.draws=1", *overrides)


@pytest.fixture
def swinging(tmp_path):
    """A fleet that grows under a backlog, and shrinks under load -> a function of its keys, its jobs and its sizes."""
    rng = np.random.default_rng(0)
    times = np.sort(rng.uniform(0, 1200, 2400)).round(4)
    jobs = times - times[0], rng.exponential(8, len(times)).round(4), np.ones(len(times), int)
    sizes, path = np.repeat([3, 7, 4, 8, 2, 6, 5, 9], 10), write_jobs(tmp_path / "jobs.csv", jobs)
    fleet = ("env=inference", f"workload.path={path}", "env.slots_per_gpu=4", "env.cold_start_s=0", "split=all")
    return lambda *keys: problem(*fleet, "env.initial_gpus=3", "eval.draws=1", *keys), jobs, sizes


@pytest.mark.parametrize(
    "keys",
    [
        {"grace_s": 1e9},
        {"grace_s": 10},
        {"grace_s": 1e9, "timeout_s": 25},
        {"grace_s": 1e9, "timeout_s": 20, "retries": 2},
    ],
)
def test_each_request_fares_as_in_simpy(swinging, keys, monkeypatch):
    make, (times, durations, _), sizes = swinging
    monkeypatch.setattr(segment, "BATCH_REQUESTS", 300)  # Requests are carried from batch to batch.
    built = make("eval.routing=round_robin", *(f"env.{key}={value}" for key, value in keys.items()))
    run = segment.simulate_segment(built.scored, as_rule(follow(sizes)), built.settings.eval, range(len(sizes)))
    waits, gpu_seconds = routed_fleet(list(zip(times, durations, strict=True)), sizes, STEP_S, 4, "round_robin", **keys)
    own = run.waited["wait"].wait
    assert np.isnan(waits).any() == (keys != {"grace_s": 1e9})
    assert np.where(own == DROPPED, np.nan, own * STEP_S) == pytest.approx(waits[waits != 0], abs=1e-3, nan_ok=True)
    assert run.by_step["billed_gpus"].sum() * STEP_S == pytest.approx(gpu_seconds)
    assert run.by_step["queue"].min() == 0
    assert run.by_step["work"].sum() * STEP_S == pytest.approx(durations[~np.isnan(waits)].sum(), rel=0.02)


@pytest.mark.parametrize("routing", ["random", "two_choices", "least_busy"])
def test_a_backlog_stays_on_its_replica_in_both_models(swinging, routing):
    make, (times, durations, _), sizes = swinging
    runs = [
        routed_fleet(list(zip(times, durations, strict=True)), sizes, STEP_S, 4, routing, seed=n)[0] for n in range(3)
    ]
    fluid, events = both_models(make(f"eval.routing={routing}", "env.grace_s=1e9"), follow(sizes))
    assert events["wait_mean_s"] == pytest.approx(np.mean(runs), rel=0.15)
    assert fluid["wait_mean_s"] == pytest.approx(np.mean(runs), rel=0.25)


def test_new_replicas_do_not_help_with_an_old_backlog():
    """Two replicas hold 60 each. With four, each gets 5 a step and can do 10, so the old ones lose 5 a step."""
    number, ahead = lambda value: torch.tensor(float(value), dtype=torch.float64), []
    backlog, queues = number(120), Queues(number(2), number(0.25))
    for _ in range(8):
        backlog, queues, depth = route(Picks(number(1), number(0)), queues, backlog, number(20), number(4), number(10))
        ahead.append(float(depth))
    assert float(backlog) == pytest.approx(120 - 8 * 10)
    assert ahead == pytest.approx([0, 50, 0, 40, 0, 30, 0, 20])  # Half of the arrivals meet the backlog.


@given(
    st.floats(0, 1e4),
    st.floats(0, 1e3),
    st.integers(0, 9),
    st.integers(0, 9),
    st.sampled_from([(1, 0), (0, 1), (0, 0)]),
)
def test_a_router_does_no_more_work_than_one_queue(backlog, arriving, holders, more, picks):
    backlog, arriving, holders, ready, *picks = torch.tensor(
        [backlog, arriving, holders, holders + more, *picks]
    ).double()
    left, queues, ahead = route(Picks(*picks), Queues.even(holders), backlog, arriving, ready, torch.tensor(16.0))
    assert max(0, backlog + arriving - 16 * ready) - 1e-3 <= left <= backlog + arriving + 1e-3
    assert 0 <= queues.holders <= ready
    assert 0 <= ahead <= left + 1e-3


@pytest.mark.parametrize(
    ("routing", "replicas", "slots", "cv"),
    [
        ("shared", 3, 4, 3),
        ("random", 10, 8, 1),
        ("random", 2, 16, 2),
        ("round_robin", 6, 4, 2),
        ("two_choices", 5, 4, 1),
        ("least_busy", 3, 4, 2),
    ],
)
def test_a_fixed_fleet_waits_as_a_plain_simulation_does(routing, replicas, slots, cv):
    fluid, events, plain = routed_queue(routing, replicas, slots, 0.75, cv, 4, "exponential", 150_000)
    assert events == pytest.approx(plain, rel=0.1)
    assert fluid == pytest.approx(plain, rel=0.25)


@pytest.mark.parametrize("cv", [0.5, 2, 4])
def test_drawn_requests_have_the_cv_that_was_asked_for(cv):
    span = steady("workload.days=0.5", "env.job_arrival_rate=10", f"workload.arrival_cv={cv}").scored
    counts = span.first_draw_counts
    times = span.scoring.requests.behind(counts, 0, None, np.random.default_rng(0)).times
    assert np.array_equal(np.bincount(times.astype(int), minlength=len(counts)), counts)
    assert stats.variation(np.diff(times)) == pytest.approx(cv, rel=0.06)
    assert counts.var() / counts.mean() == pytest.approx(cv**2, rel=0.1)


def test_bursty_counts_have_the_skew_of_a_renewal_process():
    real = np.bincount(np.random.default_rng(0).gamma(1 / 9, 9 / 60, 3_000_000).cumsum().astype(int))[:-1]
    mean = torch.full((50_000,), 60.0, dtype=torch.float64)
    drawn = draw_counts(mean, torch.full_like(mean, 9), torch.Generator().manual_seed(0)).numpy()
    assert np.quantile(drawn, [0.01, 0.5, 0.99]) == pytest.approx(np.quantile(real, [0.01, 0.5, 0.99]), abs=3)


def test_a_file_of_rates_is_bursty_unless_it_is_said_not_to_be(tmp_path):
    (path := tmp_path / "rates.csv").write_text("time_s,rate\n" + "".join(f"{600 * row},20\n" for row in range(72)))
    for keys, dispersion in (((), 1.9**2), (("workload.arrival_cv=1",), 1)):
        built = problem("env=inference", f"workload.path={path}", "workload.duration_s=2", "split=all", *keys)
        assert built.scored.arrivals.jobs.double().var() / 300 == pytest.approx(dispersion, rel=0.05)
        assert any("arrival_cv" in note for note in built.spec.notes) == (not keys)


@pytest.mark.parametrize(
    ("ordered", "sigma", "nodes"), [(1, 0.2, ()), (200, 0.2, ()), (3, 0.6, ("env.node_idle_s=30",))]
)
def test_starts_are_lognormal_around_the_cold_start(ordered, sigma, nodes):
    env = problem(
        "env=inference",
        "workload.days=0.2",
        "env.num_envs=1500",
        "env.initial_gpus=1",
        f"env.cold_start_sigma={sigma}",
        *nodes,
    ).make_env()
    ready = [env.step(torch.full((1500,), ordered * (index == 0)))[0]["ready_gpus"] for index in range(55)]
    share = (torch.stack(ready).double().mean(1).numpy() - 1) / ordered
    assert (1 - share).sum() * STEP_S == pytest.approx(180, rel=0.02)
    lognormal = stats.lognorm(sigma, scale=180 * np.exp(-(sigma**2) / 2))
    assert share == pytest.approx(lognormal.cdf((np.arange(55) + 0.5) * STEP_S), abs=0.04)


def test_shocks_are_uniform_and_unrelated():
    shocks = mixed(torch.arange(2**29, 2**29 + 100_000, dtype=torch.int32))
    assert stats.kstest(failure_luck(shocks), "uniform").pvalue > 0.01
    assert stats.kstest(gauge_noise(shocks), "norm").statistic < 0.02
    columns = torch.stack([start_luck(shocks), start_luck(shocks.roll(1)), gauge_noise(shocks), failure_luck(shocks)])
    assert np.corrcoef(columns) == pytest.approx(np.eye(4), abs=0.015)


@pytest.mark.parametrize("routing", ["shared", "random"])
def test_a_failure_drops_the_running_requests_and_costs_a_start(routing):
    built = steady(
        "workload.days=2",
        "env.job_arrival_rate=1",
        "workload.duration_s=20",
        "env.replica_mtbf_s=1800",
        "env.initial_gpus=8",
        f"eval.routing={routing}",
    )
    fluid, events = both_models(built, static(8))
    ready = simulate_events(built.scored, static(8), built.settings.eval).timeline["ready"]
    assert ready.mean() == pytest.approx(8 * 1800 / (1800 + 180), rel=0.01)
    assert fluid["gpu_hours"] == pytest.approx(8 * 48)
    for metrics in (fluid, events):  # A request runs for 20 s, and so meets a failure with a chance of 20 in 1,800.
        assert metrics["dropped"] / metrics["arrivals"] == pytest.approx(20 / 1800, rel=0.1)


@pytest.mark.parametrize("routing", ["shared", "random"])
def test_the_grace_period_drops_the_requests_that_outlast_it(routing):
    """Each release halves 200 replicas that run 1,200 requests of 240 s. Seven in eight have over 30 s left."""
    keys = (
        "workload.days=0.05",
        "env.job_arrival_rate=5",
        "workload.duration_s=240",
        "env.cold_start_s=0",
        "compile=false",
    )
    sizes = np.tile(np.repeat([200, 100], 48), 3)
    for metrics in both_models(steady(*keys, f"eval.routing={routing}", "env.initial_gpus=200"), follow(sizes)):
        assert metrics["dropped"] == pytest.approx(3 * 600 * 7 / 8, rel=0.1)
        assert metrics["gpu_hours"] == pytest.approx((sizes.sum() * STEP_S + 3 * 100 * 30) / 3600, rel=0.005)


@pytest.mark.parametrize("routing", ["shared", "random"])
def test_clients_cancel_what_outlasts_their_timeout(routing):
    keys = ("workload.days=0.2", "env.job_arrival_rate=2", "workload.duration_s=10", "workload.durations=exponential")
    idle = steady(*keys, "env.timeout_s=20", "env.retries=1", f"eval.routing={routing}", "env.initial_gpus=8")
    for metrics in both_models(idle, static(8)):
        assert metrics["dropped"] / metrics["arrivals"] == pytest.approx(np.exp(-2), rel=0.05)
    # At twice the capacity, every request of one length is cancelled while it runs.
    overloaded = steady(
        *keys[:2],
        "workload.duration_s=16",
        "env.timeout_s=60",
        "env.retries=1",
        f"eval.routing={routing}",
        "env.initial_gpus=1",
    )
    for metrics in both_models(overloaded, static(1)):
        assert metrics["dropped"] / metrics["arrivals"] > 0.98


def test_a_sampled_gauge_varies_as_the_occupancy_of_a_queue_without_waits():
    """That occupancy is Poisson, whatever the durations."""
    built = steady("workload.days=0.1", "env.job_arrival_rate=20", "env.initial_gpus=20", "compile=false")
    seen = []

    def watch(obs):
        seen.append(float(obs["busy_slots"]))
        return torch.zeros_like(obs["active_gpus"])

    for run in (score, lambda span, policy: simulate_events(span, policy, built.settings.eval)):
        seen.clear()
        run(built.scored, watch)
        assert (np.mean(seen[:570]), np.var(seen[:570])) == pytest.approx((40, 40), rel=0.15)


@pytest.mark.parametrize("keys", [(), ("workload.arrival_cv=3", "eval.routing=two_choices")])
def test_the_two_models_agree_on_an_autoscaled_fleet(keys):
    fleet = ("workload.days=1", "env.job_arrival_rate=8", "workload.duration_s=8", "env.slots_per_gpu=8")
    built = steady("workload=bursts", *fleet, *keys)
    fluid, events = both_models(built, policy_named(built, "hpa"))
    assert fluid["cost"] == pytest.approx(events["cost"], rel=0.03)
    assert fluid["wait_p99_s"] == pytest.approx(events["wait_p99_s"], rel=0.25)


def paused(*keys):
    """Six replicas serve 3 requests a second, except in steps 10 to 21 of 72."""
    fleet = ("env.min_gpus=0", "env.initial_gpus=6", "env.cold_start_s=0", "env.slots_per_gpu=8", "compile=false")
    built = steady(f"workload.days={72 * STEP_S / 86_400}", "env.job_arrival_rate=3", *fleet, *keys)
    return both_models(built, follow(np.repeat([6, 0, 6], [10, 12, 50])))


def test_replicas_that_start_together_share_the_backlog_of_an_outage():
    fluid, events = paused("workload.duration_s=8")
    assert events["wait_p95_s"] > 100
    assert fluid["wait_p95_s"] == pytest.approx(events["wait_p95_s"], rel=0.1)


def test_clients_give_up_in_an_outage_after_their_last_try():
    """Those who come in the first 120 of the 180 s have run out of tries when it ends."""
    for metrics in paused("workload.duration_s=0.5", "env.timeout_s=30", "env.retries=1"):
        assert metrics["dropped"] == pytest.approx(3 * 120, rel=0.15)


def test_a_full_replica_refuses_requests_as_erlang_b_says():
    keys = ("env.job_arrival_rate=6", "env.slots_per_gpu=4", "env.initial_gpus=6", "env.queue_limit=0")
    for metrics in both_models(steady("workload.days=0.015", "compile=false", *keys), static(6)):
        refused = stats.poisson.pmf(4, 2) / stats.poisson.cdf(4, 2)
        assert metrics["dropped"] / metrics["arrivals"] == pytest.approx(refused, rel=0.2)


def test_releasing_a_replica_does_not_spare_its_queue_the_penalty():
    """One replica is swamped, and is then replaced. The penalty is 1 a second."""
    keys = ("workload.days=0.005", "env.job_arrival_rate=24", "env.min_gpus=0", "env.initial_gpus=1", "env.grace_s=1e9")
    built = steady(*keys, "env.cold_start_s=0", "env.wait_hour_penalty=3600", "compile=false")
    fluid, events = both_models(built, follow([1] * 10 + [0, 20]))
    assert fluid["return_mean"] == pytest.approx(events["return_mean"], rel=0.15)


@pytest.mark.parametrize("keys", [(), ("env.timeout_s=20", "env.retries=1", "env.replica_mtbf_s=100")])
def test_gradients_stay_moderate_with_one_replica_or_none(keys):
    built = steady("workload.days=0.01", "env.cold_start_s=30", "env.min_gpus=0", "env.job_arrival_rate=10", *keys)
    span, generator = built.scored, torch.Generator().manual_seed(0)
    state = initial_state(span.model, span.params, (32,), span.start)
    state = state._replace(supply=map_tensors(torch.Tensor.float, state.supply))
    sizes = torch.randint(-3, 5, (8, 32), generator=generator).clamp_min(0).repeat_interleave(3, 0).float()
    for index, size in enumerate(sizes.requires_grad_()):
        state, _ = step(span.model, span.params, state, size - state.supply.active_gpus, span.arrivals.at(index))
    (gradient,) = torch.autograd.grad(state.total_reward.sum(), sizes)
    assert 0 < gradient.abs().max() < 10 * state.total_reward.abs().max()


def test_a_sampled_segment_has_the_starts_and_failures_of_the_whole_run():
    keys = ("workload.days=0.015", "env.job_arrival_rate=1", "env.replica_mtbf_s=600", "env.cold_start_s=45")
    built = steady(*keys, "compile=false")
    whole = score_all(built.scored, [(static(9), 1)])[0].timeline["ready"]
    part = segment.simulate_segment(built.scored, static(9), built.settings.eval, range(30, len(whole)), gpus=9)
    assert len(set(whole[-25:].tolist())) > 1
    assert part.by_step["ready"][-10:].tolist() == whole[-10:].tolist()
