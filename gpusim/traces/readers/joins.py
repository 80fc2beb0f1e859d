"""This module handles several exports in one file, whose ranges of time may overlap."""

import itertools

import numpy as np
import polars as pl

from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.rows import LABEL, TIME, Rows

MAX_JOINS = 1000  # With more joins than this, each export is taken for a page of one result.


def drop_overlaps(rows: Rows, findings: Findings) -> None:
    """Drop the rows of an export that agrees with earlier ones for all the time that they share.

    An export with other rows in that time is of another server or series, so all of its rows count.
    """
    if not 0 < len(findings.joins) <= MAX_JOINS:
        return
    times = rows[TIME]
    starts = np.unique([0, *np.searchsorted(rows[ROW], findings.joins), len(times)])
    is_repeat = np.zeros(len(times), bool)
    for start, stop in itertools.pairwise(starts[1:]):
        low, high = max(times[:start].min(), times[start:stop].min()), min(times[:start].max(), times[start:stop].max())
        shared = np.flatnonzero((times[:stop] >= low) & (times[:stop] <= high) & ~is_repeat[:stop])
        if not len(shared):
            continue
        cells = pl.DataFrame({name: values[shared] for name, values in rows.items() if name != ROW})
        keys = pl.DataFrame({"cells": cells.hash_rows(), "is_later": shared >= start})
        copies = keys.with_columns(copy=pl.int_range(pl.len()).over("cells", "is_later")).select("cells", "copy")
        is_matched = copies.is_duplicated().to_numpy()
        # An export may have been cut in the middle of its first or last second.
        is_inside = (times[shared] > low) & (times[shared] < high)
        is_intervals = findings.detected.get("row_is") == "interval"
        if is_matched[is_inside].all() if is_inside.any() else is_matched.all() or (is_intervals and low == high):
            is_repeat[shared] = is_matched & (shared >= start)
            if is_intervals and times[start:stop].max() > high:  # The earlier export ended within an interval.
                at_end = shared[~is_matched & (times[shared] == high)]
                earlier, later = at_end[at_end < start], at_end[at_end >= start]
                is_repeat[earlier] = np.isin(rows[LABEL][earlier], rows[LABEL][later])
        elif is_inside.any() and findings.detected.get("row_is") == "event":
            row = rows[ROW][start]
            findings.warn(f"the export from row {row} on overlaps an earlier one in time with other rows; both count")
    rows.drop(is_repeat, findings, "another export in the file has that row too")
