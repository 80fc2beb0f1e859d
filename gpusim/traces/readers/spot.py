"""This module reads a trace of spot capacity, whose rows give a count or say that an instance was added or removed."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.settings.env import MAX_GPUS, SpotTraceSettings
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.formats import open_table
from gpusim.traces.readers.intervals import Labels
from gpusim.traces.readers.names import words
from gpusim.traces.readers.numbers import Numbers, is_numeric
from gpusim.traces.readers.rows import LABEL, TIME
from gpusim.traces.readers.table import Table, listed
from gpusim.traces.readers.time_columns import time_columns
from gpusim.traces.readers.times import Times, load_with_times
from gpusim.traces.spot import SpotTrace

_CHANGES = {"add": 1.0, "remove": -1.0}
_COUNT_WORDS = {"gpus", "gpu", "available", "availability", "capacity", "count", "instances", "spot"}


def read_spot_trace(settings: SpotTraceSettings) -> SpotTrace:
    assert settings.path is not None
    findings, as_traffic = Findings(), WorkloadSettings(kind="trace", **dataclasses.asdict(settings))
    try:
        with open_table(Path(settings.path).expanduser(), findings) as table:
            time, clock = time_columns(table, as_traffic)
            times, counts = Times(table, time, as_traffic, clock), _count_parser(table, {time, clock}, settings)
            # A row marks a change, so rows may lie far apart.
            rows = load_with_times(table, times, {LABEL: Labels([]), "gpus": counts}, findings, may_be_sparse=True)
            rows.drop(np.isnan(rows["gpus"]), findings, "the count is missing")
            if not len(rows[ROW]):
                raise GpusimError("has no row with a count; check workload.value_column")
            if (is_part := rows["gpus"] % 1 > 0).any() and settings.value_column is None:
                raise GpusimError(
                    f"row {rows[ROW][is_part.argmax()]}: '{counts.name}' is no whole number of GPUs; "
                    "give a trace of capacity and not of prices, or confirm it with workload.value_column"
                )
            rows.keep(_in_order_of_time(rows[TIME]))
            is_last = np.append(np.diff(rows[TIME]) > 0, True)  # It marks the last row of each time.
            gpus = (rows["gpus"].cumsum() if isinstance(counts, _Changes) else rows["gpus"])[is_last] * settings.scale
            if (is_wrong := (gpus < 0) | (gpus > MAX_GPUS)).any():
                raise GpusimError(
                    f"row {rows[ROW][is_last][is_wrong.argmax()]} has a count below 0 or far too large; fix it"
                )
    except GpusimError as error:
        raise GpusimError(_for_spot(str(error))) from None
    warnings = [f"{settings.path}: {_for_spot(warning)}" for warning in findings.warnings]
    return SpotTrace(rows[TIME][is_last] - rows[TIME][0], np.floor(gpus + 1e-9).astype(np.int64), warnings)


def _for_spot(message: str) -> str:
    return re.sub(r"\bworkload\.(?=[a-z_]+\b(?!\.))(?!csv|txt|json)", "env.spot_trace.", message)


def _in_order_of_time(times: np.ndarray) -> np.ndarray:
    """Return the indices that sort the times. Ties keep the file's order, or reverse it if the file runs backwards."""
    rows = np.arange(len(times))[:: -1 if times[0] > times[-1] and (np.diff(times) <= 0).all() else 1]
    return rows[np.argsort(times[rows], kind="stable")]


def _count_parser(table: Table, clocks: set[str | None], settings: SpotTraceSettings) -> Numbers:
    others = [name for name in table.names if name not in clocks]
    if settings.value_column is not None:
        others = [table.named(settings.value_column, "value")]
    for name in others:
        if table.sample[name].dtype == pl.String and _as_changes(table.sample[name]).is_not_null().mean() == 1:
            return _Changes(table, name, None)
    times = [name for name in table.names if name in clocks]
    for name in (name for name in table.names if name not in clocks and not is_numeric(table.sample[name])):
        if table.count_distinct([*times, name]) > table.count_distinct(times):
            raise GpusimError(f"has a series for each '{name[:40]}'; keep the rows of one, or sum them")
    numeric = [name for name in others if is_numeric(table.sample[name])]
    found = numeric if len(numeric) == 1 else [name for name in numeric if _COUNT_WORDS & set(words(name))]
    if len(found) != 1:
        raise GpusimError(
            f"it is not clear which column counts the GPUs; set workload.value_column, of {listed(table.names)}"
        )
    return Numbers(table, found[0], settings.decimal)


def _as_changes(cells: pl.Series) -> pl.Series:
    return cells.str.to_lowercase().replace_strict(_CHANGES, default=None, return_dtype=pl.Float64)


class _Changes(Numbers):
    """This parser reads a column that says `add` or `remove` as 1 or -1."""

    def _read(self, cells: pl.Series, rows: pl.Series) -> dict[str, pl.Series]:
        return {"point": _as_changes(cells)}
