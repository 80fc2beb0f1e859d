"""This module tells from the name of a time series what it measures."""

import re
from typing import Literal, NamedTuple

from gpusim.settings.rules import Signal

# In the scope "pods", each ready pod exports its own share. In "one", the fleet has a single series. None is unknown.
Scope = Literal["pods", "one"] | None


class Series(NamedTuple):
    signal: str  # a `Signal` or a key of TOKEN_SIGNALS; or completion_rate, ready, requested, or a histogram's buckets
    scope: Scope = None
    is_counter: bool = False  # The signal is the counter's rate if this is set.
    is_mean: bool = False  # The single series has already been divided by the pods if this is set.
    is_share: bool | None = None  # A usage runs from 0 to 1 if this is True, and to 100 if False. None is unknown.


def _named(series: Series, *names: str) -> dict[str, Series]:
    return dict.fromkeys(names, series)


_ROUTERS = ("llm_d_epp", "inference_objective", "inference_model")  # llm-d's prefix and its two earlier ones
# These names have underscores in place of colons, as metrics adapters often serve them.
KNOWN: dict[str, Series] = {
    **_named(
        Series("running", "pods"), "vllm_num_requests_running", "sglang_num_running_reqs", "tgi_batch_current_size"
    ),
    **_named(Series("waiting", "pods"), "vllm_num_requests_waiting", "sglang_num_queue_reqs", "tgi_queue_size"),
    **_named(Series("waiting", "pods"), "nv_inference_pending_request_count", "inference_pool_per_pod_queue_size"),
    **_named(Series("arrival_rate", "pods", True), "tgi_request_count"),
    **_named(Series("completion_rate", "pods", True), "vllm_request_success_total", "sglang_num_requests_total"),
    **_named(Series("completion_rate", "pods", True), "tgi_request_success", "nv_inference_request_success"),
    **_named(Series("completion_rate", "pods", True), "vllm_e2e_request_latency_seconds_count", "nv_inference_count"),
    **_named(Series("utilisation", "pods", is_share=True), "nv_gpu_utilization"),
    **_named(Series("utilisation", "pods", is_share=False), "dcgm_fi_dev_gpu_util"),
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
    **_named(Series("ready", "pods"), "up", "kube_pod_status_ready"),
}
_HISTOGRAMS = {
    "ttft": ("vllm_time_to_first_token", "sglang_time_to_first_token"),
    "tpot": (
        *("vllm_request_time_per_output_token", "vllm_time_per_output_token", "vllm_inter_token_latency"),
        *("sglang_time_per_output_token", "sglang_inter_token_latency"),
    ),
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
    **{
        f"{name}_seconds_{part}": Series("completion_rate" if part == "count" else f"{latency}_{part}", "pods", True)
        for latency, names in _HISTOGRAMS.items()
        for name in names
        for part in ("count", "sum", "bucket")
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
_SATURATION = "llm_d_epp_flow_control_pool_saturation"  # This mean from 0 to 1 is not simulated.
_UNCLEAR = (
    r"latency|duration|_time|_seconds|token|byte|cache|memory|cpu|error|fail|preempt|abort|reject|drop|limit|max_"
)
_PATTERNS: dict[str, str] = {
    "concurrency": r"in_?flight|concurren|ongoing",
    "arrival_rate": r"per_second|(?<![a-z])[rq]ps(?![a-z])|requests?_rate",
    "waiting": r"waiting|queue|pending|backlog",
    "running": r"running",
    "utilisation": r"gpu_util|utili[sz]ation|duty_cycle",
}


def identify(name: str, in_rate: bool, given: Signal | None = None) -> Series | None:
    """Return what a series measures, or None if its name is unclear.

    `in_rate` says that the query takes its rate. `given` is the signal that the user says it measures.
    """
    name = re.sub(r"[^a-z0-9]+", "_", name.casefold())
    known, token_series = (
        next((series for key, series in table.items() if _is_named(name, key)), None) for table in (KNOWN, TOKEN_SERIES)
    )
    is_saturation = _is_named(name, _SATURATION)
    if given is not None:
        if is_saturation:
            return Series(given, "one", is_mean=True, is_share=True)
        if token_series is not None and token_series.is_share:
            return token_series._replace(signal=given)
        if known is not None:
            return known._replace(signal=given)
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
        return Series("arrival_rate", is_counter=True) if counts_requests else None
    is_mean = bool(re.search(r"_avg$|(^|_)average_", name))
    return Series(measured, "one" if is_mean else None, is_mean=is_mean, is_share=_is_share(name))


def _is_named(name: str, known: str) -> bool:
    """Return whether `name` is `known`. A monitoring service may add its own prefix, and the type as a suffix."""
    bare = re.sub(r"_(gauge|counter|unknown)$", "", name)
    return bare == known or ("_" in known and bare.endswith(f"_{known}"))


def _is_share(name: str) -> bool | None:
    return False if "percent" in name else True if re.search(r"_(ratio|fraction|share)$", name) else None
