"""This module gives each signal as a query on vLLM's own metrics."""

from gpusim.autoscalers.token_signals import LEVELS
from gpusim.settings.rules import Metric, Signal

_QUANTILE = "histogram_quantile(0.95, sum by (le) (rate(vllm:{}_seconds_bucket[1m])))"
# The query of a signal in LEVELS gives the mean over the pods, and the others give sums.
QUERIES: dict[Signal, str] = {
    "concurrency": "sum(vllm:num_requests_running) + sum(vllm:num_requests_waiting)",
    "running": "sum(vllm:num_requests_running)",
    "waiting": "sum(vllm:num_requests_waiting)",
    "kv_usage": "avg(vllm:kv_cache_usage_perc)",
    "token_rate": "sum(rate(vllm:prompt_tokens_total[1m])) + sum(rate(vllm:generation_tokens_total[1m]))",
    "ttft_p95": _QUANTILE.format("time_to_first_token"),
    "tpot_p95": _QUANTILE.format("request_time_per_output_token"),
}


def metric_on(signal: Signal, target: float) -> Metric:
    if signal not in QUERIES:
        return Metric(signal=signal, target=target)
    return Metric(
        signal=signal, query=QUERIES[signal], type="Value" if signal in LEVELS else "AverageValue", target=target
    )


def last_step_query(metric: Metric) -> str:
    """Return the query for a plain metric, which reads only the last step."""
    query = QUERIES[metric.signal].replace("rate(", "irate(")
    if (metric.aggregate == "mean") == (metric.signal in LEVELS):
        return query
    return f"({query}) {'/' if metric.aggregate == 'mean' else '*'} count(vllm:num_requests_running)"
