"""This module tells from the name of a time series what it measures."""

import re
from typing import Literal, NamedTuple

from gpusim.autoscalers import histograms
from gpusim.autoscalers.histograms import Histogram
from gpusim.settings.rules import Measured

# In the scope "pods", each ready pod exports its own share. In "one", the fleet has a single series. None is unknown.
Scope = Literal["pods", "one"] | None


class Series(NamedTuple):
    signal: str  # a `Measured` or a key of TOKEN_SIGNALS; or completion_rate, errors, ready, requested or buckets
    scope: Scope = None
    is_counter: bool = False  # The signal is the counter's rate if this is set.
    is_mean: bool = False  # The single series has already been divided by the pods if this is set.
    is_share: bool | None = None  # A usage runs from 0 to 1 if this is True, and to 100 if False. None is unknown.
    unit: float = 1.0  # A time is counted in this many parts of a second.
    split_by: Literal["gpu", "outcome"] | None = None  # A pod exports one series for each of these.
    histogram: Histogram | None = None  # the histogram whose buckets these are


def _named(series: Series, *names: str) -> dict[str, Series]:
    return dict.fromkeys(names, series)


def _timed(total: str, name: str, histogram: Histogram | None = None, scope: Scope = "pods") -> dict[str, Series]:
    """Return the series of a histogram of requests, whose sum grows at the rate of the signal `total`.

    By Little's law, the seconds that requests spend in a state grow at the number of requests in it.
    """
    series = {f"{name}_sum": Series(total, scope, True), f"{name}_count": Series("completion_rate", scope, True)}
    return series | ({f"{name}_bucket": Series("buckets", scope, True, histogram=histogram)} if histogram else {})


_GPU = Series("gpu_busy", "pods", split_by="gpu")
_ROUTERS = ("llm_d_epp", "inference_objective", "inference_model")  # llm-d's prefix and its two earlier ones
# These names have underscores in place of colons, as metrics adapters often serve them.
KNOWN: dict[str, Series] = {
    **_named(
        Series("running", "pods"), "vllm_num_requests_running", "sglang_num_running_reqs", "tgi_batch_current_size"
    ),
    **_named(Series("waiting", "pods"), "vllm_num_requests_waiting", "sglang_num_queue_reqs", "tgi_queue_size"),
    **_named(Series("waiting", "pods"), "nv_inference_pending_request_count", "inference_pool_per_pod_queue_size"),
    **_named(Series("arrival_rate", "pods", True), "tgi_request_count"),
    **_named(Series("completion_rate", "pods", True), "sglang_num_requests_total"),
    **_named(Series("completion_rate", "pods", True, split_by="outcome"), "vllm_request_success_total"),
    **_named(Series("completion_rate", "pods", True), "tgi_request_success", "nv_inference_request_success"),
    **_named(_GPU._replace(is_share=True), "nv_gpu_utilization", "dcgm_fi_prof_gr_engine_active"),
    **_named(_GPU._replace(is_share=False), "dcgm_fi_dev_gpu_util", "dcgm_gpu_utilization"),
    **_named(Series("waiting", "pods", True, unit=1e6), "nv_inference_queue_duration_us"),
    **_named(Series("concurrency", "pods", True, unit=1e6), "nv_inference_request_duration_us"),
    **_timed("waiting", "vllm_request_queue_time_seconds", histograms.VLLM_WAIT),
    **_timed("waiting", "sglang_queue_time_seconds"),
    **_timed("waiting", "tgi_request_queue_duration", histograms.TGI_WAIT),
    **_timed("running", "vllm_request_inference_time_seconds"),
    **_timed("running", "tgi_request_inference_duration"),
    **_timed("concurrency", "vllm_e2e_request_latency_seconds"),
    **_timed("concurrency", "sglang_e2e_request_latency_seconds"),
    **_timed("concurrency", "tgi_request_duration"),
    **_timed("waiting", "llm_d_epp_flow_control_request_queue_duration_seconds", scope="one"),
    **_timed("concurrency", "llm_d_epp_request_duration_seconds", scope="one"),
    **_named(Series("waiting", "pods"), "llm_d_epp_per_endpoint_queue_size"),
    **_named(Series("errors", "one", True), *(f"{router}_request_error_total" for router in _ROUTERS)),
    **_named(Series("arrival_rate", "one", True), "vllm_num_incoming_requests_total"),  # vLLM's router exports it.
    **_named(Series("arrival_rate", "one", True), *(f"{router}_request_total" for router in _ROUTERS)),
    **_named(
        Series("concurrency", "one"), "llm_d_epp_request_running", *(f"{r}_running_requests" for r in _ROUTERS[1:])
    ),
    **_named(
        Series("waiting", "one"), "llm_d_epp_flow_control_queue_size", "inference_extension_flow_control_queue_size"
    ),
    **_named(
        Series("waiting", "one", is_mean=True), "llm_d_epp_average_queue_size", "inference_pool_average_queue_size"
    ),
    **_named(Series("ready", "one"), "llm_d_epp_ready_endpoints", "inference_pool_ready_pods"),
    **_named(Series("ready", "one"), *(f"kube_deployment_status_replicas_{how}" for how in ("ready", "available"))),
    **_named(Series("requested", "one"), "kube_deployment_status_replicas", "kube_deployment_spec_replicas"),
    **_named(Series("requested", "one"), "kube_horizontalpodautoscaler_status_current_replicas"),
    **_named(Series("ready", "pods"), "up", "kube_pod_status_ready"),  # A pod that is starting exports 0.
}
_HISTOGRAMS = {
    "vllm_time_to_first_token": histograms.VLLM_TTFT,
    "vllm_request_time_per_output_token": histograms.VLLM_TPOT,
    "vllm_time_per_output_token": histograms.VLLM_TPOT,
    "vllm_inter_token_latency": histograms.VLLM_TPOT,
    "sglang_time_to_first_token": histograms.SGLANG_TTFT,
    "sglang_time_per_output_token": histograms.SGLANG_TPOT,
    "sglang_inter_token_latency": histograms.SGLANG_TPOT,
}
# Only env=llm has these series. In another env, the user may let one stand for another signal.
TOKEN_SERIES: dict[str, Series] = {
    **_named(
        Series("kv_usage", "pods", is_share=True),
        *("vllm_kv_cache_usage_perc", "vllm_gpu_cache_usage_perc", "sglang_token_usage"),
    ),
    **_named(
        Series("kv_usage", "one", is_mean=True, is_share=True),
        *("llm_d_epp_average_kv_cache_utilization", "inference_pool_average_kv_cache_utilization"),
    ),
    **_named(Series("prompt_token_rate", "pods", True), "vllm_prompt_tokens_total", "sglang_prompt_tokens_total"),
    **_named(
        Series("output_token_rate", "pods", True), "vllm_generation_tokens_total", "sglang_generation_tokens_total"
    ),
    **_named(Series("prompt_token_rate", "pods", True), "vllm_prefix_cache_queries_total"),  # Every token is looked up.
    **_timed("prompt_token_rate", "vllm_request_prompt_tokens"),
    **_timed("output_token_rate", "vllm_request_generation_tokens"),
    **_timed("prompt_token_rate", "llm_d_epp_request_input_tokens", scope="one"),
    **_timed("output_token_rate", "llm_d_epp_request_output_tokens", scope="one"),
    **_timed("ttft_sum", "llm_d_epp_request_ttft_seconds", scope="one"),
    **_timed("tpot_sum", "llm_d_epp_request_streaming_tpot_seconds", scope="one"),
    **{
        key: series
        for name, histogram in _HISTOGRAMS.items()
        for key, series in _timed(f"{histogram.latency.lower()}_sum", f"{name}_seconds", histogram).items()
    },
}
_TOKEN_PATTERNS = {
    "kv_usage": r"kv_?cache.*(usage|utili[sz]ation)",
    "output_token_rate": r"(output|generat[a-z]+|completion)_tokens?_(per_s|rate)",
    "prompt_token_rate": r"(input|prompt)_tokens?_(per_s|rate)",
    "token_rate": r"tokens?_(per_s|rate)",
    "ttft_p95": r"(?=.*p95).*(ttft|first_token)(?!.*(_ms|milli))",
    "tpot_p95": r"(?=.*p95).*(tpot|per_output_token)(?!.*(_ms|milli))",
}
_QUEUE_TIME = r"(?!.*(p\d\d|quantile|max|total|_sum|_count|_bucket)).*((queue|wait|waiting)_(time|duration)|time_queue)"
_UNITS = {1e6: r"_(us|micro(second)?s)(_|$)", 1e3: r"_(ms|milli(second)?s)(_|$)", 1.0: r"_(s|seconds)(_|$)"}
_SATURATION = "llm_d_epp_flow_control_pool_saturation"  # This mean from 0 to 1 is not simulated.
_UNCLEAR = (
    r"latency|duration|_time|_seconds|token|byte|cache|memory|cpu|error|fail|preempt|abort|reject|drop|limit|max_"
    r"|prefill|decode|_bucket$"
    r"|nv_inference_count|exec_count|batch.*_count"  # These count batches or their items, and not requests.
)
_PATTERNS: dict[str, str] = {
    "concurrency": r"in_?flight|concurren|ongoing",
    "arrival_rate": r"per_second|(?<![a-z])[rq]ps(?![a-z])|requests?_rate",
    "waiting": r"waiting|queue|pending|backlog",
    "running": r"running",
    "gpu_busy": r"gpu_util|duty_cycle",
    "utilisation": r"utili[sz]ation",
}


def identify(name: str, in_rate: bool, given: Measured | None = None) -> Series | None:
    """Return what a series measures, or None if its name is unclear.

    `in_rate` says that the query takes its rate. `given` is the signal that the user says it measures.
    """
    name = re.sub(r"[^a-z0-9]+", "_", name.casefold())
    known, token_series = (
        next((series for key, series in table.items() if _is_named(name, key)), None) for table in (KNOWN, TOKEN_SERIES)
    )
    is_saturation = _is_named(name, _SATURATION)
    unit = next((unit for unit, pattern in _UNITS.items() if re.search(pattern, name)), None)
    if given == "queue_time" or (unit and not given and not in_rate and re.match(_QUEUE_TIME, name)):
        return Series("queue_time", unit=unit or 1.0)
    if given is not None:
        if is_saturation:
            return Series(given, "one", is_mean=True, is_share=True)
        if token_series is not None and token_series.is_share:
            return token_series._replace(signal=given)
        if known is not None:
            return known._replace(signal=given, histogram=None)
        return Series(given, is_counter=in_rate and given in ("arrival_rate", "token_rate"), is_share=_is_share(name))
    if known or token_series or is_saturation:
        return known or token_series
    if measured := next((each for each, pattern in _TOKEN_PATTERNS.items() if re.search(pattern, name)), None):
        is_mean = name.endswith("_avg") or (measured.endswith("p95") and not name.endswith("_sum"))
        return Series(measured, "one" if is_mean else None, is_mean=is_mean, is_share=_is_share(name))
    if in_rate and re.search(r"request.*(duration|latency).*_count$", name) and "token" not in name:
        return Series("completion_rate", is_counter=True)
    if re.search(_UNCLEAR, name):
        return None
    measured = next((each for each, pattern in _PATTERNS.items() if re.search(pattern, name)), None)
    if measured is None:
        counts_requests = in_rate and re.search(r"req|http|call|quer|rq_|message|job|predict|inference", name)
        return Series("arrival_rate", is_counter=True) if counts_requests and not name.endswith("_sum") else None
    is_mean = bool(re.search(r"_avg$|(^|_)average_", name))
    return Series(measured, "one" if is_mean else None, is_mean=is_mean, is_share=_is_share(name))


def _is_named(name: str, known: str) -> bool:
    """Return whether `name` is `known`. A monitoring service may add its own prefix, and the type as a suffix."""
    bare = re.sub(r"_(gauge|counter|unknown)$", "", name)
    return bare == known or ("_" in known and bare.endswith(f"_{known}"))


def _is_share(name: str) -> bool | None:
    return False if "percent" in name else True if re.search(r"_(ratio|fraction|share)$", name) else None
