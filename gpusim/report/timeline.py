"""The timeline as a table, which has a row for each policy and each scored step of the first draw."""

import csv
import io
from typing import Any

import numpy as np

COLUMNS = ("time_s", "policy", "load", "requested", "ready", "queue")
DECIMALS = 4
FORMULA_STARTS = ("=", "+", "-", "@")


def timeline_columns(timelines: dict[str, dict[str, np.ndarray]]) -> dict[str, list[Any]]:
    columns: dict[str, list[Any]] = {name: [] for name in COLUMNS}
    for policy, lines in timelines.items():
        columns["policy"] += [policy] * len(lines["time_s"])
        for name, values in lines.items():
            rounded = values if name in ("requested", "ready") else values.astype(float).round(DECIMALS)
            columns[name] += rounded.tolist()
    return columns


def timeline_csv(timelines: dict[str, dict[str, np.ndarray]]) -> str:
    text = io.StringIO()
    # A spreadsheet would run a name that begins like a formula, and takes one after an apostrophe as text.
    timelines = {"'" * name.lstrip().startswith(FORMULA_STARTS) + name: lines for name, lines in timelines.items()}
    rows = zip(*timeline_columns(timelines).values(), strict=True)
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *rows])
    return text.getvalue()
