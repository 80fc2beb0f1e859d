"""This module turns samples of counts, rates or counters into arrivals per interval."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.findings import Findings
from gpusim.traces.readers.rows import distinct
from gpusim.traces.trace import Bins

MAX_VALUE = 1e18
MAX_BINS = 50_000_000


class Series(NamedTuple):
    title: str
    times: np.ndarray
    values: np.ndarray  # the sampled values, with NaN for a missing one
    rows: np.ndarray
    cvs: np.ndarray | None = None  # the CV of the gaps between arrivals that each sample gives, or NaN

    def where(self, keep: np.ndarray) -> "Series":
        cvs = None if self.cvs is None else self.cvs[keep]
        return Series(self.title, self.times[keep], self.values[keep], self.rows[keep], cvs)


class _Sampling(NamedTuple):
    kind: str  # what the samples hold: "count" or "rate"
    width: float  # the length of an interval, in seconds
    rule: str  # the rule that fills gaps: "zero" or "interpolate"
    is_alone: bool  # whether this is the only series
    settings: WorkloadSettings


BinsBefore = Callable[[Series, float], Bins | None]  # It bins the rows before a time, if there are enough.


def sum_series(
    series: list[Series],
    kind: str,
    steps: np.ndarray,
    stated_width: float | None,
    settings: WorkloadSettings,
    findings: Findings,
    adds_up: bool,
) -> Bins:
    """Bin each series, and return their sum.

    `steps` are the times between the samples of all the file's series, since even an unselected series shows the step
    of a sparse one. With `adds_up`, the rows of one time are parts of its count.
    """
    rule = settings.gaps or ("interpolate" if settings.zeros_are_gaps else "zero")
    series = [
        each._replace(values=np.where((each.values >= 0) & (each.values < MAX_VALUE), each.values, np.nan))
        for each in series
    ]
    if all(np.isnan(each.values).all() for each in series):
        raise GpusimError(f"'{series[0].title}' has no values; export it again, or check workload.value_column")
    bad_rows = np.unique(np.concatenate([each.rows[np.isnan(each.values)] for each in series]))
    handling = "skipped" if kind == "counter" else f"treated as a gap (workload.gaps={rule})"
    findings.patch(bad_rows, f"had a missing, NaN, negative or unreadable value, which was {handling}")

    series = [each.where(np.argsort(each.times, kind="stable")) for each in series]
    if (settings.bin_s is None and not adds_up) or kind == "counter":
        series = _without_repeats(series, findings)
    findings.rows_used = len(distinct(np.concatenate([each.rows for each in series])))
    series = list(map(_added_up, series)) if adds_up else series
    if kind == "counter":
        parts = [part for each in series if (part := _from_counter(each, findings))]
        if not parts:
            raise GpusimError("a counter needs two samples; export a longer range")
        bins_before: BinsBefore | None = _counter_before
    else:
        width = settings.bin_s or _interval(steps, stated_width)
        findings.detected |= {"bin_s": width, "gaps": rule}
        sampling = _Sampling(kind, width, rule, len(series) == 1, settings)
        parts = [_from_samples(each, sampling, findings) for each in series]
        bins_before = partial(_samples_before, sampling) if rule == "interpolate" or settings.bin_s else None
    total = _sum(parts)
    origin, fills_gaps = float(total.edges[0]), rule == "interpolate" or kind == "counter"
    known_before = bins_before and partial(_known_before, series, bins_before, fills_gaps, origin)
    return Bins(total.edges - origin, total.counts, known_before, total.cvs)


def _sum(parts: list[Bins]) -> Bins:
    if len(parts) == 1:
        return parts[0]
    edges = np.unique(np.concatenate([part.edges for part in parts]).round(6))
    counts, weights, squares = np.zeros((3, len(edges) - 1))
    for part in parts:
        counts += (own := part.counts_between(edges))
        if part.cvs is not None:
            cvs = part.cvs_at((edges[1:] + edges[:-1]) / 2)
            weights += own * ~np.isnan(cvs)
            squares += own * np.nan_to_num(cvs) ** 2
    return Bins(edges, counts, cvs=None if parts[0].cvs is None else _root_mean(squares, weights))


def _pooled_cvs(series: Series, index: np.ndarray, bins: int) -> np.ndarray | None:
    """Return the CV of each bin, given each sample's bin. Variances add up, so arrivals weight the squared CVs."""
    if series.cvs is None:
        return None
    weights = np.nan_to_num(series.values) * ~np.isnan(series.cvs)
    squares = weights * np.nan_to_num(series.cvs) ** 2
    return _root_mean(np.bincount(index, squares, bins), np.bincount(index, weights, bins))


def _root_mean(squares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return np.sqrt(squares / np.where(weights > 0, weights, np.nan))


def _known_before(
    series: list[Series], bins_before: BinsBefore, fills_gaps: bool, origin: float, time_s: float
) -> Bins | None:
    """Return the bins as they were known at `time_s`. A live series keeps its last rate, and an ended one does not."""
    end = origin + time_s
    parts = [part for each in series if (part := bins_before(each, end))]
    if not parts:
        return None
    latest = max(part.span_s for part in parts)
    for index, part in enumerate(parts):
        width = float(np.median(np.diff(part.edges)))
        if fills_gaps and part.span_s > latest - 1.5 * width:
            parts[index] = part.held_until(end)
    total = _sum(parts)
    return Bins(total.edges - origin, total.counts, cvs=total.cvs)


def _counter_before(series: Series, end: float) -> Bins | None:
    return _from_counter(series.where(series.times <= end + 1e-6), Findings())


def _samples_before(sampling: _Sampling, series: Series, end: float) -> Bins | None:
    is_known = ~np.isnan(series.values) & ((series.values != 0) | (not sampling.settings.zeros_are_gaps))
    known = np.flatnonzero(is_known & (series.times < end - 1e-6))
    if not len(known):
        return None
    rows = series.where(np.arange(known[-1] + 1))
    bins = _from_samples(rows, sampling, Findings())
    if sampling.kind == "count" and np.median(np.diff(np.unique(rows.times), append=np.inf)) < 0.75 * sampling.width:
        bins.edges[-1] = min(bins.edges[-1], end)  # The last bin has pooled only its rows up to here.
    return bins


def _added_up(series: Series) -> Series:
    is_first = np.append(True, np.diff(series.times) > 0)
    firsts = np.flatnonzero(is_first)
    sums, known = np.add.reduceat(np.nan_to_num(series.values), firsts), np.fmax.reduceat(series.values, firsts)
    cvs = _pooled_cvs(series, is_first.cumsum() - 1, len(firsts))
    return series.where(is_first)._replace(values=np.where(np.isnan(known), np.nan, sums), cvs=cvs)


def _without_repeats(series: list[Series], findings: Findings) -> list[Series]:
    kept, repeated_rows = [], []
    for each in series:
        repeats = np.append(False, np.diff(each.times) == 0)
        previous = np.roll(each.values, 1)
        clashes = repeats & (each.values != previous) & ~(np.isnan(each.values) & np.isnan(previous))
        if clashes.any():
            at = int(clashes.argmax())
            raise GpusimError(
                f"rows {each.rows[at - 1]} and {each.rows[at]} give different values for one time; "
                "add workload.time_zone= if "
                "clocks went back there, or workload.bin_s=SECONDS to pool such rows (counts add up, rates are "
                "averaged)"
            )
        repeated_rows.append(each.rows[repeats])
        kept.append(each.where(~repeats))
    findings.drop(np.unique(np.concatenate(repeated_rows)), "it repeats another row's time and value")
    return kept


def _interval(steps: np.ndarray, stated_width: float | None) -> float:
    """Return the shortest common step between samples. Longer steps are gaps, and must be multiples of it."""
    if stated_width is not None and (steps >= stated_width).all():
        steps = np.append(steps, np.full(len(steps) + 1, stated_width))
    if not len(steps):
        raise GpusimError("one sample does not show how long its interval is; add workload.bin_s=SECONDS")
    shortest = np.quantile(steps, 0.1, method="lower")
    width = float(np.median(steps[(steps >= 0.75 * shortest) & (steps < 1.5 * shortest)]))
    if (np.abs(steps / width - np.rint(steps / width)) < 0.2).mean() < 0.8 or (steps < 1.5 * width).mean() < 0.15:
        raise GpusimError(
            "the rows are unevenly spaced; add workload.bin_s=SECONDS, or workload.values=events if each is one request"
        )
    return round(width, 6)


def _series_step(steps: np.ndarray, width: float) -> float:
    """Return the series' own step, since rates sampled less often than `width` would otherwise be mostly gaps."""
    if len(steps) < 4:
        return width
    is_longer = (np.ptp(sliding_window_view(steps, 4), axis=1) < 0.02 * width) & (steps[3:] > 1.5 * width)
    if not is_longer.any():
        return width
    longer = float(np.median(steps[3:][is_longer]))
    if steps.min() < 0.75 * longer:
        raise GpusimError(
            f"samples are {steps.min():.4g} s apart in places, and {longer:.4g} s in others; "
            f"add workload.bin_s={longer:.4g}, or workload.gaps=zero if nothing arrived in between"
        )
    return longer


def _from_samples(series: Series, sampling: _Sampling, findings: Findings) -> Bins:
    """Bin counts or rates. Each sample starts an interval, and the last interval has the full width."""
    kind, width, rule, is_alone, settings = sampling
    times, values, index = series.times, series.values, np.arange(len(series.times))
    if kind == "rate" and settings.bin_s is None and settings.gaps is None:
        width = _series_step(np.diff(times), width)
    if settings.bin_s is not None:
        if times[-1] / width > MAX_BINS:
            raise GpusimError(f"workload.bin_s={width:g} cuts the trace into over {MAX_BINS:,} intervals; raise it")
        bins, index = np.unique(np.floor(times / width + 1e-6), return_inverse=True)
        known = np.bincount(index, ~np.isnan(values))
        values = np.bincount(index, np.nan_to_num(values)) / (np.maximum(known, 1) if kind == "rate" else 1)
        times, values = bins * width, np.where(known > 0, values, np.nan)

    # Where the next sample is late, intervals with no value are put in between.
    steps = np.append(np.diff(times), width)
    pieces = np.maximum(1, np.rint(steps / width)).astype(np.int64)
    if pieces.sum() > MAX_BINS:
        raise GpusimError(f"spans over {MAX_BINS:,} intervals of {width:g} s; pool them with workload.bin_s=SECONDS")
    first = pieces.cumsum() - pieces
    edges = np.interp(np.arange(pieces.sum() + 1), np.append(first, pieces.sum()), np.append(times, times[-1] + width))
    filled = np.full(len(edges) - 1, np.nan)
    filled[first] = values
    if settings.zeros_are_gaps:
        filled[filled == 0] = np.nan

    missing = np.isnan(filled)
    findings.gaps += runs_of(missing, edges)
    if rule == "interpolate" and not missing.all():
        beyond = None if is_alone else 0.0  # One of many series, such as a pod, may not have existed yet.
        filled[missing] = np.interp(edges[:-1][missing], edges[:-1][~missing], filled[~missing], beyond, beyond)
    counts = np.nan_to_num(filled) * (np.diff(edges) if kind == "rate" else 1)
    return Bins(edges, counts, cvs=_pooled_cvs(series, first[index], len(counts)))


def _from_counter(series: Series, findings: Findings) -> Bins | None:
    """Bin the increases of a counter. The first sample adds nothing, and after a reset the new value counts.

    A sum of counters falls only part of the way when one of them leaves it, and jumps when that one returns. Those
    intervals take the rate around them.
    """
    series = series.where(~np.isnan(series.values))
    if len(series.times) < 2:
        return None
    rises, steps, rows = np.diff(series.values), np.diff(series.times), series.rows[1:]
    fell, counts = rises < 0, np.where(rises < 0, series.values[1:], rises)
    if fell.all() or not fell.any():
        usual = np.zeros(len(steps))
    else:
        is_steady = ~fell & ~np.append(False, fell[:-1])  # The rise after a fall may be a jump back.
        steady = np.flatnonzero(is_steady if is_steady.any() else ~fell)
        rates = (rises / steps)[steady[(np.searchsorted(steady, np.arange(len(steps)), "right") - 1).clip(0)]]
        usual = np.median(sliding_window_view(np.pad(rates, 3, "reflect"), 7), 1) * steps
    high = np.maximum(usual, np.quantile(usual, 0.75))
    is_huge = counts > 10 * high + 100
    # After a reset, a counter holds one interval's arrivals at most. One process's own counter can only be reset.
    is_one_process = re.search(r"\b(instance|pod)=", series.title)
    left = fell & (is_huge if is_one_process else counts > 2 * high + 3 * np.sqrt(high) + 10)
    # A dip, however deep, is followed by a jump back to where the counter would have been.
    is_dip = fell[:-1] & (rises[:-1] + rises[1:] >= usual[1:]) & (rises[1:] > 2 * high[1:]) & (not is_one_process)
    left[:-1] |= is_dip & (np.abs(rises[:-1] + rises[1:]) <= 4 * high[1:])
    moved = left | np.append(False, left[:-1] & is_dip)
    moved |= is_huge & (rises >= -rises[left].max() / 2) if left.any() else False
    findings.patch(rows[fell & ~left], "fell, which was read as a reset of the counter")
    findings.patch(rows[moved], "moved as when a pod leaves or joins a sum of counters, and took the rate around it")
    findings.gaps += runs_of(steps > 1.5 * np.median(steps), series.times)
    counts = np.where(moved, usual, counts)
    cvs = None if series.cvs is None else np.where(counts > 0, series.cvs[1:], np.nan)  # A sample ends its interval.
    return Bins(series.times, counts, cvs=cvs)


def runs_of(mask: np.ndarray, edges: np.ndarray) -> list[tuple[float, float]]:
    """Return the start and the length of each run of intervals in which `mask` is true."""
    starts, ends = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).T
    return list(zip(edges[starts].tolist(), (edges[ends] - edges[starts]).tolist(), strict=True))
