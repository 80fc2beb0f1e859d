"""This module measures what stays the same over a fleet's days, such as its cold start and its requests' sizes."""

import math
import re

import numpy as np

from gpusim.traces.prometheus import queries
from gpusim.traces.prometheus.client import Series
from gpusim.traces.prometheus.pods import Pods
from gpusim.traces.prometheus.processes import replica_of
from gpusim.traces.prometheus.source import SHORTEST_WINDOW_S, Days, window_of
from gpusim.traces.prometheus.steps import Steps

FEWEST_STARTS = 3  # Fewer starts do not show their spread.
WINDOWS, LONGEST_WINDOW_S = 48, 3600


def measure(source: Days, steps: Steps) -> dict[str, float]:
    """Return each measure that the server has the series for."""
    times, columns, pods = _windows(source, steps), steps.columns, Pods(source, steps.servers)
    requests = np.nansum(columns["requests"])

    def mean(name: str, weights: np.ndarray) -> float | None:
        values = source.values(name, times)
        weights = np.bincount(np.searchsorted(times, steps.times, side="right"), np.nan_to_num(weights), len(times))
        weights *= ~np.isnan(values)
        return float(np.nan_to_num(values) @ weights / weights.sum()) if weights.any() else None

    def per_request(name: str) -> float | None:
        has_both = ~np.isnan(columns.get(name, np.nan) + columns["requests"])
        counted = columns["requests"][has_both].sum()
        return float(columns[name][has_both].sum() / counted) or None if counted else None

    starts = source.series("start_s", times) if "start_s" in source.own else pods.starts_s(times)
    starts_s = np.array([shortest for each in starts if (shortest := each.values.min()) > 0])
    found = {
        "requests_per_s": requests / np.isfinite(columns["requests"]).sum() / source.step_s,
        "peak_requests_per_s": np.nanmax(columns["requests"]) / source.step_s,
        "tokens_in": per_request("tokens_in"),
        "tokens_out": per_request("tokens_out"),
        "duration_s": mean("duration_s", columns["requests"]) or None,
        **{
            f"{name}_sigma": None if query in source.own else _sigma(source.series(f"{name}_buckets", times))
            for name, query in (("tokens_in", "tokens_in"), ("tokens_out", "tokens_out"), ("duration", "duration_s"))
        },
        "prefix_hit_rate": mean("prefix_hit_rate", columns.get("tokens_in", columns["requests"])),
        "p95_latency_s": _median(columns.get("latency_s", np.empty(0))),
        "p95_tpot_s": _median(source.values("tpot_s", times)),
        "starts": len(starts_s) or None,
        "cold_start_s": starts_s.mean() if len(starts_s) else None,
        "cold_start_sigma": np.log(starts_s).std(ddof=1) if len(starts_s) >= FEWEST_STARTS else None,
        "gpus_per_replica": pods.gpus(times),
        "kv_cache_tokens": _cache_tokens(source, steps.servers, times),
    }
    if "replicas" in columns:
        found |= {"fewest_replicas": np.nanmin(columns["replicas"]), "most_replicas": np.nanmax(columns["replicas"])}
    return {name: _rounded(value) for name, value in found.items() if value is not None}


def _windows(source: Days, steps: Steps) -> np.ndarray:
    """Return the ends of long windows that cover the steps. Means need no finer ones."""
    first, last = int(steps.times[0]), int(steps.times[-1]) + source.step_s
    length = min(max(SHORTEST_WINDOW_S, (last - first) // WINDOWS), LONGEST_WINDOW_S)
    return np.arange(last, first - length, -length)[::-1][(last - first > length) :]


def _sigma(buckets: list[Series]) -> float | None:
    """Return the standard deviation of a histogram's logarithms, less the part that its buckets' widths add."""
    below: dict[float, float] = {}
    for each in (each for each in buckets if re.fullmatch(r"\+Inf|\d+\.?\d*(e[-+]?\d\d?)?", each.labels.get("le", ""))):
        bound = float(each.labels["le"])  # Prometheus 2 and 3 spell a whole number differently.
        below[bound] = below.get(bound, 0.0) + each.values.sum()
    bounds = np.array(sorted(bound for bound in below if 0 < bound < math.inf))
    if len(bounds) < 2 or not below.get(math.inf):
        return None
    shares = np.diff([0, *(below[bound] for bound in bounds), below[math.inf]]).clip(0) / below[math.inf]
    if shares[0] + shares[-1] > 0.2:  # The open buckets at the ends do not say where their requests lie.
        return None
    edges = np.log([bounds[0] / 2, *bounds, bounds[-1] * 2])
    middles = (edges[1:] + edges[:-1]) / 2
    return math.sqrt(max(0.0, shares @ ((middles - shares @ middles) ** 2 - np.diff(edges) ** 2 / 12)))


def _cache_tokens(source: Days, servers: list[Series], times: np.ndarray) -> int | None:
    """Return the KV cache of the server that ran last. vLLM gives it in the labels of a series with no model name."""
    matchers = [each for each in source.matchers if not re.match(r"(model_name|finished_reason)\W", each)]
    own, window_s = {replica_of(each.labels) for each in servers}, window_of(times)
    found = source.ask("cache_config", queries.VLLM["cache_config"], times, window_s, matchers) if own else []
    if not (found := [each for each in found if replica_of(each.labels) in own]):
        return None
    labels = max(found, key=lambda each: (each.times[-1], each.times[0])).labels
    sizes = {key: int(text) for key, text in labels.items() if re.fullmatch(r"[0-9]{1,12}", text)}
    return sizes.get("kv_cache_size_tokens") or sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0) or None


def _median(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmedian(values))


def _rounded(value: float) -> float:
    return round(value) if value >= 1000 or value % 1 == 0 else float(f"{value:.4g}")
