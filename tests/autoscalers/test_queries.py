"""These tests check PromQL against values worked out from what Prometheus would return."""

import numpy as np
import pytest
import torch

from gpusim import GpusimError
from gpusim.autoscalers.catalogue import build
from gpusim.autoscalers.hpa.rule import Hpa
from gpusim.autoscalers.queries.promql import compile_query
from gpusim.settings.rules import HpaSettings, Metric
from tests.helpers import problem

SPEC = problem("env=inference", "workload.days=0.01").spec
RNG = np.random.default_rng(0)
WAITING, RUNNING, ARRIVALS = RNG.integers(0, 40, 12), RNG.integers(1, 48, 12), RNG.integers(0, 900, 12)
READY = np.append(RNG.integers(3, 6, 11), 4)


def last_value(query, given=None, ready=READY):
    """Return the query's value after 12 steps of 15 s."""
    rule = HpaSettings(min_replicas=1, max_replicas=9, metric=Metric(query=query, query_signal=given, target=1))
    policy, seen = build([rule], SPEC), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Hpa, "act", lambda self, settings, memory, obs: (seen.append(obs["query 0"].item()), memory))
        for step, row in enumerate(zip(WAITING, RUNNING, ARRIVALS, ready, ready + 2, strict=True)):
            names = ("time_step", "queue_size", "busy_slots", "incoming_jobs", "ready_gpus", "active_gpus")
            policy({name: torch.tensor([value]).int() for name, value in zip(names, (step, *row), strict=True)})
    return seen[-1]


W, R, RATE = WAITING[-1], RUNNING[-1], ARRIVALS / 15


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ('sum(vllm:num_requests_running{model_name="a"}) + sum(vllm:num_requests_waiting)', R + W),
        ("sum(sglang:num_running_reqs + sglang:num_queue_reqs)", R + W),
        ("avg by (namespace) (tgi_queue_size)", W / 4),
        ("max(sum by (pod) (nv_inference_pending_request_count))", np.ceil(W / 4)),
        ("2 * sum(tgi_batch_current_size) / count(up == 1) - 1", R / 2 - 1),
        ("sum(my_requests_in_flight) / kube_deployment_status_replicas", (R + W) / 6),
        ("sum(my_requests_in_flight) / scalar(count(kube_pod_info))", (R + W) / 6),
        ("sum(llm_d_epp_request_running)", R + W),
        ("max(inference_pool_average_queue_size) * max(inference_pool_ready_pods)", W),
        ("sum(rate(http_requests_total[2m]))", RATE[-8:].mean()),
        ('sum(irate(http_requests_total{code!~"5.."}[2m])) * 60', RATE[-1] * 60),
        ("sum(increase(llm_d_epp_request_total[1m] offset 30s))", ARRIVALS[-6:-2].sum()),
        ("rate(sum(http_requests_total)[45s:])", RATE[-3:].mean()),
        ("sum(rate(http_requests_total[1h]))", RATE.mean()),
        ("sum(rate(vllm:request_success_total[30s]))", RUNNING[-2:].mean() / 2),
        ("max_over_time(sum(vllm:num_requests_waiting)[1m:15s])", WAITING[-4:].max()),
        ("min_over_time(sum(vllm:num_requests_waiting)[1m:])", WAITING[-4:].min()),
        ("avg_over_time(avg(vllm:num_requests_running)[45s:])", (RUNNING / READY)[-3:].mean()),
        ("sum_over_time(sum(vllm:num_requests_waiting)[1m:30s])", 2 * WAITING[-4:].mean()),
        ("sum(vllm:num_requests_running > bool 0)", 4),
        ("sum(rate(vllm:num_incoming_requests_total[1m]) > bool 0)", 1),
        ("sum(vllm:num_requests_running) > 1000 or vector(7)", 7),
        ("clamp_min(round(sum(vllm:num_requests_running), 10), 5)", max(5, np.floor(R / 10 + 0.5) * 10)),
        ("avg(nv_gpu_utilization)", 1 - (1 - R / 64) ** 16),
        ("avg(DCGM_FI_DEV_GPU_UTIL)", 100 * (1 - (1 - R / 64) ** 16)),
    ],
)
def test_a_query_gives_what_prometheus_would(query, expected):
    assert last_value(query) == pytest.approx(expected)


def test_the_user_names_the_series_and_the_query_still_applies():
    assert last_value("avg(avg_over_time(busy_things[30s])) * 10", "running") == pytest.approx(
        RUNNING[-2:].mean() / 4 * 10
    )
    assert last_value("sum(increase(things_total[1m]))", "arrival_rate") == pytest.approx(ARRIVALS[-4:].sum())
    assert last_value("avg(vllm:kv_cache_usage_perc)", "utilisation") == pytest.approx(R / 64)
    assert last_value("sum(these) + sum(those)", "concurrency") == R + W


def test_with_no_pods_their_series_are_empty():
    router, pods, none = "sum(llm_d_epp_flow_control_queue_size)", "sum(vllm:num_requests_running)", READY * 0
    queries = (router, "sum(vllm:num_requests_waiting)", f"{router} + {pods}", f"{router} + ({pods} or vector(0))")
    assert [last_value(query, ready=none) for query in queries] == [W, 0, 0, W]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("histogram_quantile(0.95, sum by (le) (rate(vllm:request_success_total[1m])))", "histogram_quantile"),
        ("sum(rate(vllm:time_to_first_token_seconds_bucket[1m]))", "histogram_quantile"),
        ("sum(rate(vllm:num_preemptions_total[1m]))", "num_preemptions_total"),
        ("sum(vllm:request_success_total)", "without rate"),
        ("sum(rate(vllm:num_requests_waiting[1m]))", "of a gauge"),
        ("vllm:num_requests_waiting", "a series for each pod"),
        ("topk(2, vllm:num_requests_waiting)", "topk"),
        ("sum(deriv(vllm:num_requests_waiting[1m]))", "deriv"),
        ('sum(rate(http_requests_total{code=~"5.."}[1m]))', "by their code"),
        ("sum(my_queue > bool 0)", "their number is not known"),
        ("sum(sum_over_time(my_queue[1m]))", "how often it is scraped"),
        ("sum(avg_over_time(my_queue[7d]))", "looks back"),
        ("sum(my_queue) ^ 2", "operator"),
        ("sum(my_queue", "not valid PromQL"),
        ("1" + " + 1" * 100, "terms"),
        ("(" * 3000, "characters"),
    ],
    ids=lambda value: value[:40],
)
def test_what_cannot_be_modelled_is_refused_by_name(query, cause):
    with pytest.raises(GpusimError, match=cause):
        compile_query(query)
