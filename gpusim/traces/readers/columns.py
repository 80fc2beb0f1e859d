"""This module gives each column its role. A setting always wins, and the user is asked about an unclear choice."""

from dataclasses import dataclass, field

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers import monitoring
from gpusim.traces.readers.findings import Findings
from gpusim.traces.readers.names import (
    END,
    ID_WORDS,
    LOAD_WORDS,
    OTHER_WORDS,
    OWN_ID,
    SIZES,
    TOTALS,
    is_named,
    names_requests,
    time_rank,
    words,
)
from gpusim.traces.readers.numbers import is_duration, is_numeric, rate_unit
from gpusim.traces.readers.table import Table, listed
from gpusim.traces.readers.time_columns import start_and_end, time_columns
from gpusim.traces.readers.times import holds_dates


@dataclass(frozen=True)
class Columns:
    time: str
    clock: str | None = None  # the column of the time of day, where `time` holds only the date
    span: tuple[str, str] | None = None  # the columns of a row's start and end
    values: list[str] = field(default_factory=list)  # the columns of load; empty if a row is one request or job
    labels: list[str] = field(default_factory=list)  # the columns that tell apart the series of a long table
    sizes: dict[str, str] = field(default_factory=dict)  # the duration, gpus, tokens_in and tokens_out columns
    unexplained: list[str] = field(default_factory=list)  # numeric columns with no role, which may be the load


def choose_columns(table: Table, settings: WorkloadSettings, findings: Findings) -> Columns:
    if findings.detected["format"] in monitoring.FORMATS and settings.values != "events":
        findings.detected |= {"row_is": "interval", "time_column": "time", "value_columns": ["value"]}
        return Columns("time", values=["value"], labels=["series"])
    time, clock = time_columns(table, settings)
    span = start_and_end(table, time, settings)
    rest = [name for name in table.names if name not in (time, clock, *(span or ()))]
    sizes = _size_columns(table, rest, settings)
    rest = [name for name in rest if name not in sizes.values() and not table.sample[name].dtype.is_nested()]
    numeric = [name for name in rest if is_numeric(table.sample[name])]
    is_log = table.is_log or any(_identifies_requests(table.sample[name]) for name in rest)

    is_configured = (settings.values, settings.value_column, settings.series) != (None, None, None)
    values = _value_columns(table, time, numeric, bool(sizes), settings) if is_configured or not is_log else []
    findings.detected |= {"row_is": "interval" if values else "event", "time_column": time}
    if values:
        findings.detected["value_columns"] = values
        labels = _label_columns(table, [time, *filter(None, [clock])], [name for name in rest if name not in values])
        return Columns(time, clock, span, values, labels)
    if settings.series is not None:
        raise GpusimError("has a row per event, so there are no series to select; remove workload.series")
    findings.detected |= {f"{role}_column": name for role, name in sizes.items()}
    _warn_about_columns(table.sample, time, rest, sizes, findings)
    unexplained = [name for name in numeric if not is_log and not (sizes and OTHER_WORDS & set(words(name)))]
    return Columns(time, clock, span, sizes=sizes, unexplained=unexplained)


def _warn_about_columns(
    sample: pl.DataFrame, time: str, rest: list[str], sizes: dict[str, str], findings: Findings
) -> None:
    """Warn if a log's rows may not be one arrival each, or if it has sizes that go unused."""
    if "duration" in sizes and is_named(time, END):
        findings.warn(f"'{time}' is taken for the arrival, though it is named like an end; export the start too")
    for cells in (sample[name].drop_nulls() for name in rest):
        name = cells.name
        if is_named(name, OWN_ID) and 1 < cells.n_unique() < 0.9 * len(cells):
            findings.warn(f"rows share their '{name}', and each counts as an arrival; keep one row for each")
        elif "gpus" not in sizes and {"gpu", "gpus"} & set(words(name)) and is_numeric(cells):
            findings.warn(f"'{name}' is not used; if a column holds each job's GPUs in all, add workload.gpus_column=")
        elif cells.dtype == pl.String and 0 < cells.str.contains(r'"[A-Z]+ \S+ HTTP/').sum() < len(cells):
            findings.warn(f"only some rows of '{name}' hold an HTTP request, but all count; filter the others out")


def _size_columns(table: Table, names: list[str], settings: WorkloadSettings) -> dict[str, str]:
    """Return the column of each size that a request has, by the size's role."""
    sizes = {}
    for role, pattern in SIZES.items():
        found = [name for name in names if is_named(name, pattern, is_time=role == "duration")]
        own = [name for name in found if "." not in name.rstrip(".")]
        nested = [name for name in found if is_numeric(table.sample[name]) or is_duration(table.sample[name])]
        if (given := getattr(settings, f"{role}_column")) is not None:
            sizes[role] = table.named(given, role)
        elif (own or len(nested) == 1) and not (role == "duration" and settings.end_column is not None):
            sizes[role] = (own or nested)[0]
    return sizes


def _identifies_requests(cells: pl.Series) -> bool:
    """Return whether the column holds the id or the HTTP request line of a single request."""
    if cells.dtype == pl.String and cells.str.contains(r"^[A-Z]+ \S+ HTTP/").sum() > len(cells) / 2:
        return True
    return is_named(cells.name, OWN_ID) and cells.drop_nulls().n_unique() > max(1, len(cells) / 2)


def _value_columns(
    table: Table, time: str, numeric: list[str], has_sizes: bool, settings: WorkloadSettings
) -> list[str]:
    """Return the columns that hold the load. There are none if each row is one request."""
    if settings.values == "events":
        return []
    if settings.value_column is not None:
        return [table.named(settings.value_column, "value")]

    def is_load(name: str) -> bool:
        if OTHER_WORDS & set(words(name)):
            return False
        # Beside a request's size, a count of something else, such as `rank_count`, is another size.
        is_plausible = names_requests(name) or not has_sizes or settings.values is not None
        return bool(rate_unit(table.sample[name]) or (LOAD_WORDS & set(words(name)) and is_plausible))

    load = list(filter(is_load, numeric))
    # Grafana's wide form has "Time", and then only a column for each series.
    filled = [name for name in table.names if name != time and table.sample[name].null_count() < len(table.sample)]
    is_wide = time.casefold() == "time" and len(table.names) > 2 and numeric == filled
    is_wide = is_wide and all(_could_be_one_series(name) for name in table.names)
    if settings.series is not None and not (len(load) == 1 and len(filled) > len(numeric)):
        return [name for name in table.names if name in numeric or (name != time and name not in filled)]
    if is_wide and (load == numeric if load else settings.values is not None):
        return [name for name in table.names if name != time]
    if not is_wide and (len(load) == 1 or (len(numeric) == 1 and settings.values is not None)):
        return load or numeric
    if load or settings.values is not None:
        raise GpusimError(
            "it is not clear which column holds the load; "
            f"add workload.value_column=, one of {listed(numeric or table.names)}, "
            "or 'workload.series=*' to sum them, or workload.values=events if each row is one request"
        )
    return []


def _could_be_one_series(name: str) -> bool:
    return not OTHER_WORDS & set(words(name.split("{")[0])) and name.casefold() not in TOTALS


def _label_columns(table: Table, times: list[str], others: list[str]) -> list[str]:
    """Return the columns that label a series: text other than dates, ids, and numbers that separate a time's rows."""
    sample = table.sample
    labels = [name for name in others if not is_numeric(sample[name]) and not holds_dates(sample[name])]
    labels = [name for name in labels if not is_duration(sample[name])]
    for name in (name for name in others if is_numeric(sample[name]) and time_rank(name) is None):
        before, after = table.count_distinct([*times, *labels]), table.count_distinct([*times, *labels, name])
        is_named_id = bool(ID_WORDS & set(words(name))) and (after > before or name == "le")
        tells_apart = after == len(sample) >= 1.5 * before and 2 * sample[name].n_unique() <= len(sample)
        labels += [name] * ((is_named_id and sample[name].n_unique() < len(sample)) or tells_apart)
    return labels
