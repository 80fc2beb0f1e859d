"""What a reading detected, left out and patched, so that none of it happens in silence."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

ROW = "__row"  # the column of row numbers, as a spreadsheet would show them


@dataclass
class Findings:
    detected: dict[str, Any] = field(default_factory=dict)
    rows_read: int = 0
    origin_s: float = 0.0  # the first time, where times are relative
    dropped: list[dict[str, Any]] = field(default_factory=list)
    patched: list[dict[str, Any]] = field(default_factory=list)
    gaps: list[tuple[float, float]] = field(default_factory=list)  # (start, length) in seconds
    warnings: list[str] = field(default_factory=list)

    def drop(self, frame: pl.DataFrame, unwanted: pl.Expr | pl.Series, reason: str, warn: bool = True) -> pl.DataFrame:
        mask = frame.select(unwanted).to_series().fill_null(False)
        if not mask.any():
            return frame
        self.dropped.append(self._noted(frame[ROW].filter(mask), f"dropped: {reason}", reason, warn))
        return frame.filter(~mask)

    def patch(self, rows: pl.Series, reason: str) -> None:
        if len(rows):
            self.patched.append(self._noted(rows, reason, reason, warn=True))

    def _noted(self, rows: pl.Series, message: str, reason: str, warn: bool) -> dict[str, Any]:
        first = rows.bottom_k(5).sort().to_list()
        if warn:
            listed = ", ".join(map(str, first)) + (f" and {len(rows) - len(first):,} more" if len(rows) > 5 else "")
            self.warnings.append(f"row{'s' * (len(rows) > 1)} {listed} {message}")
        return {"reason": reason, "rows": len(rows), "first_rows": first}
