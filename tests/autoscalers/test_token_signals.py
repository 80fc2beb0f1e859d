"""These tests check the signals of an LLM engine against what Prometheus would return."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from gpusim.autoscalers.catalogue import build, resolve
from gpusim.autoscalers.hpa.rule import Hpa
from gpusim.autoscalers.queries.metrics import steady_level
from gpusim.autoscalers.queries.vllm import QUERIES
from gpusim.autoscalers.reading import read_manifest
from gpusim.autoscalers.writing import write_manifest
from gpusim.settings.rules import HpaSettings, KedaSettings, Metric
from tests.helpers import problem

SPEC = problem("env=llm", "workload.days=0.01").spec
TTFT, TPOT = stats.lognorm(0.5, scale=0.3), stats.lognorm(0.1, scale=0.02)
GAUGES = {"kv_usage": 0.4, "prompt_tokens_per_s": 9000, "output_tokens_per_s": 700, "completions_per_s": 8}
GAUGES |= {"ttft_s": TTFT.mean(), "ttft_deviation_s": TTFT.std(), "tpot_s": TPOT.mean(), "tpot_deviation_s": TPOT.std()}
FIRST = "vllm:time_to_first_token_seconds"


def in_bucket(latency, share, *edges):
    return np.interp(share, latency.cdf(edges), edges)


TTFT_P95 = in_bucket(TTFT, 0.95, 0.5, 0.75)


def value_of(query, steps=({},)):
    rule = HpaSettings(min_replicas=1, max_replicas=9, metric=Metric(query=query, target=1))
    policy, seen = build([rule], SPEC), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hpa, "act", lambda self, settings, memory, obs: (seen.append(obs["query 0"].item()), memory))
        for step, changed in enumerate(steps):
            obs = {name: torch.tensor([value]).double() for name, value in (GAUGES | changed).items()}
            counts = {"time_step": step, "ready_gpus": 4, "active_gpus": 6}
            policy(obs | {name: torch.tensor([value]).int() for name, value in counts.items()})
    return seen[-1]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        (QUERIES["kv_usage"], 0.4),
        ("sum(vllm:gpu_cache_usage_perc)", 1.6),
        ("llm_d_epp_average_kv_cache_utilization", 0.4),
        ("avg(my_kv_cache_usage_percent)", 40),
        (QUERIES["token_rate"], 9700),
        ("avg(rate(vllm:generation_tokens_total[2m]))", 175),
        ("sum(rate(vllm:request_success_total[2m]))", 8),
        (QUERIES["ttft_p95"], TTFT_P95),
        (QUERIES["tpot_p95"], in_bucket(TPOT, 0.95, 0.01, 0.025)),
        (f"1000 * max(histogram_quantile(0.5, rate({FIRST}_bucket[5m])))", 1000 * in_bucket(TTFT, 0.5, 0.25, 0.5)),
        (f"sum(rate({FIRST}_sum[1m])) / sum(rate({FIRST}_count[1m]))", TTFT.mean()),
    ],
)
def test_a_query_gives_what_prometheus_would(query, expected):
    assert value_of(query) == pytest.approx(expected, rel=1e-5)


def test_a_window_weighs_latencies_by_their_requests():
    idle = {"completions_per_s": 0, "ttft_s": 50}
    assert value_of(QUERIES["ttft_p95"], [{}, idle]) == pytest.approx(TTFT_P95, rel=1e-5)
    assert value_of(QUERIES["ttft_p95"], [idle]) == 0


@pytest.mark.parametrize("signal", ["kv_usage", "token_rate", "ttft_p95", "tpot_p95"])
@pytest.mark.parametrize("system", [HpaSettings, KedaSettings])
def test_a_written_manifest_reads_back_as_the_same_metric(tmp_path, system, signal):
    for kind, aggregate in (("AverageValue", "sum"), ("Value", "mean"), ("Value", "sum"), ("Pods", "sum")):
        if (kind, system) != ("Pods", KedaSettings):
            rule = resolve(system(metric=Metric(signal=signal, type=kind, aggregate=aggregate)), SPEC)
            (tmp_path / "a.yaml").write_text(write_manifest(rule, SPEC))
            read = read_manifest(str(tmp_path / "a.yaml"), has_tokens=True).rule.metric
            levels = [[steady_level(each, load, 5, SPEC) for load in (0.1, 0.9)] for each in (read, rule.metric)]
            np.testing.assert_allclose(*levels, rtol=1e-5)
            assert (read.signal, read.target) == (signal, rule.metric.target)


def test_signals_are_ranked_and_each_manifest_scores_as_it_was_tuned(cli):
    fleet = ("env=llm", "workload.days=0.03", "eval.draws=1", "eval.replay=false", "eval.warm_up_s=300")
    fleet += ("env.step_s=60",)
    tuned = ("slo.p95_tpot_s=0.012", "policies=[static]", "tune.candidates=16", "tune.signals=[kv_usage,tpot_p95]")
    summary = cli.summary("tune", *fleet, *tuned, "tune.margin=0")
    first, second = (each["fit"] for each in summary["signals"].values())
    assert first["meets_objective"] and (first["cost"] <= second["cost"] or not second["meets_objective"])
    assert any("The best signal" in sentence for sentence in summary["verdict"])
    files = [f"run/{each['file']}" for each in summary["signals"].values()]
    again = cli.summary("compare", *fleet, f"policies=[{','.join(files)}]", out="again")["policies"]
    for file, each in zip(files, summary["signals"].values(), strict=True):
        assert again[file]["cost"] == pytest.approx(summary["policies"][each["policy"]]["cost"])
    assert "histogram_quantile" in Path("run/keda_on_tpot_p95.yaml").read_text()
