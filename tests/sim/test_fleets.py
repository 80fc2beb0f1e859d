import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusim import GpusimError, make_env
from gpusim.common.progress import ignore
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.evaluation.scores import score
from gpusim.sim.state import initial_state, observe
from gpusim.sim.step import step
from tests.fleet_cases import both_simulations, write_jobs
from tests.helpers import problem, static


@pytest.mark.parametrize(("kind", "steps_s"), [("inference", (10, 5)), ("batch", (300, 150))])
def test_agrees_with_the_event_simulation_and_with_half_the_step(kind, steps_s, tmp_path):
    costs = []
    for step_s in steps_s:
        metrics, gpu_hours, waits = both_simulations(kind, step_s, tmp_path)
        assert np.quantile(waits, 0.95) > 2 * step_s  # or the tolerance would let anything through
        assert metrics["gpu_hours"] == pytest.approx(gpu_hours, rel=0.01)
        assert metrics["wait_p95_s"] == pytest.approx(np.quantile(waits, 0.95), rel=0.1, abs=step_s)
        costs.append(metrics["cost"])
    assert costs[0] == pytest.approx(costs[1], rel=0.02)


def test_batch_matches_erlang_c():
    servers, load, duration = 4, 3.0, 3000.0
    queueing = load**servers / math.factorial(servers) * servers / (servers - load)
    wait = (
        queueing / (queueing + sum(load**k / math.factorial(k) for k in range(servers))) * duration / (servers - load)
    )
    built = problem(
        *("env=batch", "workload=poisson", "workload.durations=exponential", f"workload.duration_s={duration}"),
        *(f"env.job_arrival_rate={load / duration}", "env.min_gpus=4", "env.max_gpus=4", "env.cold_start_s=0"),
        *("workload.days=4", "workload.test_days=3", "eval.draws=768"),
    )
    assert score(built.scored, static(servers)).metrics["wait_mean_s"] == pytest.approx(wait, rel=0.05)


def fixed_size_waits(sizes, *overrides):
    built = problem(
        "split=all",
        "env.cold_start_s=0",
        "env.slots_per_gpu=1",
        f"env.max_gpus={max(sizes)}",
        "compile=auto",
        "eval.draws=1",
        "eval.routing=shared",
        *overrides,
    )
    waits = rollout(built.scored, static(torch.tensor(sizes)[:, None]), candidates=len(sizes)).latencies["wait"]
    return torch.stack([*map(waits.quantile, (0.5, 0.95, 0.99)), waits.mean()], 1).numpy() * built.spec.model.step_s


def test_reproduces_the_waits_of_the_azure_trace(traces):
    path = traces / "azure-llm-2023" / "AzureLLMInferenceTrace_conv.csv"
    rates = ("workload.tokens_in_per_s=5000", "workload.tokens_out_per_s=33.3")
    waits = fixed_size_waits([32, 40, 48], "env=inference", "env.step_s=2", f"workload.path={path}", *rates)
    assert waits[:, :3] == pytest.approx(
        np.array([[368.1, 493.0, 512.3], [0.5, 11.9, 15.8], [0, 0.8, 2.6]]), rel=0.1, abs=2
    )


def test_reproduces_the_waits_of_the_itp_trace(traces):
    path = traces / "microsoft-itp" / "cluster04.csv"
    waits = fixed_size_waits([704, 960], "env=batch", "env.step_s=300", f"workload.path={path}", "workload.time_unit=s")
    assert waits == pytest.approx(np.array([[0, 5696, 26_326, 1259], [0, 0, 8767, 203]]), rel=0.1, abs=300)


def sizes_over_time(env, deltas, arrivals):
    seen = [
        env.step(torch.tensor([delta]), arrivals=torch.tensor([jobs]))
        for delta, jobs in zip(deltas, arrivals, strict=True)
    ]
    return [(obs["active_gpus"].item(), obs["ready_gpus"].item(), -reward.item()) for obs, reward, *_ in seen]


UNIT_PRICES = [
    "env.step_s=1",
    "env.gpu_hour_price=3600",
    "env.wait_hour_penalty=0",
    "env.cold_start_s=2",
    "env.cold_start_sigma=0",
    "workload.days=0.01",
]


def test_starting_gpus_are_billed_and_cancelled_newest_first():
    env = make_env(
        "inference",
        1,
        "cpu",
        overrides=[*UNIT_PRICES, "env.initial_gpus=1", "env.min_gpus=0", "env.job_arrival_rate=0"],
    )
    seen = sizes_over_time(env, [2, 3, -2, 0, -9, 500], [0] * 6)
    assert seen == [(3, 1, 3), (6, 1, 6), (4, 3, 4), (4, 4, 4), (0, 0, 0), (256, 0, 256)]


def test_a_running_job_keeps_its_gpus_and_their_bill():
    env = make_env(
        "batch",
        1,
        "cpu",
        overrides=[*UNIT_PRICES, "env.initial_gpus=4", "workload.duration_s=4", "workload.job_gpus=[3]"],
    )
    seen = sizes_over_time(env, [0, -4, 2, -2, 0], [1, 0, 0, 0, 0])
    assert seen == [(4, 4, 4), (0, 0, 3), (2, 2, 3), (0, 0, 3), (0, 0, 0)]


def test_a_wide_job_holds_up_those_behind_it(tmp_path):
    path = write_jobs(tmp_path / "jobs.csv", ([0, 1, 2, 30], [10, 5, 1, 1], [2, 3, 1, 1]))
    built = problem(
        "env=batch", "env.step_s=1", f"workload.path={path}", "split=all", "env.initial_gpus=3", "slo.p95_wait_s=10"
    )
    metrics = score(built.scored, static(3)).metrics  # they start at 0, 10, 15 and 30
    assert (metrics["wait_mean_s"], metrics["wait_p99_s"], metrics["late_share"]) == ((9 + 13) / 4, 13, 0.25)


fleets = st.one_of(
    st.tuples(
        st.just("env=inference"),
        st.sampled_from(["env.job_arrival_rate=0.05", "env.job_arrival_rate=20"]),
        st.sampled_from(["workload.duration_s=2", "workload.duration_s=40"]),
        st.sampled_from(["env.queue_limit=null", "env.queue_limit=30"]),
        st.sampled_from(["env.step_s=15", "env.step_s=6"]),
        st.sampled_from(["eval.routing=random", "eval.routing=shared", "eval.routing=two_choices"]),
        st.sampled_from(["workload.arrival_cv=1", "workload.arrival_cv=3"]),
    ),
    st.tuples(
        st.just("env=batch"),
        st.just("env.job_arrival_rate=0.02"),
        st.just("workload.duration_s=300"),
        st.just("workload.job_gpus=[1,2,5]"),
        st.just("env.step_s=15"),
    ),
).flatmap(
    lambda base: st.tuples(
        *map(
            st.just,
            (
                *base,
                "workload=bursts",
                "workload.every_s=300",
                "workload.lasts_s=100",
                "workload.days=0.03",
                "eval.draws=2",
                "eval.warm_up_s=150",
            ),
        ),
        st.sampled_from(["workload.durations=fixed", "workload.durations=exponential"]),
        st.sampled_from(["env.cold_start_s=0", "env.cold_start_s=40"]),
        st.sampled_from(["env.initial_budget=null", "env.initial_budget=1"]),
        st.sampled_from(["env.min_gpus=0", "env.min_gpus=2"]),
        st.sampled_from(["env.max_gpus=6", "env.max_gpus=64"]),
        st.sampled_from(["env.job_revenue=0", "env.job_revenue=0.01"]),
        st.sampled_from(["env.wait_hour_penalty=0", "env.wait_hour_penalty=0.5"]),
    )
)


@settings(max_examples=20)
@given(fleets, st.integers(0, 99))
def test_jobs_and_money_are_conserved(overrides, seed):
    # A killed request is counted as one job, whatever its work.
    scenario = problem(*overrides, f"seed={seed}", "env.metric_delay_s=0", "env.grace_s=1e9").scored
    model, params, generator = scenario.model, scenario.params, torch.Generator().manual_seed(seed)
    state = initial_state(model, params, (2,), scenario.start)
    brought = left = billed = busy = 0
    for _, block in scenario.blocks():
        for demand in map(block.at, range(len(block.jobs))):
            state, outcome = step(
                model, params, state, torch.randint(-4, 5, (2,), generator=generator, dtype=torch.int32), demand
            )
            served, fleet = outcome.served, model.supply.measure(state.supply)
            brought = brought + (demand.jobs if demand.work is None else demand.work / params.job_work)
            left = left + served.jobs + (0 if served.dropped is None else served.dropped)
            billed, busy = billed + outcome.bill.gpus.double(), busy + state.service.busy_slots
            assert (state.service.busy_slots <= outcome.bill.gpus * model.service.slots + 1e-9).all()
            assert (fleet.ready <= fleet.requested).all()
            assert (state.service.backlog >= 0).all()
    in_flight = getattr(state.service, "in_flight", 0) / params.job_work
    torch.testing.assert_close(
        (left + observe(model, params, state)["queue_size"] + in_flight).double(), brought.double()
    )
    if model.has_budget:
        torch.testing.assert_close(state.budget + billed * params.gpu_price, torch.ones(2).double())
    if "env=batch" in overrides:  # no job is cut short
        jobs, ends = model.service.jobs, (scenario.start.first_request, state.service.next_job)
        for draw in range(2):
            units = torch.arange(*(jobs.units_before(job[draw]) for job in ends))
            assert busy[draw] + state.service.steps_left[:, draw].sum() == jobs.steps_of(units).sum()


MISHAPS = [
    (),
    ("env.grace_s=0",),
    ("env.grace_s=1e9",),
    ("env.replica_mtbf_s=300",),
    ("env.timeout_s=30", "env.retries=1"),
]


@settings(max_examples=25)
@given(fleets, st.sampled_from(MISHAPS))
def test_no_policy_beats_the_hindsight_bound(overrides, mishaps):
    scenario = problem(*overrides, *mishaps * ("env=inference" in overrides)).scored
    model, offered = scenario.model, scenario.offered_work
    bound = np.array(scenario.bounds())
    gains, floors = torch.cartesian_prod(torch.tensor([0, 0.5, 0.9, 1, 1.2]), torch.tensor([0.0, 1, 3])).T[..., None]

    def seer(obs):  # among them: do nothing, fixed sizes, and follow the future exactly
        now = int(obs["time_step"][0, 0])
        ahead = offered[now : now + scenario.spec.cold_start + 1].amax(0) / model.service.slots
        return (gains * ahead).ceil() + floors - obs["active_gpus"]

    returns = rollout(scenario, seer, RETURNS, len(gains)).totals["return"].numpy()
    assert (returns <= bound + 1e-6).all()


def test_the_bound_is_tight_where_the_best_play_is_known():
    # 16 slots are busy for ten steps, then 32: the second GPU is billed for its two-step cold start and no more.
    spec = problem("env=inference", *UNIT_PRICES, "env.wait_hour_penalty=1e6").spec
    offered = np.repeat([16.0, 32.0], 10)
    assert spec.scoring.bounds(spec.model, [spec.nominal], offered[None], offered[None], ignore)[0] == pytest.approx(
        -(10 + 20 + 2)
    )


@pytest.mark.parametrize("kind", ["inference", "batch"])
def test_running_out_of_budget_is_no_saving(kind):
    common = (
        f"env={kind}",
        "workload=poisson",
        "workload.days=0.2",
        "env.max_gpus=10",
        "env.min_gpus=10",
        "workload.duration_s=600",
        f"env.job_arrival_rate={0.3 if kind == 'inference' else 0.012}",
        "env.step_s=60",
        "env.wait_hour_penalty=0.001",
    )
    funded, broke = (
        score(problem(*common, f"env.initial_budget={budget}").scored, static(10)).metrics for budget in ("null", 5)
    )
    assert broke["cost"] < funded["cost"]
    assert broke["return_mean"] < funded["return_mean"]
    assert broke["wait_mean_s"] > funded["wait_mean_s"]
    assert (broke["out_of_budget_share"], funded["out_of_budget_share"]) == (1, 0)
    assert broke["unfinished"] > funded["unfinished"]


def test_drops_are_counted_late_and_charged():
    built = problem(
        "env=inference",
        "workload=poisson",
        "workload.days=0.2",
        "env.max_gpus=10",
        "env.queue_limit=0",
        "eval.routing=shared",
        "slo.p95_wait_s=1000",
    )
    metrics = score(built.scored, static(10)).metrics  # 160 slots for a load of 200
    assert metrics["dropped"] / metrics["arrivals"] == pytest.approx(0.2, abs=0.005)
    assert metrics["late_share"] == pytest.approx(0.2, abs=0.005)
    assert metrics["wait_p95_s"] == pytest.approx(300)
    assert metrics["return_mean"] == pytest.approx(
        -metrics["cost"] - metrics["unserved_cost"] - metrics["dropped"] * 0.5 / 12
    )
    assert metrics["unserved_cost"] > metrics["cost"] * 0.24


def test_a_window_ends_in_a_time_out():
    env = make_env("inference", 3, "cpu", overrides=["env.window_s=30"])
    ends = [
        (done.all().item(), extras["time_outs"].all().item())
        for _, _, done, extras in (env.step(torch.zeros(3)) for _ in range(4))
    ]
    assert ends == [(False, False), (True, True)] * 2


def test_a_job_wider_than_the_fleet_is_refused():
    with pytest.raises(GpusimError, match="needs 8 GPUs"):
        make_env("batch", 1, "cpu", overrides=["env.max_gpus=4"])


@pytest.mark.parametrize("kind", ["inference", "batch"])
def test_compiled_equals_eager(kind, device):
    overrides = ["env.max_steps=12", "env.max_gpus=32", "env.job_arrival_rate=0.05"]
    envs = [make_env(kind, 8, device, overrides=[*overrides, f"compile={mode}"]) for mode in (False, True)]
    for actions in torch.randint(-3, 5, (30, 8), generator=torch.Generator().manual_seed(0)):
        eager, compiled = ((dict(obs), reward, done) for obs, reward, done, _ in (env.step(actions) for env in envs))
        torch.testing.assert_close(compiled, eager, rtol=1e-4, atol=1e-5)
