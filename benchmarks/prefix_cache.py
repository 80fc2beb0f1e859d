"""Measure the prefix cache: against a plain LRU, against llm-d's runs, in the fluid model, and as a log grows."""

import argparse
import dataclasses
import itertools
import tempfile
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.llm_fleets import scaled_metrics
from gpusim.evaluation.events.segment import simulate_segment
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scenario import Span
from tests.helpers import problem, static
from tests.llm_cases import PROFILES, event_metrics, llm_problem, write_records

BLOCK, UNLIMITED = 512, 400_000  # A block of Mooncake has 512 tokens, and neither trace has this many blocks.
FLEETS = ((1, UNLIMITED), (1, 1000), (1, 8000), (1, 32_000), (8, 1000), (8, UNLIMITED))  # replicas, and their blocks
PROFILE = "env.profile=llama-70b-fp8-4xh100"
# This is llm-d's 73% scenario. Each stage is a rate and its seconds, and the first only warms the caches.
STAGES = ((15, 50), (3, 20), (10, 20), (15, 20), (20, 38), (22, 34), (25, 30), (30, 25), (35, 21), (40, 38), (43, 36))
STAGES += ((46, 33), (49, 30), (52, 29), (55, 27), (57, 26), (60, 25))  # type: ignore[assignment]
GROUPS, USERS, SYSTEM_TOKENS, QUESTION_TOKENS, OUTPUT_TOKENS, CACHE_TOKENS = 150, 5, 6000, 1200, 1000, 307_328
STAGE_S = 900  # Each stage ends before the next begins.


def _plain_lru(rows: list[tuple[int, list[int]]], replicas: int, blocks: int, by_hash: bool = False) -> float:
    caches, hits = [OrderedDict[int, None]() for _ in range(replicas)], 0
    for turn, (prompt, hashes) in enumerate(rows):
        cache = caches[(hashes[:2][-1] if by_hash else turn) % replicas]
        hits += min(prompt, BLOCK * len(list(itertools.takewhile(cache.__contains__, hashes))))
        for each in hashes[::-1]:
            cache[each] = None
            cache.move_to_end(each)
        while len(cache) > blocks:
            cache.popitem(last=False)
    return hits / sum(prompt for prompt, _ in rows)


def apart(logs: list[Path], folder: Path) -> None:
    """Print the hit rates of the event simulation and of a plain LRU, when no two requests overlap."""
    instant = dataclasses.replace(PROFILES["Llama 8B"].slowed(1e-4), iteration_s=1e-6, prompt_token_s=1e-9)
    for log in logs:
        frame = pl.read_ndjson(log).drop("timestamp").with_columns(time_s=pl.int_range(pl.len()) * 0.1)
        frame.write_parquet(path := folder / "apart.parquet")
        rows, cells = frame.select("input_length", "hash_ids").rows(), []
        for replicas, blocks, routing in [*((*each, "round_robin") for each in FLEETS), (8, 1000, "prefix")]:
            profile = dataclasses.replace(instant, kv_cache_tokens=blocks * BLOCK)
            keys = (f"env.{key}_gpus={replicas}" for key in ("min", "max", "initial"))
            built = llm_problem(profile, path, *keys, f"eval.routing={routing}", "compile=true")
            plain = _plain_lru(rows, replicas, blocks, by_hash=routing == "prefix")
            cells.append(f"{100 * event_metrics(built, replicas)['prefix_hit_rate']:.1f} / {100 * plain:.1f}")
        print(f"| {log.name} | {' | '.join(cells)} |")


def _shared_prefix_log(path: Path, seed: int) -> tuple[Path, np.ndarray]:
    """Write the scenario with blocks of 400 tokens and the prompts in turns. Return it, and each row's stage."""
    rng = np.random.default_rng(seed)
    stages = np.repeat(np.arange(len(STAGES)), [rate * seconds for rate, seconds in STAGES])
    times = np.sort(stages * STAGE_S + rng.random(len(stages)) * np.array(STAGES)[stages, 1])
    prompts = np.resize(rng.permutation(GROUPS * USERS), len(stages))
    hashes = [[each // USERS] * (SYSTEM_TOKENS // 400) + [each] * (QUESTION_TOKENS // 400) for each in prompts.tolist()]
    tokens = np.full((len(stages), 2), (SYSTEM_TOKENS + QUESTION_TOKENS, OUTPUT_TOKENS)).T
    return write_records(path, times - times[0], *tokens, hash_ids=hashes), stages


def routers(logs: list[Path], folder: Path) -> None:
    """Print the output tokens a second, and the p90 and mean TTFT, as means over the stages, for three seeds."""
    limits = {"kv_cache_tokens": CACHE_TOKENS, "max_num_seqs": 1024, "max_num_batched_tokens": 8192}
    profile = dataclasses.replace(PROFILES["Qwen3 32B, 2 H100"], **limits)
    for routing in ("prefix", "random", "least_busy"):
        rows = []
        for seed in range(3):
            log, stages = _shared_prefix_log(folder / "groups.jsonl", seed)
            keys = ("env.min_gpus=16", "env.max_gpus=16", f"eval.routing={routing}", f"seed={seed}", "compile=true")
            built = llm_problem(profile, log, *keys)
            span = built.scored
            assert isinstance(span, Span) and span.spec.timeline and span.spec.timeline.log
            run = simulate_segment(span, static(8), built.settings.eval, range(span.steps))
            assert run is not None
            times, step_s = span.spec.timeline.log.requests.times, span.model.step_s
            ttft, ends = run.waited["ttft"].wait * step_s, times + run.waited["latency"].wait * step_s
            by_stage = []
            for own in (stages == stage for stage in range(1, len(STAGES))):
                rate = own.sum() * OUTPUT_TOKENS / (ends[own].max() - times[own].min())
                by_stage.append((rate, np.quantile(ttft[own], 0.9), ttft[own].mean(), own.sum()))
            *figures, counts = np.array(by_stage).T
            hits = run.by_step["prefix_hits"].sum() / run.by_step["prefix_queries"].sum()
            rows.append([figures[0].mean(), *(np.average(each, weights=counts) for each in figures[1:]), hits])
        print(f"| {routing} | {' | '.join(f'{each.min():,.4g} to {each.max():,.4g}' for each in np.array(rows).T)} |")


def _mooncake(log: Path, *keys: str) -> Problem:
    return problem("env=llm", PROFILE, f"workload.path={log}", "workload.time_unit=ms", "eval.draws=1", *keys)


def autoscaled(logs: list[Path], folder: Path) -> None:
    """Print the fluid model's and the event simulation's hit rate on the test part, under an HPA at three targets."""
    for log, scale in itertools.product(logs, (1, 4)):
        built = _mooncake(log, f"workload.scale={scale}", "compile=true")
        for routing in ("random", "least_busy", "prefix"):
            routed = built.variant(eval={"routing": routing})
            pairs = (scaled_metrics(routed, utilisation) for utilisation in (0.3, 0.5, 0.7))
            cells = (" / ".join(f"{100 * each['prefix_hit_rate']:.1f}" for each in pair) for pair in pairs)
            print(f"| {log.name} | {scale} | {routing} | {' | '.join(cells)} |")


def growth(logs: list[Path], folder: Path) -> None:
    """Print the CPU time to read and simulate a log that repeats with new users, and the memory of the caches."""
    frame = pl.read_ndjson(logs[0])
    for repeats in (1, 3, 30):  # The first only compiles.
        parts = (frame.with_columns(pl.col("timestamp", "hash_ids") + 3_540_000 * each) for each in range(repeats))
        pl.concat(parts).write_parquet(path := folder / "long.parquet")
        start = time.process_time()
        built = _mooncake(path, "eval.routing=prefix", "split=all", "compile=true")
        read = time.process_time()
        event_metrics(built, 8)
        span = built.scored
        assert isinstance(span, Span) and span.scoring.engine
        spent = f"{read - start:.2f} s | {time.process_time() - read:.2f} s"
        engine = span.scoring.engine(span.model, span.numbers_of_draw(0), "prefix", 1, np.random.default_rng())
        caches = engine._replicas.caches  # type: ignore[attr-defined]
        print(f"| {repeats * len(frame):,} | {spent} | {caches.entries[0].nbytes + caches.buckets[0].nbytes:,} B |")


def main() -> None:
    parts = {"apart": apart, "routers": routers, "autoscaled": autoscaled, "growth": growth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("logs", type=Path, nargs="*", help="Mooncake's traces; `routers` needs none")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments.logs, Path(folder))


if __name__ == "__main__":
    main()
