"""A learning curve is stored as `curve.csv`, with a row for step 0 and a row for each log line."""

import csv
import io
from pathlib import Path

from gpusim.common.errors import GpusimError

CURVE = "curve.csv"
COLUMNS = ("steps", "seconds", "return_mean", "share_of_optimum", "out_of_budget_share", "unfinished")
Curve = list[dict[str, float]]


def curve_csv(curve: Curve) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(curve)
    return text.getvalue()


def read_curve(path: Path) -> Curve:
    try:
        rows = csv.DictReader(path.read_text("utf-8-sig").splitlines())
        return [{name: float(row[name]) for name in ("steps", "return_mean")} for row in rows]
    except (ValueError, KeyError, TypeError):
        raise GpusimError(f"{path} is damaged; copy it again, or delete it") from None
