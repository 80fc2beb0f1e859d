"""This module computes the statistics that describe a trace, and the warnings that follow from them."""

import math
from typing import Any

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.binning import runs_of
from gpusim.traces.readers.burstiness import measured_cv, typical_cv
from gpusim.traces.readers.findings import Findings
from gpusim.traces.trace import Bins, Requests

WINDOWS_S = (1, 10, 60, 600, 3600, 86_400)
QUIET_LEAD_IN = 0.1  # A quiet start gives a warning if it is longer than this share of the span.
BUSY_SHARE, BUSY_ARRIVALS = 0.1, 20  # A busy interval has this share of the mean rate, and this many arrivals.


def as_bins(trace: Requests) -> Bins:
    """Count requests in the shortest round window that holds ten on average. The last bin takes the remainder."""
    window = next((each for each in WINDOWS_S if each * trace.total >= 10 * trace.span_s), WINDOWS_S[-1])
    edges = np.append(np.arange(max(1, math.floor(trace.span_s / window))) * float(window), trace.span_s or window)
    return Bins(edges, trace.counts_between(edges).astype(float))


def describe(
    trace: Requests | Bins, bins: Bins, tokens: dict[str, Bins], settings: WorkloadSettings, findings: Findings
) -> dict[str, Any]:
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
    _warn(trace, bins, gaps, zero_runs, settings, findings)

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
    settings: WorkloadSettings,
    findings: Findings,
) -> None:
    def summary(stretches: list[tuple[float, float]], what: str) -> str:
        start, length = max(stretches, key=lambda stretch: stretch[1])
        return f"{len(stretches):,} {what}, the longest {length:,.0f} s from {start:,.0f} s"

    if gaps and "gaps" in findings.detected and (settings.gaps or settings.zeros_are_gaps):
        findings.warn(f"{summary(gaps, 'gap(s)')}, filled by workload.gaps={findings.detected['gaps']}")
    elif gaps and "gaps" in findings.detected:
        fix = "add workload.gaps=interpolate if the monitoring was down, or workload.gaps=zero if nothing arrived"
        findings.ask(f"the load has {summary(gaps, 'gap(s)')}; {fix}", "gaps", is_for_all=True)
    elif gaps and isinstance(trace, Bins):
        findings.warn(f"{summary(gaps, 'gap(s) between rows')}, over which the counter's rise is spread")
    elif gaps and settings.gaps != "zero":
        fix = "export the whole log, or add workload.gaps=zero if nothing arrived"
        findings.ask(f"the log has {summary(gaps, 'gap(s) between rows')}; {fix}")
    if zero_runs and settings.zeros_are_gaps is None and settings.gaps != "zero":
        fix = "add workload.zeros_are_gaps=true if the monitoring was down, or =false if nothing arrived"
        text = f"the load has {summary(zero_runs, 'run(s) of zeros')}; {fix}"
        findings.ask(text) if _has_outage(bins, zero_runs) else findings.warn(text)
    lead_in = bins.edges[np.searchsorted(bins.counts.cumsum(), 0.005 * bins.total)]
    if lead_in > QUIET_LEAD_IN * trace.span_s:
        findings.warn(f"the first {lead_in:,.0f} s hold under 0.5% of the arrivals; consider cutting them")


def _has_outage(bins: Bins, zero_runs: list[tuple[float, float]]) -> bool:
    """Return whether a run of zeros starts and ends too abruptly to be a lull in the traffic."""
    starts, lengths = np.array(zero_runs).T
    rates = np.pad(bins.counts / np.diff(bins.edges), 1, constant_values=np.inf)
    before, after = (np.searchsorted(bins.edges, times - 1e-6) for times in (starts, starts + lengths))
    around = np.minimum(rates[before], rates[after + 1])
    is_busy = np.isfinite(around) & (around >= BUSY_SHARE * bins.total / bins.span_s)
    return bool((is_busy & (around * np.median(np.diff(bins.edges)) >= BUSY_ARRIVALS)).any())


def _stretches(stretches: list[tuple[float, float]]) -> dict[str, Any]:
    longest = sorted(stretches, key=lambda stretch: -stretch[1])[:5]
    return {
        "count": len(stretches),
        "total_s": sum(length for _, length in stretches),
        "longest": [{"start_s": start, "length_s": length} for start, length in longest],
    }
