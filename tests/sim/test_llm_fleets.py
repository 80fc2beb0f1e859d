"""LLM fleets as they really run: the engine against a plain simulation, and the fluid model against the engine."""

import dataclasses

import numpy as np
import pytest

from gpusim.evaluation.events import segment, simulate_events
from gpusim.evaluation.rollout import rollout
from gpusim.evaluation.scores import score
from gpusim.policy.rule import as_rule
from gpusim.runtime import derive_seed
from gpusim.sim.engines import DROPPED
from gpusim.sim.services.fleet import ROUTINGS
from tests import llm_fleet
from tests.helpers import read_file
from tests.llm_cases import PROFILES, Sizes, event_metrics, fluid_metrics, llm_problem, requests, write_log

SMALL, LARGE = PROFILES["Llama 8B, RTX 4090"], PROFILES["Llama 70B FP8, 2 H100"]
TIGHT = dataclasses.replace(SMALL, max_num_seqs=4, max_num_batched_tokens=40, kv_cache_tokens=130)
STEP_S = 0.5


def both(built, sizes):
    events = simulate_events(built.scored, Sizes(sizes), built.settings.eval)
    return score(built.scored, Sizes(sizes)).metrics, events.metrics


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("clients", [{}, {"timeout_s": 0.83137, "retries": 2}], ids=["patient", "retrying"])
def test_the_engine_agrees_with_a_plain_fleet(tmp_path, monkeypatch, routing, clients):
    monkeypatch.setattr(segment, "BATCH_REQUESTS", 40)
    rng = np.random.default_rng(len(routing))
    times = np.append(0, rng.exponential(0.06, 179).cumsum())
    log = times.round(4), rng.integers(1, 50, 180), rng.integers(1, 45, 180)
    keys = (f"env.step_s={STEP_S}", f"eval.routing={routing}", "env.min_gpus=0", "env.metric_delay_s=0")
    keys += ("env.grace_s=0.71133", "env.replica_mtbf_s=9", *(f"env.{key}={value}" for key, value in clients.items()))
    built = llm_problem(TIGHT, write_log(tmp_path / "log.csv", *log), *keys)
    span, sizes = built.scored, [3, 3, 5, 5, 2, 2, 0, 4, 4, 4, 1, 1, 6, 6, 6, 3, 2, *[4] * 20]
    run = segment.simulate_segment(span, as_rule(Sizes(sizes)), built.settings.eval, range(span.steps))

    failures = np.append(0, run.by_step["next_failed"][:-1]).astype(int)
    changes = list(zip(np.arange(span.steps) * STEP_S, failures, run.by_step["ready"].astype(int), strict=True))
    stream = np.random.default_rng(derive_seed(span.seed, "routing"))
    tokens = llm_fleet.simulate(TIGHT, log, changes, routing, stream, 0.71133, **clients)[0]
    expected = np.nan_to_num((tokens - log[0] + TIGHT.ttft_overhead_s) / STEP_S, nan=DROPPED)
    np.testing.assert_allclose([run.waited[name].wait for name in ("ttft", "latency")], expected, rtol=1e-5)
    dropped = (expected[0] == DROPPED).sum()
    assert failures.any() and 5 < dropped < 150
    assert all((each.wait == DROPPED).sum() == dropped for each in run.waited.values())


def test_a_released_replica_is_billed_until_its_grace_ends_and_drops_what_it_holds(tmp_path):
    log = write_log(tmp_path / "log.csv", np.array([0, 1.0, 100]), np.full(3, 10), np.array([2, 9000, 2]))
    built = llm_problem(SMALL, log, "env.initial_gpus=2", "eval.routing=round_robin", "env.grace_s=20")
    events = both(built, [2, 1, 1, 1, 1, 1, 1])[1]
    assert (events["gpu_hours"] * 3600, events["dropped"]) == pytest.approx((8 * 15 + 20, 1))


def test_a_controller_counts_only_first_tries(tmp_path):
    log = requests(8, 150)
    built = llm_problem(SMALL, write_log(tmp_path / "log.csv", *log), "env.timeout_s=10", "env.retries=3")
    assert simulate_events(built.scored, policy := Sizes([1]), built.settings.eval).metrics["dropped"] > 100
    counts = np.bincount((log[0] // 15).astype(int))
    assert [obs["incoming_jobs"] for obs in policy.seen[3:10]] == counts[:7].tolist()  # They are 30 s late.


def test_a_small_cache_makes_requests_wait_for_room_unless_the_router_evens_it_out(tmp_path):
    profile = dataclasses.replace(PROFILES["Llama 8B"], kv_cache_tokens=20_000)
    built, found = llm_problem(profile, write_log(tmp_path / "log.csv", *requests(50, 450))), {}
    for routing in ("random", "least_busy"):
        routed = built.variant(eval={"routing": routing})
        found[routing] = event_metrics(routed, 6)["ttft_p95_s"]
        assert fluid_metrics(routed, [6])[0]["ttft_p95_s"] == pytest.approx(found[routing], rel=0.35)
    assert found["random"] > 4 * found["least_busy"]


@pytest.mark.parametrize("routing", ["random", "least_busy"])
def test_long_prompts_in_clumps_and_some_outputs_of_one_token_give_the_same_tpot(tmp_path, routing):
    times, prompts, outputs = requests(2, 600)
    outputs[::8] = 1
    log = write_log(tmp_path / "log.csv", times // 3 * 3, prompts * 8, outputs)
    built = llm_problem(LARGE, log, f"eval.routing={routing}")
    for size, fluid in zip((6, 16), fluid_metrics(built, [6, 16]), strict=True):
        events = event_metrics(built, size)
        for key in ("tpot_p95_s", "ttft_p95_s"):
            assert fluid[key] == pytest.approx(events[key], rel=0.2), (size, key)


def test_mooncake_has_the_same_tpot_in_both_models(traces, tmp_path):
    log = read_file(traces / "mooncake/conversation_trace.jsonl", time_unit="ms").requests
    path = write_log(tmp_path / "log.csv", *(each[:3000] for each in (log.times, log.tokens_in, log.tokens_out)))
    built = llm_problem(PROFILES["Llama 8B"], path, "eval.routing=least_busy")
    assert fluid_metrics(built, [6])[0]["tpot_p95_s"] == pytest.approx(event_metrics(built, 6)["tpot_p95_s"], rel=0.2)


def test_a_backlog_stays_on_its_replica_when_the_fleet_grows(tmp_path):
    built, found = llm_problem(SMALL, write_log(tmp_path / "log.csv", *requests(10, 450))), {}
    for routing in ("random", "shared"):
        fluid, events = both(built.variant(eval={"routing": routing}), [1] * 8 + [6] * 30)
        found[routing] = events["ttft_mean_s"]
        assert fluid["ttft_mean_s"] == pytest.approx(found[routing], rel=0.25)
    assert found["random"] > 2 * found["shared"]


@pytest.mark.parametrize(
    ("keys", "sizes"),
    [
        (["env.grace_s=2"], [8, 8, 4]),
        (["env.grace_s=10"], [2] * 11 + [1] + [6] * 20),  # The released replicas have queues.
        (["env.replica_mtbf_s=100"], [6]),
        (["env.timeout_s=20"], [2]),
        (["env.timeout_s=20", "env.retries=2"], [2]),
    ],
)
def test_both_models_drop_and_bill_alike(tmp_path, keys, sizes):
    fluid, events = both(llm_problem(SMALL, write_log(tmp_path / "log.csv", *requests(12, 360)), *keys), sizes)
    assert events["dropped"] > 100
    assert fluid["dropped"] + fluid["unfinished"] * ("timeout" in keys[0]) == pytest.approx(events["dropped"], rel=0.3)
    assert fluid["gpu_hours"] == pytest.approx(events["gpu_hours"], rel=0.03)


def test_sampled_gauges_vary_as_much_as_those_of_the_engine(tmp_path):
    built = llm_problem(SMALL, write_log(tmp_path / "log.csv", *requests(6, 1200)))
    fluid, means, events = Sizes([6]), Sizes([6]), Sizes([6])
    rollout(built.scored, fluid)
    rollout(built.variant(env={"gauges": "mean"}).scored, means)
    simulate_events(built.scored, events, built.settings.eval)
    for key in ("busy_slots", "kv_usage"):
        sampled, smooth, real = (np.std([obs[key] for obs in each.seen[5:80]]) for each in (fluid, means, events))
        assert sampled == pytest.approx(real, rel=0.25) and smooth < 0.75 * real
