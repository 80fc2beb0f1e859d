"""This module reads tables that have a row for each request or job."""

import contextlib

import numpy as np

from gpusim.common.errors import GpusimError, as_argument
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.columns import Columns
from gpusim.traces.readers.findings import ROW, Findings, named_rows
from gpusim.traces.readers.joins import hashed_ids, merge_repeats
from gpusim.traces.readers.names import METHOD, OTHER_WORDS, PATH, REQUEST_ID, SECONDS, START, is_named, words
from gpusim.traces.readers.numbers import Durations, Numbers, OptionalNumbers, is_numeric
from gpusim.traces.readers.rows import ID, TIME, Computed, Parser, Rows
from gpusim.traces.readers.selection import drop_reads, request_kinds
from gpusim.traces.readers.table import Table
from gpusim.traces.readers.times import Lengths, Times, load_with_times
from gpusim.traces.trace import Requests

LARGEST = dict.fromkeys(("durations", "since_arrival"), 3650 * 86_400.0) | {
    "gpus": 2**24,
    "tokens_in": 1e12,
    "tokens_out": 1e12,
}
TOKENS = ("tokens_in", "tokens_out")
SPACING_ROWS = 100_000  # This many rows show whether they are evenly spaced.
LONG_REQUEST_S = 100  # If an HTTP request's bare duration is usually over this, it may be in milliseconds.


def read_events(table: Table, columns: Columns, settings: WorkloadSettings, findings: Findings) -> Requests:
    times, sizes = Times(table, columns.time, settings, columns.clock), _size_parsers(table, columns, settings)
    others = _other_parsers(table, columns, settings)
    rows = load_with_times(table, times, sizes | others, findings)
    if settings.values is None and table.source.row_is != "event":
        _refuse_intervals(rows, columns)
    if "kinds" in rows:
        drop_reads(rows, rows.pop("kinds"), findings)
    if "parts" in rows:
        rows["gpus"] *= rows.pop("parts")
    if "since_arrival" in rows:
        _check_unit(table, others["since_arrival"], rows["since_arrival"], columns, settings, findings)
        _impute(rows, "since_arrival", columns.sizes["since_arrival"], Findings())
        rows[TIME] -= rows.pop("since_arrival")
    if ID in rows:
        # A counter starts again with its server, and a job's id may be that of an array or of several attempts.
        is_own = is_named(columns.ids[0], REQUEST_ID) and not is_numeric(table.sample[columns.ids[0]])
        is_sure = settings.id_column is not None or "id" in table.source.roles
        merge_repeats(rows, columns.ids, np.inf if is_sure else 3600 * is_own, findings)
    lacks_gpus = "gpus" not in rows or not rows["gpus"].any()
    if "gpus" in table.source.roles and lacks_gpus and settings.gpus_column is None and not settings.job_gpus:
        findings.warn("no job lists a GPU, so each counts as 1; export sacct's AllocTRES, or set workload.job_gpus")
        for holder, key in ((rows, "gpus"), (sizes, "gpus"), (findings.detected, "gpus_column")):
            holder.pop(key, None)
    if isinstance(sizes.get("durations"), Lengths):
        rows.drop(np.isneginf(rows["durations"]), findings, "the job has an end and no start, so it never ran")
        if not len(rows[ROW]):
            raise GpusimError("no job has a start; add workload.duration_column or workload.duration_s")
    if "gpus" in rows:
        rows.drop(rows["gpus"] == 0, findings, "the job needs no GPU")
        if not len(rows[ROW]):
            raise GpusimError(f"no job in '{columns.sizes['gpus']}' needs a GPU; check workload.gpus_column")
    if "durations" in sizes:
        _check_unit(table, sizes["durations"], rows["durations"], columns, settings, findings)
    if (rows[TIME][1:] < rows[TIME][:-1]).any():  # Ties keep the file's order, which decides who is served first.
        rows.keep(np.argsort(rows[TIME], kind="stable").astype(np.uint32))
    findings.move_start(float(rows[TIME][0]))
    rows[TIME] -= rows[TIME][0]
    _warn_about_early_rows(rows, findings)

    fields, imputed = {}, {}
    for role, parser in sizes.items():
        # Counts that nothing uses yet are kept if they can be read, and are no reason to refuse the file or to warn.
        is_optional = isinstance(parser, OptionalNumbers)
        with contextlib.suppress(*[GpusimError] * is_optional):
            if len(bad := _impute(rows, role, parser.names[-1], Findings() if is_optional else findings)):
                imputed[role] = bad
            fields[role] = rows[role]
    if "gpus" in fields:
        findings.patch(rows[ROW][fields["gpus"] % 1 > 0], "asked for part of a GPU, which was rounded up")
        fields["gpus"] = np.ceil(rows.pop("gpus")).astype(np.int64)
    findings.rows_used = len(rows.pop(ROW))
    return Requests(rows[TIME], **fields, imputed=imputed).timed_by_tokens(settings)


def _size_parsers(table: Table, columns: Columns, settings: WorkloadSettings) -> dict[str, Parser]:
    """Return the parsers of the requests' sizes, keyed by the field of `Requests` that each one fills."""
    sizes, by_tokens, parsers = columns.sizes, settings.tokens_in_per_s is not None, dict[str, Parser]()
    if by_tokens and not set(TOKENS) <= set(sizes):
        raise GpusimError(
            "token rates are set, but no token counts were found; add workload.tokens_in_column and tokens_out_column"
        )
    for role in TOKENS:
        if role in sizes:
            parsers[role] = (Numbers if by_tokens else OptionalNumbers)(table, sizes[role], settings.decimal)
    if not by_tokens and settings.duration_s is None:
        if name := sizes.get("duration"):
            parsers["durations"] = Durations(table, name, settings.decimal, SECONDS[columns.units[name] or "s"])
        elif columns.span:
            parsers["durations"] = Lengths(table, *columns.span, settings)
    if "gpus" in sizes and not settings.job_gpus:
        parsers["gpus"] = Numbers(table, sizes["gpus"], settings.decimal)
    if any(each.names == [columns.time] and not isinstance(each, OptionalNumbers) for each in parsers.values()):
        raise GpusimError(f"'{columns.time}' cannot hold both the time and a job's size; check the workload's columns")
    return parsers


def _other_parsers(table: Table, columns: Columns, settings: WorkloadSettings) -> dict[str, Parser]:
    """Return the parsers of what is needed only to settle the rows, their arrivals and their GPUs."""
    parsers = dict[str, Parser]()
    if columns.ids:
        parsers[ID] = Computed(hashed_ids(columns.ids), np.uint64)
    if (kinds := request_kinds(table, settings)) is not None:
        parsers["kinds"] = Computed(kinds, np.uint8)
    if name := columns.sizes.get("parts"):
        parsers["parts"] = Numbers(table, name, settings.decimal)
    if name := columns.sizes.get("since_arrival"):
        parsers["since_arrival"] = Durations(table, name, settings.decimal, SECONDS[columns.units[name] or "s"])
    return parsers


def _refuse_intervals(rows: Rows, columns: Columns) -> None:
    """Refuse evenly spaced rows that have a number beside them, as they are unlikely to be one request each."""
    steps = np.diff(np.unique(rows[TIME][:SPACING_ROWS]))
    if len(steps) <= bool(columns.sizes):
        return
    is_even = (np.abs(steps / np.median(steps) - 1) < 0.1).mean() >= 0.6
    is_sparse_grid = not columns.sizes and len(steps) > 1 and (steps % 60 == 0).all()  # Empty intervals have no row.
    counts = [name for name in columns.unexplained if is_even or not OTHER_WORDS & set(words(name))]
    if counts and (is_even or is_sparse_grid):
        pick = "" if len(columns.unexplained) == 1 else " with workload.value_column="
        raise GpusimError(
            f"rows are evenly spaced, so {', '.join(map(repr, counts[:6]))} may hold the load; add "
            f"workload.values=count, rate or counter{pick}, or workload.values=events if each row is one request"
        )
    each_lasts_a_step = "durations" in rows and (rows["durations"] == steps.min()).all()
    if columns.span and not columns.sizes and each_lasts_a_step and steps.min() >= 60:
        raise GpusimError(
            "each row ends where the next may start, so they look like intervals with no count; "
            "export a count with each, or add workload.values=events if each row is one request"
        )


def _check_unit(
    table: Table, parser: Parser, seconds: np.ndarray, columns: Columns, settings: WorkloadSettings, findings: Findings
) -> None:
    if not isinstance(parser, Durations):
        start, end = parser.names[0], parser.names[-1]
        findings.detected |= {"start_column": start, "end_column": end}
        if not is_named(start, START):
            fix = f"export a start column, or add {as_argument('workload.end_column', end)} if nothing waited"
            findings.ask(f"durations run from '{start}' to '{end}', and so include any wait; {fix}", "end_column")
        return
    if not parser.has_bare_number:
        return
    unit, known = columns.units[parser.name], seconds[np.isfinite(seconds)]
    findings.detected["duration_unit"] = unit or "s"
    if unit is not None or not len(known):
        return
    median, fix = np.median(known, overwrite_input=True), "add workload.duration_unit=s or workload.duration_unit=ms"
    if findings.detected.get("time_unit", "s") != "s":
        raise GpusimError(f"the times are not in seconds, so the unit of '{parser.name}' is unclear; {fix}")
    is_request = table.like(f"{METHOD}|{PATH}|{REQUEST_ID}") or "tokens_out" in columns.sizes
    if is_request and "gpus" not in columns.sizes and median > LONG_REQUEST_S:
        raise GpusimError(f"'{parser.name}' has a median of {median:g}, which is long for a request in seconds; {fix}")
    if settings.time_unit is None:
        findings.ask(f"'{parser.name}' is read as seconds, with a median of {median}; {fix}", "duration_unit")


def _warn_about_early_rows(rows: Rows, findings: Findings) -> None:
    """Warn of jobs from long before the rest. An export of a time range also lists older jobs that were unfinished."""
    times, few = rows[TIME], max(1, len(rows[TIME]) // 50)
    if len(times) >= 10 and times[few] > max(3600, times[-1] * (0.25 if len(times) >= 50 else 0.5)):
        early = int(np.diff(times[: few + 1]).argmax()) + 1
        findings.warn(
            f"{named_rows(rows[ROW][:early])} arrived long before the rest, and so the span is {times[-1]:,.0f} s "
            f"and not {times[-1] - times[early]:,.0f} s; remove what is from before the export's range"
        )


def _impute(rows: Rows, role: str, name: str, findings: Findings) -> np.ndarray:
    """Replace each bad size by the median of the good ones, since its request did arrive. Return their indices."""
    values = rows[role]
    is_good = (values >= 0) & (values <= LARGEST[role])
    bad = np.flatnonzero(~is_good)
    if not len(bad):
        return bad
    if len(bad) >= len(values) / 2:
        raise GpusimError(
            f"row {rows[ROW][bad].min()}: '{name}' is not a usable number, like most of that column; "
            "give its workload.duration_unit, choose another, or set workload.duration_s or workload.job_gpus instead"
        )
    findings.patch(rows[ROW][bad], f"had a missing, negative or unreadable '{name}', and took the median")
    values[bad] = np.median(values[is_good], overwrite_input=True)
    return bad
