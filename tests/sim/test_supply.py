"""Reservations, spot and nodes: cases worked by hand, conservation, and an independent event simulation."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpusim
from gpusim.autoscalers.catalogue import build, resolve
from gpusim.evaluation.events import segment, simulate_events
from gpusim.evaluation.scores import score, score_all
from gpusim.settings.env import SpotTraceSettings
from gpusim.settings.rules import HpaSettings
from gpusim.sim.state import initial_state, measure
from gpusim.sim.step import step
from gpusim.traces.readers.spot import read_spot_trace
from tests.helpers import IDEAL, problem, static
from tests.supply_simulation import Cloud

PRICES = ("env.reserved_hour_price=1.5", "env.spot_hour_price=0.8")
WHOLE = ("split=all", "workload.test_days=0", "eval.draws=1")
ALL = ("env.reserved_gpus=6", "env.spot_share=0.6", "env.spot_fallback=true", "env.spot_notice_s=300")
ALL += ("env.gpus_per_node=4", "env.node_start_s=60", "env.node_idle_s=300", *PRICES)
LOADS = {
    "inference": ("workload.days=0.05", "workload.durations=lognormal", "env.max_gpus=48"),
    "llm": ("workload.days=0.025", "env.job_arrival_rate=40", "env.profile=llama-70b-fp8-2xh100", "env.max_gpus=48"),
    "batch": ("workload.days=1", "env.max_gpus=48"),
}


def spot_file(folder, rows):
    (path := Path(folder, "spot.csv")).write_text("time_s,gpus\n" + "".join(f"{time},{gpus}\n" for time, gpus in rows))
    return f"env.spot_trace.path={path}"


def stormy(seconds, seed=0):
    rng = np.random.default_rng(seed)
    return [
        (0, 32),
        *zip(np.sort(rng.integers(1, seconds, 12)), rng.choice([0, 4, 9, 32], 12), strict=True),
        (10**6, 32),
    ]


def followed(sizes, *overrides):
    """-> the ready replicas and the billed GPUs in each step, with no load."""
    quiet = ("env=inference", "workload.days=0.1", "env.job_arrival_rate=0", "env.min_gpus=0", "env.step_s=10")
    span = problem(*quiet, *WHOLE, *IDEAL, "env.initial_gpus=0", "env.cold_start_s=20", *PRICES, *overrides).scored
    state, rows = initial_state(span.model, span.params, (1,), span.start), []
    for index, size in enumerate(sizes):
        state, outcome = step(span.model, span.params, state, size - state.supply.active_gpus, span.arrivals.at(index))
        rows.append(
            (
                measure(span.model, span.params, state)["ready_gpus"].item(),
                outcome.bill.gpus.item() * span.model.supply.replica_gpus,
            )
        )
    return tuple(map(list, zip(*rows, strict=True)))


def test_a_replica_waits_for_its_node_and_a_node_stays_for_the_idle_time():
    nodes = ("env.gpus_per_node=8", "env.node_start_s=30", "env.node_idle_s=40", "env.gpus_per_replica=3")
    ready, billed = followed([1] * 6 + [2] * 3 + [3] + [0] * 2 + [1] * 3 + [0] * 5, *nodes)
    assert ready == [0, 0, 0, 0, 0, 1, 1, 1, 2, 2, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0]
    assert billed == [8] * 9 + [16] * 5 + [8] * 5 + [0]


@pytest.mark.parametrize(
    ("keys", "ready", "billed"),
    [
        ([], [4, 4, 4, 1, 1, 1, 1, 1, 4, 4], [4, 4, 4, 1, 1, 1, 4, 4, 4, 4]),
        (["env.spot_fallback=true"], [4, 4, 4, 1, 1, 4, 4, 4, 4, 4], [4, 4, 4, 4, 4, 4, 7, 7, 4, 4]),
        (["env.spot_fallback=true", "env.spot_notice_s=20"], [4] * 10, [4, 7, 7, 4, 4, 4, 7, 7, 4, 4]),
        (["env.reserved_gpus=3"], [4] * 10, [4] * 10),
    ],
)
def test_spot_is_lost_covered_and_taken_back(tmp_path, keys, ready, billed):
    trace = spot_file(tmp_path, [(0, 9), (30, 1), (60, 9), (900, 9)])
    assert followed([4] * 10, trace, "env.spot_share=1", "env.initial_gpus=4", *keys) == (ready, billed)


def test_a_lost_job_starts_again_with_all_its_gpus_and_that_work_is_billed(tmp_path):
    (log := tmp_path / "jobs.csv").write_text("time_s,duration_s,gpus\n0,3000,2\n0,1500,4\n5900,300,1\n")
    keys = (spot_file(tmp_path, [(0, 8), (900, 5), (1500, 8), (10**5, 8)]), "env.spot_share=1", *PRICES)
    built = problem("env=batch", f"workload.path={log}", *WHOLE, *keys, "env.cold_start_s=0", "env.max_gpus=8")

    def needed(obs):
        return torch.where(obs["time_step"] == 0, 6, obs["busy_slots"] + obs["waiting_slots"]) - obs["active_gpus"]

    for result in (
        score_all(built.scored, [(needed, 1)])[0],
        simulate_events(built.scored, needed, built.settings.eval),
    ):
        assert result.timeline["queue"][:7].tolist() == [0, 0, 0, 1, 1, 0, 0]
        assert result.metrics["preemptions"] == 1
        busy_hours = result.metrics["spot_gpu_hours"] * result.metrics["utilisation"]
        assert round(busy_hours * 3600) == 2 * 3000 + 4 * 1500
        assert result.metrics["wait_p99_s"] == pytest.approx(1500)
        assert result.metrics["spot_gpu_hours"] * 3600 >= 6 * 900 + 5 * 600 + 6 * 1500


@pytest.fixture(scope="module", params=LOADS)
def everything(request, tmp_path_factory):
    trace = spot_file(tmp_path_factory.mktemp("spot"), stormy(86_400 if request.param == "batch" else 1200))
    return problem(f"env={request.param}", *LOADS[request.param], *WHOLE, *ALL, trace, "env.min_gpus=0")


@settings(max_examples=4)  # Each example has 16 fleets.
@given(st.integers(0, 2**32))
def test_money_and_gpus_are_conserved(everything, seed):
    span, rng = everything.scored, np.random.default_rng(seed)
    model, params, hours = span.model, span.params, span.model.step_s / 3600
    state, spent = initial_state(model, params, (16,), span.start), 0
    for index in range(80):
        delta = torch.as_tensor(rng.integers(-12, 14, 16) * (rng.random(16) < 0.3)).int()
        held, before = model.service.held_gpus(state.service), model.supply.measure(state.supply)
        state, (_, served, bill) = step(model, params, state, delta, span.arrivals.at(index))
        fleet, bought = model.supply.measure(state.supply), bill.purchases
        torch.testing.assert_close(
            bill.cost, (bought.reserved * 1.5 + bought.spot * 0.8 + bought.on_demand * 2.5) * hours
        )
        torch.testing.assert_close(
            bill.gpus * model.supply.replica_gpus, bought.reserved + bought.spot + bought.on_demand
        )
        assert (bought.reserved == 6).all() and ((bought.on_demand == 0) | (bought.reserved_in_use == 6)).all()
        assert (fleet.ready <= fleet.requested).all() and (
            fleet.usable * model.supply.replica_gpus <= bought.in_use
        ).all()
        assert (bought.spot <= model.supply.market.most_gpus[index]).all()
        assert (fleet.lost <= before.usable).all()
        if held is not None:  # only a loss stops a job
            assert (fleet.usable >= held - fleet.lost).all() and (state.service.queue.busy_slots <= fleet.usable).all()
        spent = spent + bill.cost + served.waiting * params.wait_penalty
    torch.testing.assert_close(-state.total_reward, spent)


def test_no_policy_beats_the_bound(everything):
    free = problem(
        *(f"env={everything.spec.kind}", *LOADS[everything.spec.kind], *WHOLE, *ALL),
        f"env.spot_trace.path={everything.settings.env.spot_trace.path}",
        "env.wait_hour_penalty=0",
        "env.node_idle_s=0",
    )
    for built in (everything, free):
        policies = [(static(torch.arange(25)[:, None] * 2), 25), (hpa(built), 1)]
        best = max(each.metrics["return_mean"] for each in score_all(built.scored, policies))
        assert 1 < best / built.scored.bound() < (1.6 if built is free else math.inf)


def hpa(built):
    return build([resolve(HpaSettings(), built.spec)], built.spec)


def test_the_event_simulation_and_the_native_kernel_agree_with_the_fluid_model(everything, caplog):
    size = {"llm": 12}.get(everything.spec.kind, 30)
    for routing in ("auto",) if everything.spec.kind == "batch" else ("least_busy", "auto"):
        built = everything.variant(eval={"routing": routing})
        fluid = score(built.scored, static(size)).metrics
        events = simulate_events(built.scored, static(size), built.settings.eval).metrics
        assert fluid["preemptions"] > 5
        for key in ("cost", "spot_gpu_hours", "on_demand_gpu_hours", "reserved_gpu_hours", "preemptions"):
            assert events[key] == pytest.approx(fluid[key], rel=0.02), key
        assert events["utilisation"] == pytest.approx(fluid["utilisation"], rel=0.06)
    fast = type(everything)(everything.settings, type(everything.runtime)("cpu", True), everything.spec, None)
    native = score(fast.scored, static(size)).metrics
    assert native["return_mean"] == pytest.approx(fluid["return_mean"], rel=1e-6) and not caplog.records


@pytest.mark.parametrize("routing", ["shared", "least_busy"])
def test_the_requests_of_a_lost_replica_start_again(tmp_path, routing):
    (log := tmp_path / "log.csv").write_text("time_s,duration_s\n" + "0,100\n" * 32 + "599,0\n")
    keys = (spot_file(tmp_path, [(0, 2), (60, 0), (90, 2), (9999, 2)]), "env.spot_share=1", "env.initial_gpus=2")
    built = problem(
        "env=inference", f"workload.path={log}", *WHOLE, *PRICES, *keys, "env.cold_start_s=0", f"eval.routing={routing}"
    )
    metrics = simulate_events(built.scored, static(2), built.settings.eval).metrics
    assert metrics["utilisation"] * metrics["gpu_hours"] * 3600 * 16 == pytest.approx(32 * 100)
    assert metrics["wait_p50_s"] == pytest.approx(90)


@pytest.mark.parametrize("env", ["batch", "inference"])
def test_work_that_is_always_lost_is_late_and_unserved(tmp_path, env, monkeypatch):
    monkeypatch.setattr(segment, "BATCH_REQUESTS", 3)  # A request is stopped long after its batch has ended.
    rows = "".join(f"{1800 * index},7200\n" for index in range(24))
    (log := tmp_path / "jobs.csv").write_text("time_s,duration_s\n" + rows)
    hourly = spot_file(tmp_path, [(300 * index, 0 if index == 5 else 64) for index in range(12)])
    keys = (hourly, "env.spot_share=1", "env.step_s=300", "env.cold_start_s=0", "slo.p95_wait_s=7200", *PRICES)
    built = problem(f"env={env}", f"workload.path={log}", *WHOLE, *keys, "env.slots_per_gpu=1")
    events = simulate_events(built.scored, static(32), built.settings.eval).metrics
    # The last restart is at 41,400 s, so the 19 jobs that came before 34,200 s have waited too long.
    assert (events["late_share"], events["meets_objective"]) == (pytest.approx(19 / 24), False)
    assert 0 <= events["utilisation"] < 0.1 and events["unserved_cost"] > 0


@given(st.integers(0, 10**6))
@settings(max_examples=8)
def test_both_models_give_every_restarted_job_the_same_wait(tmp_path, seed):
    rng = np.random.default_rng(seed)
    jobs = zip(
        np.sort(rng.integers(0, 60, 40)) * 300,
        rng.integers(1, 30, 40) * 300 - 0.01,
        rng.choice([1, 2, 4], 40),
        strict=True,
    )
    rows = "".join(f"{time},{duration},{gpus}\n" for time, duration, gpus in [(0, 300, 1), *jobs, (45_000, 300, 1)])
    (log := tmp_path / "jobs.csv").write_text("time_s,duration_s,gpus\n" + rows)
    spot = spot_file(tmp_path, [*stormy(20_000, seed)[:-1], (20_000, 32), (10**6, 32)])
    keys = (spot, "env.spot_share=1", "env.cold_start_s=0", "env.max_gpus=32", "slo.p95_wait_s=3000", *PRICES)
    built = problem("env=batch", f"workload.path={log}", *WHOLE, *keys)
    fluid, events = (
        score(built.scored, static(32)).metrics,
        simulate_events(built.scored, static(32), built.settings.eval).metrics,
    )
    for key in ("late_share", "hours_missed", "wait_mean_s", "wait_p95_s", "utilisation"):
        assert fluid[key] == pytest.approx(events[key], rel=0.03), key


def test_an_event_simulation_agrees_on_the_bill_with_everything_on(tmp_path):
    rng, rows = np.random.default_rng(0), stormy(7200)
    times = np.sort(rng.random(40_000) * 7200)
    times = times[rng.random(len(times)) < 0.6 + 0.4 * np.sin(times / 500)]
    times, durations = (times - times[0]).round(3), rng.lognormal(2, 0.5, len(times)).round(3)
    np.savetxt(
        log := tmp_path / "log.csv", np.c_[times, durations], "%.3f", ",", header="time_s,duration_s", comments=""
    )
    keys = {"step_s": 15, "cold_start_s": 45, "slots_per_gpu": 2, "gpus_per_node": 4, "node_start_s": 60}
    keys |= {"node_idle_s": 120, "reserved_gpus": 8, "spot_share": 0.75, "spot_notice_s": 30, "spot_fallback": True}
    keys |= {"gpu_hour_price": 2.5, "reserved_hour_price": 1.5, "spot_hour_price": 0.8, "initial_gpus": 20}
    overrides = [f"env.{key}={value}" for key, value in keys.items()]
    built = problem("env=inference", f"workload.path={log}", *WHOLE, *IDEAL, *overrides, spot_file(tmp_path, rows))
    cloud = Cloud(keys, rows, 20)
    bill = cloud.run(times, durations, lambda arrived: 2 + arrived * 2 // 5, built.scored.steps)

    def rule(obs):
        return torch.where(obs["time_step"] == 0, 20, 2 + obs["incoming_jobs"] * 2 // 5) - obs["active_gpus"]

    assert min(cloud.hours.values()) > 5 and cloud.preempted > 10
    for metrics in (
        score(built.scored, rule).metrics,
        simulate_events(built.scored, rule, built.settings.eval).metrics,
    ):
        assert metrics["cost"] == pytest.approx(bill, rel=0.01)
        assert metrics["spot_gpu_hours"] == pytest.approx(cloud.hours["spot"], rel=0.01)
        assert metrics["preemptions"] == pytest.approx(cloud.preempted, rel=0.1)


def test_the_best_reservation_is_the_quantile_of_the_discount():
    keys = ["workload.days=1", "env.reserved_gpus=auto", PRICES[0], *WHOLE, "eval.warm_up_s=0", "policies=[hpa]"]
    result = gpusim.compare("inference", keys)
    metrics, sizes = result.summary["policies"]["hpa"], result.timeline["requested"].to_numpy()
    reserved = metrics["reserved_gpus"]
    assert abs(reserved - np.quantile(sizes, 0.4)) <= 1 and metrics["purchase"] == {"reserved_gpus": reserved}
    assert metrics["reserved_use"] == pytest.approx(np.minimum(sizes, reserved).mean() / reserved, abs=0.01)
    smaller = sizes * (1 - metrics["reserved_safe_fall"])
    assert np.minimum(smaller, reserved).mean() * 2.5 == pytest.approx(reserved * 1.5, rel=0.02)
    assert "The load can fall by" in " ".join(result.summary["verdict"]) and "on demand" in repr(result)


@pytest.mark.parametrize(("rows", "share"), [([(0, 999)], 1), ([(0, 999), (600, 0), (1200, 999)], 0)])
def test_tune_buys_as_much_spot_as_the_objective_allows(tmp_path, rows, share):
    keys = [spot_file(tmp_path, rows), "env.spot_share=auto", "env.spot_hour_price=2", "slo.p95_wait_s=1"]
    keys += ["workload=poisson", "workload.days=0.03", "eval.draws=1", "eval.replay=false", "tune.margin=0"]
    keys += ["env.step_s=60", "compile=true"]
    summary = gpusim.tune("inference", [*keys, "policies=[static]"]).summary
    assert summary["policies"]["static_tuned"]["purchase"] == {"spot_share": share}
    assert summary["policies"]["static_tuned"]["meets_objective"]
    untuned = gpusim.compare("inference", [*keys, "policies=[static]", "rules.static.gpus=15"]).summary
    assert untuned["policies"]["static"]["purchase"] == {"spot_share": share}


def test_agents_see_their_own_supply_and_not_the_market(tmp_path):
    def seen(rows):
        keys = ["env.spot_share=0.5", "env.spot_notice_s=30", PRICES[1], spot_file(tmp_path, rows), "compile=false"]
        env = gpusim.make_env("inference", 4, "cpu", 0, [*keys, "workload.days=0.1"])
        return [env.step(torch.zeros(4))[0] for _ in range(8)]

    for plenty, enough in zip(seen([(0, 200)]), seen([(0, 100)]), strict=True):
        assert (plenty == enough).all()
    assert any(obs["warned_gpus"].any() for obs in seen([(0, 100), (60, 0)]))


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("time_s,gpus\n100,3\n160,0\n160,1\n220,2\n", {}),
        ("time_s,gpus\n220,2\n160,1\n160,0\n100,3\n", {}),
        ("\ufefftime (min);price;available\r\n0;0,5;3\r\n1;0,7;1\r\n2;0,5;2\r\n", {}),
        ("2021-12-11, 11:11:30, 6\n2021-12-11, 11:12:30, 3\n2021-12-11, 11:13:30, 4\n", {"scale": 0.5}),
        ("0,add,a\n0,add,b\n0,add,c\n60000,remove,a\n60000,remove,b\n120000,add,d\n", {"time_unit": "ms"}),
    ],
)
def test_a_spot_trace_holds_each_value_until_the_next_and_repeats(tmp_path, text, keys):
    (tmp_path / "spot").write_text(text, newline="")
    trace = read_spot_trace(SpotTraceSettings(path=str(tmp_path / "spot"), **keys))
    fewest, unwarned = trace.by_step(40, 6, 1)
    assert (fewest.tolist(), unwarned.tolist()) == ([3, 1, 1, 2, 2, 3], [1, 1, 1, 2, 2, 1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.reserved_gpus=4"], "add env.reserved_hour_price"),
        (["env.spot_share=0.5"], "add env.spot_hour_price"),
        (["env=easy", "env.gpus_per_node=8"], "is for fleets"),
        (["env.gpus_per_node=512"], "raise env.max_gpus"),
        (["env.spot_share=1", PRICES[1], "env.spot_trace.path=none.csv"], "check env.spot_trace.path"),
        (["env.spot_share=1", PRICES[1], "env.spot_trace.path=bare.csv"], "add env.spot_trace.time_unit"),
        (["env.spot_share=1", PRICES[1], "env.spot_trace.path=negative.csv"], "row 3"),
        (["env.spot_share=1", PRICES[1], "env.spot_trace.path=prices.csv"], "not of prices"),
        (["env.spot_share=1", PRICES[1], "env.spot_trace.path=zones.csv"], "a series for each 'zone'"),
    ],
)
def test_bad_supply_is_refused(cli, overrides, message):
    Path("bare.csv").write_text("0,4\n5,2\n")
    Path("prices.csv").write_text("time_s,SpotPrice\n0,0.91\n5,1.2\n")
    Path("zones.csv").write_text("time_s,zone,gpus\n0,a,60\n0,b,2\n5,a,60\n5,b,0\n")
    Path("negative.csv").write_text("time_s,gpus\n0,4\n5,-2\n")
    assert message in cli.error("compare", *["env=inference"] * ("env=easy" not in overrides), *overrides)
