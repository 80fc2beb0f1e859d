"""A made-up fleet has a constant load, doubles and halves. These are the queries on it, and gpusim's values."""

import pytest
import torch
from scipy import stats

from gpusim.autoscalers.catalogue import build
from gpusim.autoscalers.hpa.rule import Hpa
from gpusim.autoscalers.queries.promql import compile_query
from gpusim.autoscalers.queries.vllm import QUERIES
from gpusim.settings.rules import HpaSettings, Metric
from tests.helpers import problem

SPEC = problem("env=llm", "workload.days=0.01", "env.gpus_per_replica=2").spec
READY = [4] * 24 + [8] * 24 + [4] * 5  # The steps last 15 s.
REQUESTED = [4] * 21 + [8] * 27 + [4] * 5
STEPS = (22, 28, 52)  # Pods are starting at the first. The others come a minute after the doubling and the halving.
RUNNING, WAITING, KV_USAGE, COMPLETIONS = 80, 16, 3.2, 8
TTFT, TPOT = stats.lognorm(0.5, scale=0.3), stats.lognorm(0.02, scale=0.016)
DONE = "rate(vllm:request_success_total[1m])"
TRITON = "sum(rate(nv_inference_queue_duration_us[1m])) / sum(rate(nv_inference_request_success[1m])) / 1000"

# These are promtool's values at STEPS. `make upstream-check` asks it again.
# A window of 299 s holds 20 samples in every release, while one of 5m holds 21 before Prometheus 3.
VALUES = {
    "sum(avg_over_time(vllm:num_requests_running[299s]))": (80, 110, 90),
    "sum(max_over_time(vllm:num_requests_running[299s]))": (80, 120, 120),
    "sum(min_over_time(vllm:num_requests_running[299s]))": (80, 80, 80),
    "sum(last_over_time(vllm:num_requests_running[299s]))": (80, 80, 120),
    "max(max_over_time(vllm:num_requests_running[299s]))": (20, 20, 20),
    "max(avg_over_time(vllm:num_requests_running[299s]))": (20, 17.5, 12.5),
    "avg(100 * avg_over_time(vllm:kv_cache_usage_perc[299s]))": (80, 55, 45),
    "count(avg_over_time(vllm:kv_cache_usage_perc[299s]))": (4, 8, 8),
    "avg_over_time(sum(vllm:num_requests_running)[5m:15s])": (80, 80, 80),
    "avg(vllm:num_requests_running offset 2m)": (20, 20, 10),
    "sum(DCGM_FI_DEV_GPU_UTIL)": (800, 1600, 800),
    "avg(DCGM_FI_DEV_GPU_UTIL)": (100, 100, 100),
    "count(DCGM_FI_DEV_GPU_UTIL)": (8, 16, 8),
    "sum(avg by (pod) (DCGM_FI_DEV_GPU_UTIL))": (400, 800, 400),
    "avg(sum by (pod) (DCGM_FI_DEV_GPU_UTIL))": (200, 200, 200),
    "avg(sum by (pod, gpu) (DCGM_FI_DEV_GPU_UTIL))": (100, 100, 100),
    f"avg(sum by (pod) ({DONE}))": (2, 1, 2),
    "count(up)": (8, 8, 4),
    "count(up == 1)": (4, 8, 4),
    "count(up > 0)": (4, 8, 4),
    "avg(up)": (0.5, 1, 1),
    'count(kube_pod_status_ready{condition="true"})': (8, 8, 4),
    TRITON: (2000, 2000, 2000),
    QUERIES["tpot_p95"]: (0.02425, 0.02425, 0.02425),
    QUERIES["ttft_p95"]: (0.7157, 0.7157, 0.7157),
}


def values_of(queries):
    """Return each query's values at STEPS."""
    first, *others = (Metric(query=query, target=1) for query in queries)
    policy, seen = build([HpaSettings(min_replicas=1, max_replicas=9, metric=first, other_metrics=others)], SPEC), []
    steady = {"busy_slots": RUNNING, "queue_size": WAITING, "completions_per_s": COMPLETIONS}
    for name, latency in (("ttft", TTFT), ("tpot", TPOT)):
        steady |= {f"{name}_s": latency.mean(), f"{name}_deviation_s": latency.std()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hpa, "act", lambda self, settings, memory, obs: (seen.append(obs), memory))
        for step, (ready, requested) in enumerate(zip(READY, REQUESTED, strict=True)):
            obs = {
                name: torch.tensor([value]).double()
                for name, value in (steady | {"kv_usage": KV_USAGE / ready}).items()
            }
            counts = {"time_step": step, "ready_gpus": ready, "active_gpus": requested}
            policy(obs | {name: torch.tensor([value]).int() for name, value in counts.items()})
    expressions = [compile_query(query) for query in queries]
    keys = [f"query {policy.rule.queries.index(each)}" for each in expressions]
    return {query: tuple(seen[step][key].item() for step in STEPS) for query, key in zip(queries, keys, strict=True)}
