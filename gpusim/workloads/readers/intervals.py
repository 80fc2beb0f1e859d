"""Tables with a row per interval, holding counts, rates or counters, in one series or many."""

import fnmatch
import re

import numpy as np
import polars as pl

from gpusim.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.workloads.readers.binning import Series, sum_series
from gpusim.workloads.readers.columns import Columns
from gpusim.workloads.readers.findings import ROW, Findings
from gpusim.workloads.readers.numbers import SECONDS, NumberReader, has_rate_unit, unit_in_name
from gpusim.workloads.readers.table import Table, column, words
from gpusim.workloads.readers.times import TIME, with_times
from gpusim.workloads.trace import Bins

MAX_SERIES = 10_000


def read_intervals(table: Table, columns: Columns, settings: WorkloadSettings, findings: Findings) -> Bins:
    numbers = NumberReader(table, settings.decimal)
    if columns.time in columns.values:
        raise GpusimError(f"'{columns.time}' cannot hold both the time and the load; check workload.value_column")
    frame = with_times(table.load(columns.used), columns, numbers, settings, findings)
    # Text names a series only where it tells apart rows of one time, or the user selects by it.
    is_long = frame[TIME].is_duplicated().any() or settings.series is not None or _is_monitoring(findings)
    labels = columns.labels if is_long else []
    frame = frame.with_columns(__label=_label(labels))
    values = {name: numbers.read(frame, name) for name in columns.values}

    groups = frame.select("__label").with_row_index().group_by("__label", maintain_order=True).agg("index")
    if len(groups) * len(values) > MAX_SERIES:
        raise GpusimError(f"has over {MAX_SERIES:,} series; sum them in the query, or add workload.values=events")
    found = {
        (f"{name} {label}" if len(values) > 1 else label) if label else name: (name, index)
        for label, index in zip(groups["__label"], groups["index"], strict=True)
        for name in values
    }
    chosen = {title: each for title, each in found.items() if _is_selected(title, settings.series, list(found))}
    if not chosen:
        raise GpusimError(
            f"no series matches workload.series={settings.series}; choose from {'; '.join(list(found)[:8])}"
        )
    kept = pl.concat([index for _, index in chosen.values()])
    findings.drop(
        frame.with_row_index(), ~pl.col("index").is_in(kept.implode()), "its series was not selected", warn=False
    )
    findings.detected |= {"series": list(chosen), "series_combined": "sum" if len(chosen) > 1 else None}
    if len(chosen) > 1:
        findings.warnings.append(f"{len(chosen)} series were summed; select among them with workload.series=")

    series = [
        Series(title, frame[TIME][index].to_numpy(), values[name][index].to_numpy(), frame[ROW][index].to_numpy())
        for title, (name, index) in chosen.items()
    ]
    with_unit = [has_rate_unit(frame[name].head(1000)) for name, _ in chosen.values()]
    titles = [title if _is_monitoring(findings) else name for title, (name, _) in chosen.items()]
    kind = settings.values or _kind(titles, series, any(with_unit), findings)
    if any(with_unit) and kind != "rate":
        raise GpusimError("the cells carry a unit of rate, such as req/s; use workload.values=rate")
    findings.detected["values"] = kind
    if kind == "rate":
        periods = [1.0 if unit else _rate_period(title) for title, unit in zip(titles, with_unit, strict=True)]
        series = [each._replace(values=each.values / period) for each, period in zip(series, periods, strict=True)]
        findings.detected["rate_per_s"] = sorted(set(periods))
    every_times = [frame[TIME][index].unique().sort().to_numpy() for index in groups["index"]]
    return sum_series(series, kind, every_times, settings, findings)


def _is_monitoring(findings: Findings) -> bool:
    return findings.detected["format"] in ("prometheus", "cloudwatch")


def _label(labels: list[str]) -> pl.Expr:
    cells = [column(name).cast(pl.String).fill_null("") for name in labels]
    if len(labels) == 1 and labels[0].casefold() == "series":
        return cells[0]
    return pl.concat_str(
        [pl.lit(f"{name}=") + cell for name, cell in zip(labels, cells, strict=True)] or [pl.lit("")], separator=","
    )


def _is_selected(title: str, selector: str | None, titles: list[str]) -> bool:
    """A whole title; or terms joined by commas that must all match: `label=value`, a name, or a pattern with `*`."""
    if selector is None or selector in titles:
        return selector in (None, title)
    pairs = [f"{key}={quoted or bare}" for key, quoted, bare in re.findall(r'(\w+)=(?:"([^"]*)"|([^,}]*))', title)]
    names = [title, title.partition("{")[0], *pairs, *(pair.partition("=")[2] for pair in pairs)]
    terms = [term.strip().replace('"', "").casefold() for term in selector.strip("{}").split(",")]
    return all(any(fnmatch.fnmatchcase(name.casefold(), term) for name in names) for term in terms)


def _kind(titles: list[str], series: list[Series], has_unit: bool, findings: Findings) -> str:
    """Only what the file itself says."""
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
    if "*" in title or "increase" in parts:  # scaled, or over a window that need not be the step
        return None
    if {"rate", "irate", "rps", "qps", "tps", "rpm", "reqps"} & set(parts) or re.search(
        r"(?i)(/|per[ _]?)(s|sec|second|min|minute|h|hour)\b", name
    ):
        return "rate"
    ordered = series.values[np.argsort(series.times, kind="stable")]
    changes = np.diff(ordered[np.isfinite(ordered)])
    mostly_rises = len(changes) > 3 and (changes < 0).mean() <= 0.1 and (changes > 0).any()
    if "counter" in parts or (parts[-1:] == ["total"] and ("{" in title or mostly_rises)):
        return "counter"
    return "count" if {"count", "counts"} & set(parts) and not mostly_rises and "{" not in title else None


def _rate_period(title: str) -> float:
    """Seconds. A bare rate is per second."""
    name = title.partition("{")[0]
    if "rpm" in words(name) or re.search(r"/m\b", name):
        return 60.0
    per = re.search(r"(?i)(?:/|(?<![a-z])per[ _]?|(?<=[a-z])(?-i:Per))([a-z]+)", name)
    return SECONDS[(unit_in_name(per[1]) if per else None) or "s"]
