"""This module records what a reader detected, and each row that it dropped or patched."""

import datetime
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from gpusim.traces.trace import Question

ROW = "__row"  # This column numbers the lines of a text file, or the records of any other file.


@dataclass
class RowTally:
    reason: str
    warn: bool
    rows: int = 0
    first_rows: list[int] = field(default_factory=list)

    def add(self, rows: np.ndarray) -> None:
        self.rows += len(rows)
        self.first_rows = sorted([*self.first_rows, *np.sort(rows)[:5].tolist()])[:5]

    @property
    def named_rows(self) -> str:
        more = f" and {self.rows - len(self.first_rows):,} more" if self.rows > 5 else ""
        return f"row{'s' * (self.rows > 1)} {', '.join(map(str, self.first_rows))}{more}"

    def as_dict(self) -> dict[str, Any]:
        return {"reason": self.reason, "rows": self.rows, "first_rows": self.first_rows}


@dataclass
class Findings:
    """A reader notes its findings here. `rows_read`, `rows_used` and the dropped rows are counted apart, and add up."""

    detected: dict[str, Any] = field(default_factory=dict)
    rows_read: int = 0
    rows_used: int = 0
    origin_s: float = 0.0  # the first time, where times are relative
    dropped: dict[str, RowTally] = field(default_factory=dict)  # the dropped rows, by reason
    patched: dict[str, RowTally] = field(default_factory=dict)
    joins: list[int] = field(default_factory=list)  # the rows at which a further export begins
    gaps: list[tuple[float, float]] = field(default_factory=list)  # each gap's start and length, in seconds
    notes: list[str] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)

    def drop(self, rows: np.ndarray, reason: str, warn: bool = True) -> None:
        """Record that these rows were dropped. They have been loaded, and so are already counted as read."""
        if len(rows):
            self.dropped.setdefault(reason, RowTally(reason, warn)).add(rows)

    def skip(self, chunk: pl.DataFrame, unwanted: pl.Expr, reason: str, warn: bool = True) -> pl.DataFrame:
        """Return the chunk without the unwanted rows. They are never loaded, so they are counted as read here."""
        mask = chunk.with_columns(__unwanted=unwanted.fill_null(False))["__unwanted"]
        if not mask.any():
            return chunk
        self.rows_read += int(mask.sum())
        self.drop(chunk[ROW].filter(mask).to_numpy(), reason, warn)
        return chunk.filter(~mask)

    def patch(self, rows: np.ndarray, reason: str) -> None:
        if len(rows):
            self.patched.setdefault(reason, RowTally(reason, warn=True)).add(rows)

    def move_start(self, seconds: float) -> None:
        """Record that the first arrival lies this long after the first time that was read."""
        if start := self.detected["start"]:
            moved = datetime.datetime.fromisoformat(start) + datetime.timedelta(seconds=seconds)
            self.detected["start"] = moved.isoformat()
        else:
            self.origin_s += seconds

    def warn(self, note: str) -> None:
        if (note := " ".join(note.split())) not in self.notes:
            self.notes.append(note)

    def ask(self, note: str, *keys: str, is_for_all: bool = False) -> None:
        """Warn of a guess. Unless one of these keys of `workload` is set, it is a question too."""
        self.warn(note)
        self.questions.append(Question(" ".join(note.split()), keys, is_for_all))

    @property
    def warnings(self) -> list[str]:
        dropped = [f"{each.named_rows} dropped: {each.reason}" for each in self.dropped.values() if each.warn]
        return [*dropped, *(f"{each.named_rows} {each.reason}" for each in self.patched.values()), *self.notes]


def named_rows(rows: np.ndarray) -> str:
    (entry := RowTally("", warn=False)).add(rows)
    return entry.named_rows
