"""This module gives each column its role. A setting always wins, and the user is asked about an unclear choice."""

import re
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError, as_argument
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers import names as known
from gpusim.traces.readers.findings import Findings
from gpusim.traces.readers.names import LOAD_WORDS, OTHER_WORDS, SIZES, TOTALS, is_named, unit_in_name, words
from gpusim.traces.readers.numbers import is_blank, is_duration, is_numeric, plain_numbers, rate_unit
from gpusim.traces.readers.table import Table, column, listed
from gpusim.traces.readers.time_columns import is_clock, sampled_lengths, start_and_end, time_columns
from gpusim.traces.readers.times import holds_dates


@dataclass(frozen=True)
class Columns:
    time: str
    clock: str | None = None  # the column of the time of day, where `time` holds only the date
    span: tuple[str, str] | None = None  # the columns of a row's start and end
    values: list[str] = field(default_factory=list)  # the columns of load; empty if a row is one request or job
    labels: list[str] = field(default_factory=list)  # the columns that tell apart the series of a long table
    # The keys are duration, gpus, tokens_in, tokens_out, `parts` (the nodes or pods that each have `gpus`), and
    # `since_arrival` (where `time` is the end).
    sizes: dict[str, str] = field(default_factory=dict)
    units: dict[str, str | None] = field(default_factory=dict)  # the unit of each column of durations, if it is known
    ids: list[str] = field(default_factory=list)  # the columns that together identify a request or a job
    unexplained: list[str] = field(default_factory=list)  # numeric columns with no role, which may be the load
    cv: str | None = None  # the column of each interval's CV of the gaps between arrivals


def choose_columns(table: Table, settings: WorkloadSettings, findings: Findings) -> Columns:
    if table.source.row_is == "sample" and settings.values != "events":
        if not (value := table.role("value")):
            raise GpusimError("has no total or number for each interval; export the count of requests as a sum")
        if settings.arrival_cv_column is not None:
            raise GpusimError("has series, and no columns beside them; use workload.arrival_cv, and not its column")
        value = value if settings.value_column is None else table.named(settings.value_column, "value")
        findings.detected |= {"row_is": "interval", "time_column": "time", "value_columns": [value]}
        return Columns("time", values=[value], labels=["series"])
    time, clock = time_columns(table, settings)
    cv = _cv_column(table, time, settings)
    span = start_and_end(table, time, settings)
    rest = [name for name in table.names if name not in (time, clock, cv, *(span or ()))]
    sizes = _size_columns(table, rest, settings)
    rest = [name for name in rest if name not in sizes.values() and not table.sample[name].dtype.is_nested()]
    numeric = [name for name in rest if is_numeric(table.sample[name])]
    is_log = table.source.row_is == "event" or any(_identifies_requests(table.sample[name]) for name in rest)

    is_configured = (settings.values, settings.value_column, settings.series) != (None, None, None)
    values = _value_columns(table, time, cv, numeric, bool(sizes), settings) if is_configured or not is_log else []
    if cv and not values and (settings.arrival_cv_column is not None or not (is_log or sizes or numeric)):
        raise GpusimError(f"'{cv}' describes intervals, but no column holds their load; check workload.value_column")
    findings.detected |= {"row_is": "interval" if values else "event", "time_column": time}
    if values:
        findings.detected["value_columns"] = values
        labels = _label_columns(table, [time, *filter(None, [clock])], [name for name in rest if name not in values])
        findings.detected |= {"arrival_cv_column": cv} if cv else {}
        sizes = {role: name for role, name in sizes.items() if name not in values}
        return Columns(time, clock, span, values, labels, sizes, cv=cv)
    if settings.series is not None:
        raise GpusimError(
            "has a row per event, so there are no series; select with workload.where, not workload.series"
        )
    if not table.source.roles:
        sizes |= _job_parts(table, sizes, settings) | _since_arrival(table, time, sizes, settings, findings)
        _report_unused(table, rest, bool(span), sizes, settings, findings)
    ids = _id_columns(table, settings)
    findings.detected |= {f"{role}_column": name for role, name in sizes.items()} | ({"id_columns": ids} if ids else {})
    units = {
        sizes[role]: _unit(table, sizes[role], span, settings)
        for role in ("duration", "since_arrival")
        if role in sizes
    }
    unexplained = [name for name in numeric if not is_log and not (sizes and OTHER_WORDS & set(words(name)))]
    return Columns(time, clock, span, sizes=sizes, units=units, ids=ids, unexplained=unexplained)


def _cv_column(table: Table, time: str, settings: WorkloadSettings) -> str | None:
    given = settings.arrival_cv_column
    name = table.find("arrival_cv") if given is None else table.named(given, "arrival_cv")
    value = None if settings.value_column is None else table.named(settings.value_column, "value")
    if name is None or name not in (time, value):
        return name
    raise GpusimError(f"'{name}' cannot hold both the CV and the time or the load; check workload.arrival_cv_column")


def _size_columns(table: Table, names: list[str], settings: WorkloadSettings) -> dict[str, str]:
    """Return the column of each size that a request has, by the size's role."""
    sizes = {}
    for role, pattern in SIZES.items():
        found = [name for name in names if is_named(name, pattern, is_time=role == "duration")]
        own = [name for name in found if "." not in name.rstrip(".")]
        nested = [name for name in found if is_numeric(table.sample[name]) or is_duration(table.sample[name])]
        guess = (own or nested)[0] if own or len(nested) == 1 else None
        guess = table.role(role) if role in table.source.roles else guess
        if (given := getattr(settings, f"{role}_column")) is not None:
            sizes[role] = table.named(given, role)
        elif guess and not (role == "duration" and settings.end_column is not None):
            sizes[role] = guess
    return sizes


def _job_parts(table: Table, sizes: dict[str, str], settings: WorkloadSettings) -> dict[str, str]:
    """Return the columns of the GPUs of each node or pod, and of how many of those a job has, if it has no total."""
    if "gpus" in sizes or settings.job_gpus:
        return {}
    if any(".com/gpu" in name or table.mostly_matches(name, r'\.com/gpu"') for name in table.names):
        raise GpusimError("has GPUs in a layout that is not known; export each job's arrival, start, end and gpus")
    if not (found := table.like(known.PER_PART)):
        return {}
    for name in found:
        part = words(name)[-1]
        if counts := table.like(rf"(num |n |number of |requested )?n?{part}(s| count| num)"):
            return {"gpus": name, "parts": counts[0]}
    raise GpusimError(
        f"'{found[0]}' is not a job's GPUs in all, and no column counts its {words(found[0])[-1]}s; "
        f"export one, or add {as_argument('workload.gpus_column', found[0])} if each job has one"
    )


def _since_arrival(
    table: Table, time: str, sizes: dict[str, str], settings: WorkloadSettings, findings: Findings
) -> dict[str, str]:
    """Return the column to subtract from the time, if that is a request's end."""
    if settings.time_column is not None or not is_named(time, known.END):
        return {}
    if name := next(iter(table.like(known.LATENCY, is_time=True)), sizes.get("duration")):
        return {"since_arrival": name}
    fix = f"export the start too, or add {as_argument('workload.time_column', time)}"
    findings.ask(f"'{time}' is taken for the arrival, though it is named like an end; {fix}", "time_column")
    return {}


def _unit(table: Table, name: str, span: tuple[str, str] | None, settings: WorkloadSettings) -> str | None:
    """Return the unit of a column of durations: the user's, the source's, its name's, or that which fits the ends."""
    units = {table.find(each): unit for each, unit in table.source.units.items()}
    if (unit := settings.duration_unit or units.get(name) or unit_in_name(name)) or not span:
        return unit
    lengths, numbers = sampled_lengths(table, *span, settings), plain_numbers(table.sample[name])
    if not (lengths > 0).any() or not (numbers > 0).any():
        return None
    ratio = np.median(lengths[lengths > 0]) / np.median(numbers[numbers > 0])
    return next((unit for unit, seconds in known.SECONDS.items() if 0.8 < ratio / seconds < 1.25), None)


def _id_columns(table: Table, settings: WorkloadSettings) -> list[str]:
    if settings.id_column is not None:
        return [] if str(settings.id_column).lower() == "none" else [table.named(settings.id_column, "id")]
    if "id" in table.source.roles:
        return list(filter(None, [table.role("id")]))
    distinct = {name: table.sample[name].drop_nulls().n_unique() for name in table.like(known.OWN_ID)}
    found = [name for name, count in distinct.items() if count > 1]
    # A bare id may be a user's, unless nearly every row has its own.
    found += [name for name in [table.find("id")] if name and table.count_distinct([name]) > 0.8 * len(table.sample)]
    if own := [name for name in found if is_named(name, known.REQUEST_ID)]:
        return own[:1]
    return list(dict.fromkeys(found + table.like(r"(array |task |array task )(id|index)"))) if found else []


def _report_unused(
    table: Table, rest: list[str], has_span: bool, sizes: dict[str, str], settings: WorkloadSettings, findings: Findings
) -> None:
    """Ask about a column that may hold the durations, and warn of others that would change the load."""
    needs_duration = not has_span and settings.duration_s is None and not {"duration", "tokens_out"} & set(sizes)
    for cells in (table.sample[name].drop_nulls() for name in rest if name not in sizes.values()):
        name, parts = cells.name, words(cells.name) or [""]
        is_length = (len(parts) > 1 and unit_in_name(parts[-1]) in ("s", "ms", "us", "ns")) or parts[-1] in (
            "time",
            "duration",
        )
        if needs_duration and is_length and (is_numeric(cells) or is_duration(cells)) and not is_clock(cells):
            use = as_argument("workload.duration_column", name)
            if is_named(name, known.LATENCY):
                findings.warn(f"'{name}' includes any wait, and is not used; if requests did not queue, add {use}")
            elif not known.NOT_RUN_TIME & set(parts) and known.time_rank(name) is None:
                raise GpusimError(f"'{name}' may be how long each runs; add {use}, or else workload.duration_s=SECONDS")
        elif "gpus" not in sizes and {"gpu", "gpus"} & set(parts) and is_numeric(cells):
            findings.warn(f"'{name}' is not used; if a column holds each job's GPUs in all, add workload.gpus_column=")
        elif re.fullmatch(known.MODEL, " ".join(parts)) and cells.n_unique() > 1 and settings.where is None:
            fix = as_argument("workload.where", f"{name}={str(cells[0])[:60]}")
            fix = f"for one of them, add {fix}, or add {as_argument('workload.where', f'{name}=*')} for all"
            findings.ask(f"the rows of {cells.n_unique()} models count as one load; {fix}", "where", "series")


def _identifies_requests(cells: pl.Series) -> bool:
    """Return whether the column holds the id or the HTTP request line of a single request."""
    if cells.dtype == pl.String and cells.str.contains(r"^[A-Z]+ \S+ HTTP/").sum() > len(cells) / 2:
        return True
    return is_named(cells.name, known.OWN_ID) and cells.drop_nulls().n_unique() > max(1, len(cells) / 2)


def _value_columns(
    table: Table, time: str, cv: str | None, numeric: list[str], has_sizes: bool, settings: WorkloadSettings
) -> list[str]:
    """Return the columns that hold the load. There are none if each row is one request."""
    if settings.values == "events":
        return []
    if settings.value_column is not None:
        return [table.named(settings.value_column, "value")]
    table = replace(table, sample=table.sample.select(column(name) for name in table.names if name != cv))

    def is_load(name: str) -> bool:
        if OTHER_WORDS & set(words(name)):
            return False
        # A count of something else, such as `message_count`, is a size of the request, unless the user says otherwise.
        is_plausible = known.counts_requests(name) and (known.names_requests(name) or not has_sizes)
        is_plausible |= settings.values is not None
        return bool(rate_unit(table.sample[name]) or (LOAD_WORDS & set(words(name)) and is_plausible))

    # A column of load that is blank in the first rows must not turn each row into one request.
    blank = [
        name for name in table.names if name != time and known.names_requests(name) and is_blank(table.sample[name])
    ]
    load = list(filter(is_load, numeric)) or list(filter(is_load, blank))
    sums = [name for name in numeric if name.casefold() in ("total", "sum")]
    if sums and [name.casefold() for name in load] == ["count"] and table.like("average|avg|mean|m(in|ax)(imum)?"):
        raise GpusimError(
            f"beside '{sums[0]}', '{load[0]}' may count samples and not requests; "
            f"add workload.value_column={sums[0]} or workload.value_column={load[0]}"
        )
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
    labels = [name for name in labels if not is_duration(sample[name]) and not table.mostly_matches(name, r"^\[\{")]
    for name in (name for name in others if is_numeric(sample[name]) and known.time_rank(name) is None):
        before, after = table.count_distinct([*times, *labels]), table.count_distinct([*times, *labels, name])
        is_named_id = bool(known.ID_WORDS & set(words(name))) and (after > before or name == "le")
        tells_apart = after == len(sample) >= 1.5 * before and 2 * sample[name].n_unique() <= len(sample)
        labels += [name] * ((is_named_id and sample[name].n_unique() < len(sample)) or tells_apart)
    return labels
