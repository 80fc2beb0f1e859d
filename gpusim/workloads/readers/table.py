"""The one shape that every format is brought to."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

from gpusim.workloads.readers.findings import ROW

SAMPLE_ROWS = 2000


@dataclass(frozen=True)
class Table:
    """Columns are chosen from a sample, and only those chosen are then loaded."""

    sample: pl.DataFrame
    load: Callable[[list[str]], pl.DataFrame]  # the named columns and ROW
    has_header: bool = True
    separator: str | None = None

    @classmethod
    def of(cls, frame: pl.DataFrame, separator: str | None = None) -> "Table":
        frame = frame if ROW in frame.columns else frame.with_row_index(ROW, 1)
        sample = frame.drop(ROW).gather_every(max(1, len(frame) // SAMPLE_ROWS))
        return cls(sample, lambda names: frame.select(ROW, *map(column, names)), separator=separator)

    @property
    def names(self) -> list[str]:
        return self.sample.columns


def column(name: str) -> pl.Expr:
    """`pl.col` would read a name such as '^a$' or '*' as a pattern."""
    return pl.col(f"^{pl.escape_regex(name)}$")


def words(name: str) -> list[str]:
    """'RequestCount (req/s)' -> ['request', 'count', 'req', 's']"""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold())


def unique_names(names: list[str]) -> list[str]:
    seen: list[str] = []
    for index, name in enumerate(names):
        name = name or f"column {index}"
        seen.append(f"{name} (column {index})" if name in seen or name == ROW else name)
    return seen
