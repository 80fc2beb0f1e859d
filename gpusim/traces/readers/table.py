"""Every file format is read into the `Table` that this module defines."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW
from gpusim.traces.readers.names import words

SAMPLE_ROWS = 2000
CHUNK_ROWS = 2**17
PADDING = ' \t"\u00a0'  # These characters are stripped from around a cell.


@dataclass(frozen=True)
class Table:
    """Columns are chosen from a sample. Only those chosen are then read, a chunk of rows at a time."""

    sample: pl.DataFrame
    chunks: Callable[[list[str]], Iterable[pl.DataFrame]]  # Call it once. It gives ROW and the named columns.
    has_header: bool = True
    separator: str | None = None
    is_log: bool = False  # whether the format itself says that a row is one request or job
    time: str | None = None  # the column of arrival times, where the format says which it is

    @property
    def names(self) -> list[str]:
        return self.sample.columns

    def count_distinct(self, names: list[str]) -> int:
        """Return how many of the sample's rows differ in these columns."""
        return self.sample.select(map(column, names)).n_unique()

    def named(self, given: int | str, role: str) -> str:
        """Return the column that the user's setting for this role names, by name or by index."""
        for matches in (
            [name for name in self.names if name == str(given)],
            [name for name in self.names if words(name) == words(str(given))],
            self.names[given : given + 1] if isinstance(given, int) else [],
        ):
            if len(matches) == 1:
                return matches[0]
        fix = f"set workload.{role}_column to an index from 0, or one of {listed(self.names)}"
        raise GpusimError(f"there is no column {given!r}; {fix}")


def column(name: str) -> pl.Expr:
    """Select a column by its literal name. `pl.col` would read a name such as '^a$' or '*' as a pattern."""
    return pl.col(f"^{pl.escape_regex(name)}$")


def parse_distinct(cells: pl.Series, parse: Callable[[pl.Series], pl.DataFrame]) -> pl.DataFrame:
    """Return `parse(cells)`, but parse each distinct text only once."""
    texts = cells.unique()
    parsed = parse(texts).with_columns(__text=texts)
    return pl.DataFrame({"__text": cells}).join(parsed, "__text", "left", maintain_order="left").drop("__text")


def listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")


def unique_names(names: list[str]) -> list[str]:
    seen: list[str] = []
    for index, name in enumerate(names):
        name = name or f"column {index}"
        seen.append(f"{name} (column {index})" if name in seen or name == ROW else name)
    return seen
