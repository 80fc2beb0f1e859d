"""This module computes the statistics that describe a trace, and the warnings that follow from them."""

import math
from typing import Any

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.binning import runs_of
from gpusim.traces.readers.burstiness import measured_cv, typical_cv
from gpusim.traces.readers.findings import Findings
from gpusim.traces.trace import Bins, Requests

WINDOWS_S = (1, 10, 60, 600, 3600, 86_400)
QUIET_LEAD_IN = 0.1  # A quiet start gives a warning if it is longer than this share of the span.


def as_bins(trace: Requests) -> Bins:
    """Count requests in the shortest round window that holds ten on average. The last bin takes the remainder."""
    window = next((each for each in WINDOWS_S if each * trace.total >= 10 * trace.span_s), WINDOWS_S[-1])
    edges = np.append(np.arange(max(1, math.floor(trace.span_s / window))) * float(window), trace.span_s or window)
    return Bins(edges, trace.counts_between(edges).astype(float))


def describe(trace: Requests | Bins, bins: Bins, tokens: dict[str, Bins], findings: Findings) -> dict[str, Any]:
    if trace.span_s == 0 and trace.total > 1:
        raise GpusimError("every row of the trace has the same time; check workload.time_column")
    widths = np.diff(bins.edges)
    rates, mean_rate = bins.counts / widths, trace.total / bins.span_s
    if isinstance(trace, Requests):
        is_long = np.diff(trace.times) > max(60.0, 0.02 * trace.span_s, 20 * trace.span_s / trace.total)
        gaps, zero_runs, cv = runs_of(is_long, trace.times), [], measured_cv(trace.times, is_long)
    else:
        gaps, cv = sorted(set(findings.gaps)), typical_cv(bins)
        in_gap = np.zeros(len(bins.edges) + 1, dtype=int)
        for start, length in gaps:
            np.add.at(in_gap, np.searchsorted(bins.edges, [start - 1e-6, start + length - 1e-6]), [1, -1])
        zero_runs = runs_of((bins.counts == 0) & (in_gap.cumsum()[:-2] == 0), bins.edges)
    _warn(trace, bins, gaps, zero_runs, findings)

    description = {
        "detected": findings.detected,
        "rows_read": findings.rows_read,
        "rows_used": findings.rows_used,
        "rows_dropped": [entry.as_dict() for entry in findings.dropped.values()],
        "rows_patched": [entry.as_dict() for entry in findings.patched.values()],
        "total_arrivals": round(trace.total, 6),
        "span_s": round(trace.span_s, 6),
        "mean_rate_per_s": trace.total / trace.span_s if trace.span_s else None,
        "peak_rate_per_s": max(float(rates.max()), mean_rate),  # Rounding could put the mean above the peak.
        "rate_window_s": float(np.median(widths)),
        "burstiness": float(np.sqrt(np.average((rates - mean_rate) ** 2, weights=widths)) / mean_rate)
        if mean_rate
        else None,
        "arrival_cv": cv,
        "gaps": _stretches(gaps),
        "zero_runs": _stretches(zero_runs),
    }
    if isinstance(trace, Requests) and trace.durations is not None:
        description["mean_duration_s"] = float(trace.durations.mean())
        if trace.gpus is not None:
            description |= {
                "gpu_hours": float(trace.durations @ trace.gpus) / 3600,
                "widest_job_gpus": int(trace.gpus.max()),
            }
    description |= {f"mean_{role}": each.total / bins.total for role, each in tokens.items()}
    return description | {"warnings": findings.warnings}


def _warn(
    trace: Requests | Bins,
    bins: Bins,
    gaps: list[tuple[float, float]],
    zero_runs: list[tuple[float, float]],
    findings: Findings,
) -> None:
    def summary(stretches: list[tuple[float, float]], what: str) -> str:
        start, length = max(stretches, key=lambda stretch: stretch[1])
        return f"{len(stretches):,} {what}, the longest {length:,.0f} s from {start:,.0f} s"

    if gaps and "gaps" in findings.detected:
        other = "interpolate" if findings.detected["gaps"] == "zero" else "zero"
        findings.warn(
            f"{summary(gaps, 'gap(s)')}, filled by workload.gaps={findings.detected['gaps']}; the other rule is {other}"
        )
    elif gaps:
        findings.warn(f"{summary(gaps, 'gap(s) between rows')}; check that the log is whole")
    if zero_runs:
        findings.warn(
            f"{summary(zero_runs, 'run(s) of zeros')}; "
            "if monitoring was down rather than traffic, add workload.zeros_are_gaps=true"
        )
    lead_in = bins.edges[np.searchsorted(bins.counts.cumsum(), 0.005 * bins.total)]
    if lead_in > QUIET_LEAD_IN * trace.span_s:
        findings.warn(f"the first {lead_in:,.0f} s hold under 0.5% of the arrivals; consider cutting them")


def _stretches(stretches: list[tuple[float, float]]) -> dict[str, Any]:
    longest = sorted(stretches, key=lambda stretch: -stretch[1])[:5]
    return {
        "count": len(stretches),
        "total_s": sum(length for _, length in stretches),
        "longest": [{"start_s": start, "length_s": length} for start, length in longest],
    }
