"""This module parses the results of `vllm bench serve`, GuideLLM and AIPerf, and the rows of a plain table."""

import math
import statistics
from collections.abc import Iterator
from typing import Any

from gpusim.fitting.calibration.measurements import Request, Run
from gpusim.traces.readers.names import SECONDS, UNIT_WORDS

Record = dict[str, Any]
TABLE_COLUMNS = (
    *("input_tokens", "output_tokens", "request_rate", "concurrency", "ttft_ms", "tpot_ms"),
    *("completed_per_s", "duration_s", "arrival_s"),
)


def measured_in(record: Record) -> Iterator[Run | Request]:
    """Yield the runs or requests in a record. A record of an unknown tool yields nothing."""
    if isinstance(record.get("benchmarks"), list):
        yield from map(_guidellm, record["benchmarks"])
    elif "Successful Time to first token ms mean" in record:
        yield _flat_guidellm(record)
    elif "total_input_tokens" in record and "completed" in record:
        yield _vllm(record)
    elif "input_config" in record and "request_throughput" in record:
        yield _aiperf(record)
    elif "first_token_ts" in record:
        yield _timed_request(record)
    elif "ttft_ms" in record:
        yield _row(record)


def model_in(record: Record) -> str | None:
    names = ("model_id", "model_names", "model")
    model = _find({key: each for key, each in record.items() if key in (*names, "input_config")}, *names)
    if model is None and isinstance(record.get("benchmarks"), list) and record["benchmarks"]:
        model = _find(record["benchmarks"][0].get("config") or {}, "model")
    return model and str(model[0] if isinstance(model, list) else model)


def limits_in(record: Record) -> dict[str, int]:
    """Return the limits in vLLM's engine arguments, or in keys that `vllm bench serve --metadata` added."""
    keys = {
        "max_num_seqs": ("max_num_seqs",),
        "max_num_batched_tokens": ("max_num_batched_tokens",),
        "kv_cache_tokens": ("kv_cache_tokens", "num_kv_tokens"),
        "gpus_per_replica": ("gpus_per_replica", "tensor_parallel_size"),
    }
    found = {key: _number(_find(record, *names)) for key, names in keys.items()}
    return {key: int(value) for key, value in found.items() if 1 <= value < 2**31}


def _vllm(record: Record) -> Run:
    def number(key: str) -> float:
        return _number(record.get(key))

    completed, asked = number("completed") or math.nan, number("num_prompts") or math.nan
    rate, clients = number("request_rate"), number("max_concurrency")
    run = Run(
        number("total_input_tokens") / completed,
        number("total_output_tokens") / completed,
        number("mean_ttft_ms") / 1e3,
        number("mean_tpot_ms") / 1e3,
        completed_per_s=number("request_throughput"),
        duration_s=number("duration"),
        input_spread=statistics.pstdev(record.get("input_lens") or [0]),
        output_spread=statistics.pstdev(record.get("output_lens") or [0]),
        is_poisson=not number("burstiness") > 4,
        failed_share=1 - completed / asked,
    )
    return _under_load(run, rate, asked if math.isinf(rate) and math.isnan(clients) else clients)


def _guidellm(benchmark: Record) -> Run:
    metrics, strategy = benchmark["metrics"], (benchmark.get("config") or benchmark["args"])["strategy"]

    def number(name: str, statistic: str = "mean", of: str = "successful") -> float:
        return _number(((metrics.get(name) or {}).get(of) or {}).get(statistic))

    totals = metrics.get("request_totals") or benchmark.get("request_totals") or {}
    run = Run(
        number("prompt_token_count"),
        number("output_token_count"),
        number("time_to_first_token_ms") / 1e3,
        number("inter_token_latency_ms") / 1e3,  # Its time_per_output_token_ms includes the first token.
        completed_per_s=number("requests_per_second"),
        duration_s=_number(benchmark.get("duration")),
        input_spread=number("prompt_token_count", "std_dev"),
        output_spread=number("output_token_count", "std_dev"),
        is_cut_off=bool(totals.get("incomplete")),
        failed_share=_number(totals.get("errored")) / (_number(totals.get("total")) or 1),
    )
    level = _number(strategy.get("rate") or strategy.get("streams") or strategy.get("max_concurrency"))
    return _with_strategy(run, strategy["type_"], level, number("request_concurrency", of="total"))


def _flat_guidellm(record: Record) -> Run:
    def number(name: str) -> float:
        return _number(record.get(name))

    def spread(name: str) -> float:
        ranks = record.get(f"Successful {name} token count [min, 0.1, 1, 5, 10, 25, 75, 90, 95, 99, max]")
        # From the 10th to the 90th percentile, a normal or a uniform distribution spans about 2.7 deviations.
        return (ranks[7] - ranks[4]) / 2.7 if isinstance(ranks, list) else 0.0

    run = Run(
        number("Successful Prompt token count mean"),
        number("Successful Output token count mean"),
        number("Successful Time to first token ms mean") / 1e3,
        number("Successful Inter token latency ms mean") / 1e3,
        completed_per_s=number("Successful Requests per second mean"),
        duration_s=number("Duration"),
        input_spread=spread("Prompt"),
        output_spread=spread("Output"),
        is_cut_off=number("Incomplete Requests") > 0,
        failed_share=number("Errored Requests") / (number("Total Requests") or 1),
    )
    kind, _, level = record["Name"].partition("@")
    return _with_strategy(run, kind, _number(level), number("Total Request concurrency mean"))


def _with_strategy(run: Run, kind: str, level: float, mean_clients: float) -> Run:
    if kind in ("constant", "poisson"):
        return run._replace(request_rate=level, is_poisson=kind == "poisson")
    return run._replace(concurrency={"synchronous": 1, "concurrent": level}.get(kind, mean_clients))


def _aiperf(record: Record) -> Run:
    def number(name: str, statistic: str = "avg") -> float:
        metric = record.get(name) or {}
        return _number(metric.get(statistic)) * SECONDS[UNIT_WORDS.get(metric.get("unit", ""), "s")]

    config, failed = record["input_config"], number("error_request_count")
    is_whole = not record.get("was_cancelled") and record.get("is_complete") is not False
    run = Run(
        number("input_sequence_length"),
        number("output_sequence_length"),
        number("time_to_first_token"),
        number("inter_token_latency"),
        completed_per_s=number("request_throughput"),
        duration_s=number("benchmark_duration"),
        input_spread=number("input_sequence_length", "std"),
        output_spread=number("output_sequence_length", "std"),
        is_poisson=_find(config, "request_rate_mode", "arrival_pattern", "type") != "constant",
        failed_share=failed / ((failed + number("request_count")) or 1) if is_whole else 1.0,
    )
    return _under_load(run, _number(_find(config, "request_rate", "rate")), _number(_find(config, "concurrency")))


def _row(record: Record) -> Run | Request:
    cells = {name: _number(record.get(name)) for name in TABLE_COLUMNS}
    common = (cells["input_tokens"], cells["output_tokens"], cells["ttft_ms"] / 1e3, cells["tpot_ms"] / 1e3)
    if "arrival_s" in record:
        return Request(cells["arrival_s"], *common)
    run = Run(*common, completed_per_s=cells["completed_per_s"], duration_s=cells["duration_s"])
    run = run._replace(is_cut_off=run.duration_s > 0 and run.completed_per_s > 0)
    return _under_load(run, cells["request_rate"], cells["concurrency"])


def _timed_request(record: Record) -> Request:
    """Parse a request with vLLM's own timestamps. Its `arrival_time` is on another clock, and is not used."""
    queued, first, last = (_number(record.get(f"{name}_ts")) for name in ("queued", "first_token", "last_token"))
    prompt, output = _number(record.get("input_toks")), _number(record.get("output_toks"))
    return Request(queued, prompt, output, first - queued, (last - first) / max(output - 1, 1))


def _under_load(run: Run, rate: float, clients: float) -> Run:
    """Give the run a rate or a concurrency. A limit on clients counts only if the rate would have exceeded it."""
    in_flight = rate * (run.ttft_s + run.output_tokens * run.tpot_s)
    is_closed = clients >= 1 and not 0 < in_flight < clients
    return run._replace(concurrency=clients) if is_closed else run._replace(request_rate=rate)


def _find(node: Any, *names: str, depth: int = 5) -> Any:
    """Find one of these keys at any depth. Lists are searched backwards, as the last phase is the measured one."""
    if isinstance(node, list):
        children = [each for each in node[:-9:-1] if isinstance(each, dict)]
    elif isinstance(node, dict):
        if found := [node[name] for name in names if node.get(name) and not isinstance(node[name], dict)]:
            return found[0]
        children = [each for key, each in node.items() if "warmup" not in key]
    else:
        return None
    return next(filter(None, (_find(each, *names, depth=depth - 1) for each in children)), None) if depth else None


def _number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
