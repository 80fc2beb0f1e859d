"""The prefix cache: the engine against a plain simulation and worked cases, and the fluid model against the engine."""

import dataclasses
import json

import numpy as np
import polars as pl
import pytest
import torch

import gpusim
from gpusim.evaluation.events import segment, simulate_events
from gpusim.evaluation.scores import score
from gpusim.policy.rule import as_rule
from gpusim.runtime import derive_seed
from gpusim.sim.engines import DROPPED
from gpusim.sim.services.llm.cache import Caches
from gpusim.workloads import prefixes
from gpusim.workloads.prefixes import PrefixTree
from tests import llm_fleet
from tests.helpers import problem, read_file
from tests.llm_cases import (
    PROFILES,
    Sizes,
    event_metrics,
    fluid_metrics,
    llm_problem,
    requests,
    write_log,
    write_records,
)

SMALL, LARGE = PROFILES["Llama 8B, RTX 4090"], PROFILES["Llama 70B FP8, 2 H100"]
TIGHT = dataclasses.replace(SMALL, max_num_seqs=4, max_num_batched_tokens=40, kv_cache_tokens=190)
STEP_S, BLOCK, COUNT = 0.5, 4, 160


def hashed_prompts(rng):
    """Prompts that start with parts of a few texts. A hash stands for 8 tokens, and says nothing of those before."""
    texts, lengths = rng.integers(3, size=(5, 9)), rng.integers(1, 70, COUNT)
    hashes = [
        np.where(np.arange(9) < rng.integers(12), texts[rng.integers(5)], rng.integers(99, size=9))[: -(-length // 8)]
        for length in lengths
    ]
    names = [
        tuple((tuple(own[: token // 8 + 1]), token) for token in range(length // BLOCK * BLOCK))
        for own, length in zip(hashes, lengths, strict=True)
    ]
    return (lengths, rng.integers(1, 45, COUNT), names), {"hash_ids": [each.tolist() for each in hashes]}


def conversations(rng):
    """Turns that repeat the last prompt, with or without its output. A long conversation starts anew."""
    words, texts, rows, ids = iter(range(10**6)), {}, [], rng.integers(7, size=COUNT)

    def new(count):
        return tuple(next(words) for _ in range(count))

    def names(text):
        return tuple((text[token // BLOCK * BLOCK + BLOCK - 1], token) for token in range(len(text) // BLOCK * BLOCK))

    for user in ids:
        prompt, output = texts.get(user, ((), ()))
        if len(prompt + output) > 70 and len(prompt) > 20:
            prompt = new(rng.integers(1, 20))
        elif len(output) > 9 and rng.random() < 0.3:
            prompt += new(rng.integers(1, 9))
        else:
            prompt += output + new(rng.integers(1, 12))
        texts[user] = prompt, (output := new(rng.integers(1, 35)))
        rows.append((len(prompt), len(output), names(prompt), names(prompt + output[:-1])[len(names(prompt)) :]))
    return tuple(zip(*rows, strict=True)), {"conversation_id": [f"c{each}" for each in ids]}


@pytest.mark.parametrize("routing", ["random", "least_busy", "prefix"])
@pytest.mark.parametrize(
    ("load", "clients"),
    [(hashed_prompts, {}), (hashed_prompts, {"timeout_s": 0.83137, "retries": 2}), (conversations, {})],
    ids=["hashes", "retrying", "conversations"],
)
def test_the_engine_agrees_with_a_plain_fleet_that_names_every_token(tmp_path, monkeypatch, routing, load, clients):
    monkeypatch.setattr(segment, "BATCH_REQUESTS", 40)
    monkeypatch.setattr(prefixes, "BLOCK", BLOCK)
    rng = np.random.default_rng(len(routing))
    times, (sizes, columns) = np.append(0, rng.exponential(0.06, COUNT - 1).cumsum()).round(4), load(rng)
    keys = (f"env.step_s={STEP_S}", f"eval.routing={routing}", "env.min_gpus=0", "env.metric_delay_s=0")
    keys += ("env.grace_s=0.71133", "env.replica_mtbf_s=9", *(f"env.{key}={value}" for key, value in clients.items()))
    built = llm_problem(TIGHT, write_records(tmp_path / "log.jsonl", times, *sizes[:2], **columns), *keys)
    span, fleets = built.scored, [3, 3, 5, 5, 2, 2, 0, 4, 4, 4, 1, 1, 6, 6, 6, 3, 2, *[4] * 20]
    run = segment.simulate_segment(span, as_rule(Sizes(fleets)), built.settings.eval, range(span.steps))

    failures = np.append(0, run.by_step["next_failed"][:-1]).astype(int)
    changes = list(zip(np.arange(span.steps) * STEP_S, failures, run.by_step["ready"].astype(int), strict=True))
    stream = np.random.default_rng(derive_seed(span.seed, "routing"))
    log = times, *sizes
    tokens, hits, queries = llm_fleet.simulate(TIGHT, log, changes, routing, stream, 0.71133, **clients, block=BLOCK)
    expected = np.nan_to_num((tokens - times + TIGHT.ttft_overhead_s) / STEP_S, nan=DROPPED)
    np.testing.assert_allclose([run.waited[name].wait for name in ("ttft", "latency")], expected, rtol=1e-5)
    rate = run.by_step["prefix_hits"].sum() / run.by_step["prefix_queries"].sum()
    assert hits > 0.08 * queries and rate == pytest.approx(hits / queries, abs=0.02)  # The last few come too late.


def apart(tmp_path, hashes, prompts, *keys, profile=SMALL):
    """Requests of one token that do not overlap."""
    count = len(hashes)
    log = write_records(tmp_path / "log.jsonl", np.arange(count) * 15.0, prompts, [1] * count, hash_ids=hashes)
    return llm_problem(profile, log, *keys)


def hits_by_step(built, sizes):
    span = built.scored
    run = segment.simulate_segment(span, as_rule(Sizes(sizes)), built.settings.eval, range(span.steps))
    return run.by_step["prefix_hits"].tolist(), run.waited["ttft"].wait * 15


def test_a_hit_is_whole_blocks_from_the_start_and_never_the_last_token(tmp_path):
    hashes = [[1, 2, 3], [1, 2, 3], [1, 9, 3], [8, 2, 3], [1, 2, 3]]
    hits, ttft_s = hits_by_step(apart(tmp_path, hashes, [1536, 1536, 1536, 1536, 1100]), [1])
    assert hits == [0, 1536 - 64, 512, 0, 1088]
    assert ttft_s[0] - ttft_s[1] == pytest.approx(1472 * SMALL.prompt_token_s, rel=1e-4)


def test_the_oldest_blocks_go_first_and_a_prompts_last_before_its_first(tmp_path):
    profile = dataclasses.replace(SMALL, kv_cache_tokens=4 * 512 + 3)  # Each output leaves one token.
    hashes = [[1, 2, 3], [4, 5], [1, 2, 6], [4, 5]]
    assert hits_by_step(apart(tmp_path, hashes, [1536, 1024, 1536, 1024], profile=profile), [1])[0] == [0, 0, 1024, 512]


def test_a_removed_replica_takes_its_cache_with_it(tmp_path):
    built = apart(tmp_path, [[1, 2]] * 6, [1024] * 6, "eval.routing=round_robin", "env.initial_gpus=2")
    assert hits_by_step(built, [2])[0] == [0, 0, 960, 960, 960, 960]
    assert hits_by_step(built, [2, 2, 1, 2, 2, 2])[0] == [0, 0, 960, 0, 960, 960]


def shared_prompt(tmp_path, rate, *keys, profile=SMALL):
    """Every prompt has the same first 8,192 tokens, and 512 of its own."""
    times, _, outputs = requests(rate, 300)
    hashes = [[*range(16), 100 + row] for row in range(len(times))]
    log = write_records(tmp_path / "log.jsonl", times, [8704] * len(times), outputs, hash_ids=hashes)
    return llm_problem(profile, log, *keys)


def test_a_shared_prefix_is_held_once_in_both_models(tmp_path):
    built = shared_prompt(tmp_path, 2)  # Only four whole prompts would fit.
    fluid, events = fluid_metrics(built, [2])[0], event_metrics(built, 2)
    assert events["ttft_p95_s"] < 0.3 and events["prefix_hit_rate"] == pytest.approx(16 / 17, abs=0.005)
    for key, error in {"prefix_hit_rate": 0.03, "kv_usage": 0.15, "tpot_mean_s": 0.1}.items():
        assert fluid[key] == pytest.approx(events[key], rel=error), key
    off = event_metrics(built.variant(env={"prefix_caching": False}), 2)
    assert off["prefix_hit_rate"] == 0 and off["ttft_p95_s"] > 10


def test_the_guard_gives_a_cold_replica_work_when_the_warm_one_falls_behind(tmp_path):
    profile = dataclasses.replace(LARGE, max_num_seqs=8, gpus_per_replica=1)  # Queues then take no memory.
    built = shared_prompt(tmp_path, 4, "eval.routing=prefix", "env.initial_gpus=1", profile=profile)
    simulate_events(built.scored, policy := Sizes([1] + [4] * 30), built.settings.eval)
    queues = [obs["queue_size"] for obs in policy.seen[:20]]
    assert 30 < max(queues) < 3 * 64 and max(obs["busy_slots"] for obs in policy.seen[:20]) > 2 * 8


def test_the_copies_of_a_scaled_log_share_nothing(tmp_path):
    built = apart(tmp_path, [[1, 2], [3, 4], [1, 2]], [1024] * 3, "workload.scale=3")
    assert hits_by_step(built, [1])[0] == [0, 0, 3 * 960]


def chats(path, rate=3, seconds=1200):
    """Conversations of about five turns, a minute apart."""
    rng, rows = np.random.default_rng(0), []
    for user, time in enumerate(rng.random(int(rate * seconds / 5)) * seconds):
        prompt = 0
        for _ in range(rng.geometric(0.2)):
            prompt, output = prompt + int(rng.lognormal(6.5, 0.7)), 2 + int(rng.lognormal(5, 0.7))
            rows += [(round(time, 3), prompt, output, user)] * bool(time < seconds)
            time, prompt = time + 20 + rng.exponential(40), prompt + output
    *columns, users = zip(*sorted(rows), strict=True)
    return write_records(path, *columns, conversation_id=users)


def test_the_fluid_model_follows_the_hits_of_each_router_and_of_a_fleet_that_churns(tmp_path):
    built, found = llm_problem(LARGE, chats(tmp_path / "log.jsonl"), "env.min_gpus=0"), {}
    for routing, sizes in (("random", [6]), ("prefix", [6]), ("prefix", [10] * 6 + [4] * 6)):
        span = built.variant(eval={"routing": routing}).scored
        events = found[routing, len(sizes)] = simulate_events(span, Sizes(sizes), built.settings.eval).metrics
        fluid = score(span, Sizes(sizes)).metrics
        error = fluid["prefix_hit_rate"] - events["prefix_hit_rate"]
        assert (-0.12 if len(sizes) > 1 else -0.05) < error < 0.02, (routing, sizes)  # Churn makes it pessimistic.
        assert fluid["ttft_p50_s"] == pytest.approx(events["ttft_p50_s"], rel=0.2), (routing, sizes)
        assert fluid["return_mean"] <= span.bound()
    blind, churning, steady = (found[key]["prefix_hit_rate"] for key in (("random", 1), ("prefix", 12), ("prefix", 1)))
    assert blind < churning < steady - 0.02


def test_a_measured_hit_rate_holds_in_both_models_and_prompts_count_in_full():
    keys = ("env=llm", "workload=poisson", "workload.days=0.01", "env.job_arrival_rate=8", "eval.draws=1", "split=all")
    keys += ("workload.tokens_in=4000", "workload.tokens_out=100", "env.profile=llama-8b", "env.cold_start_s=0")
    built, seen = problem(*keys, "workload.prefix_hit_rate=0.6"), []
    for run in (score, lambda span, policy: simulate_events(span, policy, built.settings.eval)):
        seen.append(run(built.scored, policy := Sizes([2])).metrics)
        assert seen[-1]["prefix_hit_rate"] == pytest.approx(0.6, abs=0.02)
        assert np.mean([obs["prompt_tokens_per_s"] for obs in policy.seen[:50]]) == pytest.approx(32_000, rel=0.06)
    for key in ("ttft_p50_s", "tpot_mean_s", "tpot_p95_s", "kv_usage"):
        assert seen[0][key] == pytest.approx(seen[1][key], rel=0.2), key
    assert seen[1]["ttft_mean_s"] < 0.5 * event_metrics(problem(*keys), 2)["ttft_mean_s"]


def test_a_load_without_prefixes_is_the_same_with_any_cache(tmp_path):
    times, prompts, outputs = requests(4, 120)
    plain = llm_problem(SMALL, write_log(tmp_path / "log.csv", times, prompts, outputs), "eval.routing=prefix")
    log = write_records(tmp_path / "off.jsonl", times, prompts, outputs, conversation_id=[1] * len(times))
    off = llm_problem(SMALL, log, "eval.routing=least_busy", "env.prefix_caching=false")
    assert plain.spec.model == off.spec.model and plain.spec.nominal.service.cache is None
    first, second = (event_metrics(each, 2) | {"unserved_cost": 0} for each in (plain, off))  # Its sum rounds.
    assert first == second and first["prefix_hit_rate"] == 0


def test_the_test_part_does_not_move_what_the_fluid_model_measures(tmp_path):
    rows = [json.loads(line) for line in chats(tmp_path / "log.jsonl", 2, 400).read_text().splitlines()]
    changed = [row | {"conversation_id": 0, "input_tokens": 9000} if row["time_s"] > 300 else row for row in rows]
    (tmp_path / "changed.jsonl").write_text("\n".join(map(json.dumps, changed)))
    keys = ("env=llm", "env.profile=llama-8b", "eval.routing=prefix")
    first, second = (problem(*keys, f"workload.path={tmp_path}/{name}.jsonl").spec for name in ("log", "changed"))
    assert first.nominal == second.nominal and first.model == second.model


def test_an_env_steps_resets_and_resumes_with_a_cache(tmp_path):
    keys = [f"workload.path={chats(tmp_path / 'log.jsonl', 2, 400)}", "env.profile=llama-8b", "eval.routing=prefix"]
    env, other = (gpusim.make_env("llm", 3, "cpu", overrides=[*keys, "env.max_steps=4"]) for _ in range(2))
    for _ in range(6):
        env.step(torch.ones(3))
    other.load_state_dict(env.state_dict())
    assert torch.equal(env.step(torch.ones(3))[1], other.step(torch.ones(3))[1])


def test_the_memory_of_a_cache_does_not_grow_with_the_log():
    trees = (PrefixTree(np.full(nodes, -1), np.full(nodes, 64), 64) for nodes in (10**4, 10**6))
    small, large = (Caches.empty(tree, 2, 64_000) for tree in trees)
    assert small.entries.shape == large.entries.shape and small.buckets.shape == large.buckets.shape


def test_block_hashes_read_alike_from_every_format(tmp_path):
    hashes = [[7, 8, 9], [7, 8], [], [8, 7, 9], [7, 8, 9]]
    frame = pl.DataFrame({"time_s": [3.0, 0, 1, 2.5, 7], "input_tokens": [48, 32, 9, 48, 48], "hash_ids": hashes})
    frame.write_parquet(tmp_path / "log.parquet")
    frame.write_json(tmp_path / "log.json")
    frame.write_ndjson(tmp_path / "log.jsonl")
    frame.with_columns(hash_ids=pl.Series(list(map(str, hashes)))).write_csv(tmp_path / "log.csv")
    for path in tmp_path.iterdir():
        last, parents, depths = read_file(path).requests.blocks
        assert len(depths) == 6 and last[1] == -1 and depths[last[[0, 2, 3]]].tolist() == [2, 3, 3], path
        assert last[3] == last[4] != last[2] and parents[last[3]] == last[0], path
    assert read_file(tmp_path / "log.csv", prefix_column="none").requests.blocks is None


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["env=llm"], "add workload.prefix_block_tokens"),
        (["env=llm", "workload.prefix_column=blocks"], "set workload.prefix_column to"),
        (["env=inference", "workload.duration_s=1", "eval.routing=prefix"], "only env=llm has a prefix cache"),
        (["env=inference", "workload.duration_s=1", "env.prefix_caching=true"], "choose env=llm"),
    ],
)
def test_bad_input_names_its_fix(tmp_path, keys, message):
    log = write_records(tmp_path / "log.jsonl", [0, 9, 50, 99], [9000, 99, 500, 9], [5] * 4, hash_ids=[[1, 2, 3]] * 4)
    with pytest.raises(gpusim.GpusimError, match=message):
        problem(f"workload.path={log}", *keys)


def test_mooncake_hits_as_a_plain_lru_does(traces, tmp_path):
    """The conversation trace hits for 18.2% of its prompt tokens in an LRU cache of 8,000 blocks."""
    frame = pl.read_ndjson(traces / "mooncake/conversation_trace.jsonl").rename({"timestamp": "time_s"})
    frame.with_columns(time_s=pl.int_range(pl.len()) * 0.01, output_length=1).write_parquet(tmp_path / "log.parquet")
    profile = dataclasses.replace(SMALL.slowed(1e-3), prompt_token_s=1e-9, kv_cache_tokens=8000 * 512)
    assert event_metrics(llm_problem(profile, tmp_path / "log.parquet"), 1)["prefix_hit_rate"] == pytest.approx(
        0.182, abs=0.01
    )
