"""This module finds the rows that repeat others: by their ids, or where joined exports overlap in time."""

import itertools

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError, as_argument
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.rows import ID, LABEL, TIME, Rows
from gpusim.traces.readers.table import text

MAX_JOINS = 1000  # With more joins than this, each export is taken for a page of one result.


def hashed_ids(names: list[str]) -> pl.Expr:
    """Hash the ids in these columns. The hash is 0 where the first is missing, or only stands in for an id."""
    has_id = ~text(names[0]).str.contains(r"(?i)^(-|null|none|nan|n/?a|unknown|[-0]{8,})$").fill_null(True)
    return pl.when(has_id).then(pl.struct(map(text, names)).hash()).otherwise(0)


def merge_repeats(rows: Rows, names: list[str], within_s: float, findings: Findings) -> None:
    """Keep the first row of each id, with the largest of each size that its rows give.

    Rows of one id that lie over `within_s` apart may be several requests, and so the user is asked about them.
    """
    ids = pl.Series(rows.pop(ID))
    shared = (ids.is_duplicated() & (ids != 0)).arg_true().to_numpy()
    if not len(shared):
        return
    shared = shared[np.lexsort((rows[TIME][shared], ids.to_numpy()[shared]))]
    is_first = np.append(True, np.diff(ids.to_numpy()[shared]) != 0)
    lengths = np.nan_to_num(rows["durations"][shared], neginf=0) if "durations" in rows else np.zeros(len(shared))
    is_other = np.diff(rows[TIME][shared]) > within_s + (np.maximum(lengths[1:], lengths[:-1]) if within_s else 0)
    differs = (np.diff(lengths) != 0) & ~is_first[1:]
    if not within_s and differs.sum() > 0.1 * len(ids):  # These look like the tasks of an array.
        is_other |= differs
    if (is_other := is_other & ~is_first[1:]).any():
        first, second = np.sort(rows[ROW][shared[is_other.argmax() :][:2]])
        raise GpusimError(
            f"rows {first} and {second} differ, but share their '{names[0]}'; add "
            f"{as_argument('workload.id_column', names[0])} if such rows are one request, or workload.id_column=none"
        )
    for size in rows.keys() - {ROW, TIME}:
        rows[size][shared[is_first]] = np.fmax.reduceat(rows[size][shared], np.flatnonzero(is_first))
    is_repeat = np.zeros(len(ids), bool)
    is_repeat[shared[~is_first]] = True
    rows.drop(is_repeat, findings, f"another row has the same '{names[0]}'")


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
