"""Size a fleet in the fluid model and in the event simulation, and time both, on an hour of LLM requests."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.timing import machine
from gpusim.autoscalers.catalogue import build, resolve
from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.metrics import compute_metrics
from gpusim.evaluation.rollout import COUNTS, METRICS, rollout
from gpusim.settings.rules import HpaSettings, Metric
from gpusim.traces.trace import Requests
from tests.helpers import read_file
from tests.llm_cases import PROFILES, event_metrics, fluid_metrics, llm_problem, shifted_copies

SLO = ("slo.p95_ttft_s=2", "slo.p95_tpot_s=0.05")
CANDIDATES, ROUNDS = 4096, 5


def fewest(trace: Path, folder: Path, peer: str | None) -> None:
    log, sizes = shifted_copies(trace, 8, folder / "log.csv"), list(range(1, 65))
    for name, profile in PROFILES.items():
        built = llm_problem(profile, log, *SLO)
        in_fluid = sizes[[each["meets_objective"] for each in fluid_metrics(built, sizes)].index(True)]
        in_events = next(size for size in sizes if event_metrics(built, size)["meets_objective"])
        print(f"| {name} | {in_fluid} | {in_events} |")


def speed(trace: Path, folder: Path, peer: str | None) -> None:
    """Time the settings of an HPA that are scored in a second. The peer gets a fixed fleet of their mean size."""
    log = shifted_copies(trace, 1, folder / "log.csv")
    built = llm_problem(PROFILES["Qwen3 32B, 2 H100"], log, *SLO, "compile=true", "env.cold_start_s=180")
    span, spec = built.scored, built.spec
    targets = np.geomspace(8, 40, CANDIDATES).round(3).tolist()
    rules = [resolve(HpaSettings(metric=Metric(target=target)), spec) for target in targets]
    one = build([rules[CANDIDATES // 2]], spec)
    rates = {
        "Fluid model, judging the SLO": CANDIDATES
        / _seconds(lambda: compute_metrics(span, rollout(span, build(rules, spec), COUNTS, CANDIDATES))),
        "Fluid model, with every percentile": CANDIDATES
        / _seconds(lambda: compute_metrics(span, rollout(span, build(rules, spec), METRICS, CANDIDATES))),
        "Event simulation": 1 / _seconds(lambda: simulate_events(span, one, built.settings.eval)),
    }
    if peer is not None:
        score, requests = simulate_events(span, one, built.settings.eval), read_file(log).requests
        assert score is not None and requests is not None
        rates |= _aisimulate(peer, requests, round(float(score.timeline["ready"].mean())), folder)
    print(machine(torch.device("cpu")))
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.{0 if rate > 100 else 2}f} | {rate / list(rates.values())[-1]:,.1f}x |")


def _seconds(call: Callable[[], object]) -> float:
    """Return the median time of a call, after a first call that compiles."""
    call()
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def _aisimulate(command: str, requests: Requests, replicas: int, folder: Path) -> dict[str, float]:
    """Return the rates of AISimulate's whole command, and of its simulation alone. No two prompts share a block."""
    assert requests.tokens_in is not None and requests.tokens_out is not None
    blocks = np.append(0, np.ceil(requests.tokens_in / 512).cumsum()).astype(int).tolist()
    columns = zip(requests.times, requests.tokens_in, requests.tokens_out, blocks, blocks[1:], strict=False)
    rows = (
        {"timestamp": round(1000 * at), "input_length": int(prompt), "output_length": int(output)}
        | {"hash_ids": list(range(first, stop))}
        for at, prompt, output, first, stop in columns
    )
    (folder / "trace.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    workers = {"parallelism": {"tensor": 2, "replicas": replicas}, "kv_cache": {"prefix_caching": False}}
    engine = {"mode": "aggregated", "model": "Qwen/Qwen3-32B", "hardware": "h100_sxm", "backend": "vllm"}
    traffic = {
        "source": {"type": "trace", "paths": [str(folder / "trace.jsonl")]},
        "load": {"type": "trace_timestamps"},
    }
    config = {"traffic": traffic, "engine": engine | {"workers": {"aggregated": workers}}}
    (folder / "peer.yaml").write_text(json.dumps(config))
    own_s = []

    def predict() -> None:
        arguments = ["predict", "-c", str(folder / "peer.yaml"), "--output-dir", str(folder / "peer"), "--overwrite"]
        subprocess.run([command, *arguments], check=True, stdout=subprocess.DEVNULL)
        report = json.loads((folder / "peer" / "prediction.json").read_text())
        assert report["completed_requests"] == len(requests.times)
        own_s.append(report["wall_time_ms"] / 1000)

    whole_s = _seconds(predict)
    return {
        "AISimulate, the command": 1 / whole_s,
        "AISimulate, the simulation alone": 1 / statistics.median(own_s[1:]),
    }


def main() -> None:
    parts = {"fewest": fewest, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("trace", type=Path, help="a request log with tokens, such as Azure's conversation trace")
    parser.add_argument("--aisimulate", help="AISimulate's command, from an environment of its own")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments.trace, Path(folder), arguments.aisimulate)


if __name__ == "__main__":
    main()
