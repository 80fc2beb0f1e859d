"""Every file format is read into the `Table` that this module defines."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.names import is_named, key_of, words
from gpusim.traces.readers.sources import Source

SAMPLE_ROWS = 2000
CHUNK_ROWS = 2**17
MAX_COLUMNS = 10_000
MAX_FIELDS = 1000  # Only this many fields of JSON or key=value records become columns.
PADDING = ' \t"\u00a0'  # These characters are stripped from around a cell.


@dataclass(frozen=True)
class Table:
    """Columns are chosen from a sample. Only those chosen are then read, a chunk of rows at a time."""

    sample: pl.DataFrame
    chunks: Callable[[list[str]], Iterable[pl.DataFrame]]  # Call it once. It gives ROW and the named columns.
    has_header: bool = True
    separator: str | None = None
    source: Source = field(default_factory=Source)

    def __post_init__(self) -> None:
        require_width(self.sample.width)

    @property
    def names(self) -> list[str]:
        return self.sample.columns

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {key_of(name): name for name in reversed(self.names)}

    def find(self, name: str) -> str | None:
        """Return the column of this name, whatever its letter case and punctuation."""
        return name if name in self.sample else self._by_key.get(key_of(name))

    def like(self, pattern: str, is_time: bool = False) -> list[str]:
        """Return the columns of single values whose names match the pattern."""
        return [
            each.name for each in self.sample if is_named(each.name, pattern, is_time) and not each.dtype.is_nested()
        ]

    def role(self, role: str) -> str | None:
        """Return the column to which the source gives this role."""
        return next(filter(None, map(self.find, self.source.roles.get(role, []))), None)

    def mostly_matches(self, name: str, pattern: str) -> bool:
        head = self.sample[name].drop_nulls().head(20)
        return head.dtype != pl.Duration and sum(bool(re.search(pattern, str(each))) for each in head) > len(head) / 2

    def through(self, change: Callable[[pl.DataFrame], pl.DataFrame], uses: pl.Expr) -> "Table":
        """Return a table whose chunks pass through `change`, which sees the columns of `uses` too."""

        def chunks(names: list[str]) -> Iterable[pl.DataFrame]:
            return map(change, self.chunks(list(dict.fromkeys([*names, *uses.meta.root_names()]))))

        return replace(self, chunks=chunks)

    def without(self, unwanted: pl.Expr, reason: str, findings: Findings, warn: bool = False) -> "Table":
        """Return a table that drops the unwanted rows, and reports them. Its sample never becomes empty."""
        sample = self.sample.filter(~unwanted.fill_null(False))
        table = self.through(lambda chunk: findings.skip(chunk, unwanted, reason, warn), unwanted)
        return replace(table, sample=sample) if len(sample) else table

    def with_columns(self, columns: dict[str, pl.Expr]) -> "Table":
        """Return a table with further columns, each of which is computed only if it is read."""

        def chunks(names: list[str]) -> Iterable[pl.DataFrame]:
            wanted = [columns[name].alias(name) for name in names if name in columns]
            used = [name for name in names if name not in columns]
            used += [name for each in wanted for name in each.meta.root_names()]
            return (chunk.with_columns(wanted) for chunk in self.chunks(list(dict.fromkeys(used))))

        sample = self.sample.with_columns(each.alias(name) for name, each in columns.items())
        return replace(self, sample=sample, chunks=chunks)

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
    return pl.col(f"^{pl.escape_regex(name)}$" if name.startswith(("^", "*")) else name)


def text(name: str) -> pl.Expr:
    return column(name).cast(pl.String)


def require_width(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise GpusimError(f"is over the limit of {MAX_COLUMNS:,} columns; export fewer, with a row on each line")


def parse_distinct(cells: pl.Series, parse: Callable[[pl.Series], pl.DataFrame]) -> pl.DataFrame:
    """Return `parse(cells)`, but parse each distinct text only once."""
    texts = cells.unique()
    parsed = parse(texts).with_columns(__text=texts)
    return pl.DataFrame({"__text": cells}).join(parsed, "__text", "left", maintain_order="left").drop("__text")


def listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")


def unique_names(names: list[str]) -> list[str]:
    require_width(len(names))
    seen: dict[str, None] = {}
    for index, name in enumerate(names):
        name = name or f"column {index}"
        seen[f"{name} (column {index})" if name in seen or name == ROW else name] = None
    return list(seen)
