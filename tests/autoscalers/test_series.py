"""Queries see buckets, a series for each pod or GPU, and queue times as Prometheus does."""

import dataclasses

import numpy as np
import pytest
import torch
from scipy import stats

from gpusim import GpusimError
from gpusim.autoscalers import histograms
from gpusim.autoscalers.catalogue import build
from gpusim.autoscalers.queries.expressions import steady_value
from gpusim.autoscalers.queries.metrics import expression_of, steady_signals
from gpusim.autoscalers.queries.pod_windows import PodWindow, push_pods
from gpusim.autoscalers.queries.promql import compile_query
from gpusim.evaluation.rollout import EVERYTHING, rollout
from gpusim.runtime import scan
from gpusim.settings.rules import Metric
from tests.autoscalers.prometheus_cases import DONE, VALUES, values_of
from tests.autoscalers.queue_times import WAIT, queue_times
from tests.autoscalers.upstream_cases import TEXTS, read
from tests.helpers import problem


def test_queries_give_promtool_s_values():
    for query, values in values_of(VALUES).items():
        assert values == pytest.approx(VALUES[query], rel=1e-3), query


@pytest.mark.parametrize("name", ["VLLM_TTFT", "VLLM_TPOT", "SGLANG_TTFT", "SGLANG_TPOT"])
def test_a_quantile_is_interpolated_in_its_bucket(name):
    histogram, rng = getattr(histograms, name), np.random.default_rng(0)
    edges, shapes, medians = np.array([0, *histogram.edges]), rng.uniform(0.02, 2, 50), 10 ** rng.uniform(-4, 4, 50)
    latencies = stats.lognorm(shapes, scale=medians)
    moments = 7 * torch.tensor(np.stack([np.ones(50), latencies.mean(), latencies.var() + latencies.mean() ** 2]))
    for share in (0.5, 0.99):
        expected = [np.interp(share, below, edges) for below in latencies.cdf(edges[:, None]).T]
        np.testing.assert_allclose(histograms.quantile(histogram, share, *moments), expected, rtol=1e-4)


@pytest.mark.parametrize("histogram", [histograms.VLLM_WAIT, histograms.TGI_WAIT], ids=["vllm", "tgi"])
def test_the_quantile_of_erlang_s_waits_is_interpolated_in_its_bucket(histogram):
    rng, edges = np.random.default_rng(0), np.array([0, *histogram.edges])
    chances, means = rng.uniform(0.01, 1, 50), 10 ** rng.uniform(-1, 1.3, 50)
    moments = 7 * torch.tensor(np.stack([np.ones(50), chances * means, 2 * chances * means**2]))
    below = np.where(edges[:, None] > 0, 1 - chances * np.exp(-edges[:, None] / means), 0)
    expected = [np.interp(0.95, each, edges) for each in below.T]
    np.testing.assert_allclose(histograms.quantile(histogram, 0.95, *moments), expected, rtol=1e-6)


@pytest.mark.parametrize("routing", ["shared", "random"])
def test_the_queue_time_that_a_query_reads_is_near_that_of_the_requests(routing):
    fleet = ("env=inference", "env.slots_per_gpu=4", "workload.duration_s=10", "workload.durations=exponential")
    real, read = queue_times(8, *fleet, f"eval.routing={routing}", "env.job_arrival_rate=2.7", "workload.days=0.03")
    assert real > 1 and read == pytest.approx(real, rel=0.25)


@pytest.mark.parametrize(("op", "reduce"), [("mean_over", np.mean), ("max_over", max), ("min_over", min)])
def test_windows_match_those_of_separate_pods(op, reduce):
    """The match is exact until a pod goes, and again once it has left the window."""
    rng, rows, pods, gone, errors = np.random.default_rng(0), 8, [], [], []
    window = PodWindow(*torch.zeros(4, rows, 1, dtype=torch.float64))
    for step, ready in enumerate(np.repeat(rng.integers(2, 12, 30), rng.integers(1, 12, 30))):
        total = rng.normal(100, 10)
        pods, gone = pods[:ready] + [{} for _ in range(ready - len(pods))], gone + pods[ready:]
        for pod in pods:
            pod[step] = total / ready
        samples = [[value for at, value in pod.items() if at > step - rows] for pod in pods + gone]
        window, value = push_pods(op, window, *torch.tensor([[total], [ready]], dtype=torch.float64))
        errors.append(abs(value.item() / sum(map(reduce, filter(None, samples))) - 1))
        assert errors[-1] < 1e-9 or any(samples[ready:])
    assert np.mean(errors) < 0.02


def test_a_gpu_is_busy_while_any_request_runs():
    query = compile_query("avg(DCGM_FI_DEV_GPU_UTIL)")
    busy = [steady_value(query, steady_signals(*fleet, 1.0)) for fleet in ((1, 4, 1), (2, 4, 256), (340, 4, 256))]
    assert busy == pytest.approx([25, 100 * stats.poisson(0.5).sf(0), 100], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [("avg_time_queue_us", (), 5e5), ("queue_time_ms", (), 500), ("my_delay", ("queue_time",), 0.5)],
)
def test_a_gauge_of_queue_time_has_the_unit_of_its_name(tmp_path, name, given, expected):
    """Two replicas finish 16 requests a second, and 8 wait."""
    text = TEXTS["hpa_min_zero"].replace("requests_in_flight", name).replace("AverageValue, averageV", "Value, v")
    expression = expression_of(read(tmp_path, text, *given).rule.metric)
    assert steady_value(expression, steady_signals(40, 2, 16, 2.0)) == pytest.approx(expected)


def test_a_long_queue_gives_a_quantile_in_the_bucket_of_its_wait():
    assert 20 < steady_value(compile_query(WAIT), steady_signals(32 + 16 * 25, 2, 16, 2.0)) < 30


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        (f"avg({DONE})", "finished_reason"),
        (f"min({DONE})", "finished_reason"),
        (f"avg by (pod) ({DONE})", "finished_reason"),
        ("count(vllm:request_success_total)", "finished_reason"),
        (f"sum by (finished_reason) ({DONE})", "groups by"),
        ("count(up == 0)", "not ready"),
        ('sum(kube_pod_status_ready{condition="false"})', "condition"),
        ("min(avg_over_time(vllm:num_requests_running[1m]))", "sum over the pods first"),
        ("sum(rate(nv_inference_count[1m]))", "current_signal="),
        ("sum(rate(nv_inference_exec_count[1m]))", "current_signal="),
        ("sum(rate(tgi_batch_inference_count[1m]))", "current_signal="),
        (WAIT.replace(" by (le) ", ""), "drops the label le"),
        (WAIT.replace(" by ", " without "), "drops the label le"),
        ("scalar(sum(vllm:num_requests_running))", "gives a scalar"),
        ("(2 * scalar(sum(vllm:num_requests_running)))", "gives a scalar"),
        ("vector(scalar(vllm:num_requests_running))", "NaN"),
    ],
)
def test_a_query_that_would_be_misread_is_refused(query, cause):
    with pytest.raises(GpusimError, match=cause):
        compile_query(query)


def test_a_fleet_scales_on_queue_time_and_every_new_query_compiles(tmp_path, device, monkeypatch, caplog):
    monkeypatch.delattr(scan, "compiled")  # so that only a kernel can pass
    queries = (WAIT, "avg(max_over_time(DCGM_FI_DEV_GPU_UTIL[1m]))", "sum(avg_over_time(tgi_queue_size[3m]))")
    others = [Metric(query=query, type="Value", target=1e3, activation_signal="waiting") for query in queries]
    rule, runs = dataclasses.replace(read(tmp_path, TEXTS["queue_time"]).rule, other_metrics=others), []
    keys = ("env=inference", "workload=poisson", "workload.days=0.01", "env.initial_gpus=1", "eval.draws=1")
    for mode in (False, True):
        span = problem(*keys, "eval.warm_up_s=0", f"device={device}", f"compile={mode}").scored
        runs.append(rollout(span, build([rule], span.spec), EVERYTHING).timeline)
    assert "running eagerly" not in caplog.text and runs[0]["requested"].max() > 1
    torch.testing.assert_close(*runs)
