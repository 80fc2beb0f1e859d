"""This module reads tables that have a row for each interval, with one or more series of counts, rates or counters."""

import contextlib
import re

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.binning import Series, sum_series
from gpusim.traces.readers.columns import Columns
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.names import MULTIPLES, SECONDS, counts_requests, other_measure, unit_in_name, words
from gpusim.traces.readers.numbers import Numbers, OptionalNumbers, is_numeric, rate_unit
from gpusim.traces.readers.rows import LABEL, TIME, Codes, Computed, Parser, Rows, distinct
from gpusim.traces.readers.series import choose_series, token_series
from gpusim.traces.readers.table import Table, column
from gpusim.traces.readers.times import Lengths, Times, load_with_times
from gpusim.traces.trace import Bins

MAX_SERIES = 10_000
MAX_CV = 100
_WIDTH, _MEASURES, _CV = "__width", "__measures", "__cv"


class Labels:
    """This parser reads the text that names each row's series."""

    def __init__(self, names: list[str]) -> None:
        self.names, self.codes = names, Codes(MAX_SERIES)

    def add(self, chunk: pl.DataFrame) -> None:
        cells = [column(name).cast(pl.String).fill_null("") for name in self.names]
        if [name.casefold() for name in self.names] != ["series"]:
            cells = [pl.lit(f"{name}=") + cell for name, cell in zip(self.names, cells, strict=True)]
        self.codes.add(chunk.with_columns(pl.concat_str(cells or [pl.lit("")], separator=",").alias(LABEL))[LABEL])

    def finish(self) -> np.ndarray:
        return self.codes.take()


def read_intervals(
    table: Table, columns: Columns, settings: WorkloadSettings, findings: Findings
) -> tuple[Bins, dict[str, Bins]]:
    """Return the arrivals in each interval, and the tokens if the file counts those too."""
    if columns.time in columns.values:
        raise GpusimError(f"'{columns.time}' cannot hold both the time and the load; check workload.value_column")
    times, labels = Times(table, columns.time, settings, columns.clock), Labels(columns.labels)
    values = {name: Numbers(table, name, settings.decimal) for name in columns.values}
    token_columns = {role: name for role, name in columns.sizes.items() if role.startswith("tokens")}
    others: dict[str, Parser] = {
        name: OptionalNumbers(table, name, settings.decimal) for name in token_columns.values()
    }
    if columns.span:
        others[_WIDTH] = Lengths(table, *columns.span, settings)
    if columns.cv:
        others[_CV] = cvs = Numbers(table, columns.cv, settings.decimal)
    measures = [name for name in table.names if name not in values and name != columns.cv]
    measures = [name for name in measures if other_measure(name) and is_numeric(table.sample[name])]
    if measures and settings.bin_s is None:
        others[_MEASURES] = Computed(pl.struct(map(column, measures)).hash(), np.uint64)
    rows = load_with_times(table, times, {LABEL: labels, **others, **values}, findings)
    if columns.cv:
        _check_cvs(rows, cvs, findings)
    has_parts = _MEASURES in rows and _has_parts(rows, findings)

    # Text names a series only where it tells apart rows of one time, or the user selects by it.
    is_monitoring = table.source.row_is == "sample"
    is_long = is_monitoring or settings.series is not None or len(distinct(rows[TIME])) < len(rows[TIME])
    groups = _groups(rows[LABEL], list(labels.codes.texts)) if is_long else {"": np.arange(len(rows[TIME]))}
    if (is_long and labels.codes.has_too_many) or len(groups) * len(values) > MAX_SERIES:
        raise GpusimError(f"has over {MAX_SERIES:,} series; sum them in the query, or add workload.values=events")
    found = {
        (f"{name} {label}" if len(values) > 1 else label) if label else name: (name, label)
        for label in groups
        for name in values
    }
    for name in values:  # A name may give a multiple, as in "Requests (thousands)".
        rows[name] *= next((MULTIPLES[word] for word in words(name) if word in MULTIPLES), 1)
    units = {name: rate_unit(table.sample[name]) for name in values}
    described = {title: f"{name} {units[name] or ''}".strip() for title, (name, _) in found.items()}
    reasons = choose_series(described, table.source, settings, findings)
    token_titles = token_series(reasons)
    chosen = {title: each for title, each in found.items() if not reasons[title]}
    tokens = {
        role: [(name, label) for _, label in chosen.values()]
        for role, name in token_columns.items()
        if len(values) == 1
    }
    tokens |= {role: [found[title] for title in titles] for role, titles in token_titles.items()}
    used = {label for _, label in chosen.values()}
    for label, reason in {label: reasons[title] for title, (_, label) in found.items() if label not in used}.items():
        findings.drop(rows[ROW][groups[label]], str(reason), warn=False)
    findings.detected |= {"series": list(chosen), "series_combined": "sum" if len(chosen) > 1 else None}
    if len(chosen) > 1:
        findings.warn(f"{len(chosen)} series were summed; select among them with workload.series=")

    def series_of(title: str, name: str, label: str) -> Series:
        return Series(title, *(rows[key][groups[label]] for key in (TIME, name, ROW, _CV) if key in rows))

    series = [series_of(title, *each) for title, each in chosen.items()]
    with_unit = [bool(units[name]) for name, _ in chosen.values()]
    titles = [title if is_monitoring else name for title, (name, _) in chosen.items()]
    kind = settings.values or _kind(titles, series, any(with_unit), findings)
    if any(with_unit) and kind != "rate":
        raise GpusimError("the cells carry a unit of rate, such as req/s; use workload.values=rate")
    findings.detected["values"] = kind
    if kind != "counter" and re.fullmatch(r"[\w:]+_total\{.*", titles[0]):
        findings.warn(f"'{titles[0][:60]}' is named like a running counter; if it is one, use workload.values=counter")
    if kind == "rate":
        periods = [1.0 if unit else _rate_period(title) for title, unit in zip(titles, with_unit, strict=True)]
        series = [each._replace(values=each.values / period) for each, period in zip(series, periods, strict=True)]
        findings.detected["rate_per_s"] = sorted(set(periods))
    steps = np.concatenate([np.diff(distinct(rows[TIME][index])) for index in groups.values()])
    stated = rows[_WIDTH][rows[_WIDTH] > 0] if _WIDTH in rows else np.empty(0)
    width, adds_up = float(np.median(stated)) if len(stated) else None, has_parts and kind == "count"
    bins, token_bins = sum_series(series, kind, steps, width, settings, findings, adds_up), {}
    for role, parts in tokens.items() if bins.total and findings.detected.get("rate_per_s", [1]) == [1] else ():
        counted = [series_of(role, *each) for each in parts]
        with contextlib.suppress(GpusimError):  # Tokens are no reason to refuse the load.
            own = sum_series(counted, kind, steps, width, settings, Findings(), adds_up)
            later = min(each.times.min() for each in counted) - min(each.times.min() for each in series)
            token_bins[role] = Bins(own.edges + later, own.counts)
    if len(token_bins) == 1 and token_titles:
        findings.warn(f"'{next(iter(token_titles.values()))[0][:60]}' counts only some tokens; export input and output")
    return bins, token_bins


def _check_cvs(rows: Rows, parser: Numbers, findings: Findings) -> None:
    """Count an impossible or unreadable CV as not given."""
    is_wrong = (rows[_CV] < 0) | (rows[_CV] > MAX_CV)
    findings.patch(rows[ROW][is_wrong], f"had a '{parser.name}' outside 0 to {MAX_CV}, which counts as not given")
    rows[_CV][is_wrong] = np.nan
    if parser.first_unreadable:
        row, cell = parser.first_unreadable
        findings.warn(f"row {row}: '{cell}' in '{parser.name}' is no number, and such cells count as not given")


def _has_parts(rows: Rows, findings: Findings) -> bool:
    """Return whether rows with one time and like labels differ in other measures, and so are parts of a count.

    Rows that are alike in those measures too are dropped. Where clocks may have gone back, no rows are parts.
    """
    cells, steps = pl.DataFrame({key: each for key, each in rows.items() if key != ROW}), np.diff(rows[TIME])
    is_new = cells.select(pl.struct(pl.all()).is_first_distinct()).to_series()
    rows.drop(~is_new.to_numpy(), findings, "it repeats another row's time and value")
    may_repeat_an_hour = findings.detected.get("time_zone") == "none given" and (steps < 0).any() and (steps > 0).any()
    return not may_repeat_an_hour and not cells.filter(is_new).select(TIME, LABEL, _MEASURES).is_duplicated().any()


def _groups(codes: np.ndarray, texts: list[str]) -> dict[str, np.ndarray]:
    """Return the indices of each label's rows."""
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes, minlength=max(len(texts), 1))
    return {
        text: index for text, index in zip(texts or [""], np.split(order, counts.cumsum()), strict=False) if len(index)
    }


def _kind(titles: list[str], series: list[Series], has_unit: bool, findings: Findings) -> str:
    """Return whether the series hold counts, rates or counters. Ask the user if the file itself does not say."""
    stated = {"rate"} if has_unit else {_stated_kind(title, each) for title, each in zip(titles, series, strict=True)}
    if len(stated) == 1 and findings.detected["format"] != "cloudwatch" and (kind := stated.pop()):
        return kind
    raise GpusimError(
        f"it does not say whether '{titles[0][:60]}' holds counts per interval, rates per second or a running counter; "
        "add workload.values=count, rate or counter (or events, if each row is one request)"
    )


def _stated_kind(title: str, series: Series) -> str | None:
    name = title.partition("{")[0]
    parts = words(name)
    if "*" in title or "increase" in parts:  # The values are scaled, or their window need not be the step.
        return None
    if {"rate", "irate", "rps", "qps", "tps", "rpm", "reqps"} & set(parts) or re.search(
        r"(?i)(/|per[ _]?)(s|sec|second|min|minute|h|hour)\b", name
    ):
        return "rate"
    ordered = series.values[np.argsort(series.times, kind="stable")]
    changes = np.diff(ordered[np.isfinite(ordered)])
    seldom_falls = (changes < 0).sum() <= max(1, 0.1 * len(changes))
    # Outside Prometheus, a total may be that of each interval, and that rises too while the load grows.
    if "counter" in parts or (parts[-1:] == ["total"] and "{" in title):
        return "counter" if seldom_falls else None
    mostly_rises = len(changes) > 3 and (changes < 0).mean() <= 0.1 and (changes > 0).any()
    mostly_rises |= len(changes) > 1 and (changes == 1).all() and ordered[0] > 10  # It is a serial number.
    is_count = {"count", "counts"} & set(parts) and counts_requests(title) and "{" not in title
    return "count" if is_count and not mostly_rises else None


def _rate_period(title: str) -> float:
    """Return the seconds in the period of a rate. A rate that names no period is per second."""
    name = title.partition("{")[0]
    if "rpm" in words(name) or re.search(r"/m\b", name):
        return 60.0
    per = re.search(r"(?i)(?:/|(?<![a-z])per[ _]?|(?<=[a-z])(?-i:Per))([a-z]+)", name)
    return SECONDS[(unit_in_name(per[1]) if per else None) or "s"]
