"""This module loads columns as arrays. Each chunk becomes numbers as it is read, so only the used cells take memory."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.table import Table

TIME, LABEL, ID = "__time", "__label", "__id"  # These are the keys of a row's time, series and hashed id.
MAX_CELLS = 300_000_000  # This limits the rows times the columns that are used.


class Parser(Protocol):
    """A parser sees every chunk before it gives any value, since the last row may decide how the first is read."""

    names: list[str]  # the columns that the parser reads

    def add(self, chunk: pl.DataFrame) -> None: ...

    def finish(self) -> np.ndarray: ...


class Buffer:
    """A buffer is an array that grows in place."""

    def __init__(self, dtype: type = np.float64, start: "Buffer | None" = None) -> None:
        self._dtype = dtype
        self._bytes: bytearray = bytearray() if start is None else start._bytes.copy()

    def add(self, values: pl.Series) -> None:
        self._bytes += np.ascontiguousarray(values.to_numpy(), self._dtype).data

    def take(self) -> np.ndarray:
        taken, self._bytes = self._bytes, bytearray()
        return np.frombuffer(taken, self._dtype)


class Computed:
    """This parser evaluates an expression, such as a hash of some columns."""

    def __init__(self, expression: pl.Expr, dtype: type) -> None:
        self.names, self._expression, self._values = expression.meta.root_names(), expression, Buffer(dtype)

    def add(self, chunk: pl.DataFrame) -> None:
        self._values.add(chunk.select(self._expression).to_series())

    def finish(self) -> np.ndarray:
        return self._values.take()


class Codes:
    """This class stores repeated text as an index into `texts`. It gives up past `most` different texts."""

    def __init__(self, most: int) -> None:
        self.texts: dict[str, int] = {}
        self.has_too_many, self._most, self._codes = False, most, Buffer(np.uint16)

    def add(self, cells: pl.Series) -> None:
        found = [] if self.has_too_many else cells.unique(maintain_order=True).head(self._most + 1).to_list()
        self.has_too_many |= len(self.texts.keys() | found) > self._most
        if self.has_too_many:
            self._codes.add(pl.zeros(len(cells), eager=True))
        else:
            codes = {text: self.texts.setdefault(text, len(self.texts)) for text in found}
            self._codes.add(cells.replace_strict(codes, return_dtype=pl.UInt16))

    def take(self) -> np.ndarray:
        return self._codes.take()


class Rows(dict[str, np.ndarray]):
    """Rows are arrays of equal length, with ROW among them. NaN stands for an empty or unreadable cell."""

    def drop(self, unwanted: np.ndarray, findings: Findings, reason: str) -> None:
        if unwanted.any():
            findings.drop(self[ROW][unwanted], reason)
            self.keep(~unwanted)

    def keep(self, index: np.ndarray) -> None:
        for name in self:  # Only one array is ever held twice.
            self[name] = self[name][index]


def distinct(values: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values. `np.unique` hashes, and is many times slower on nearly sorted values."""
    ordered = np.sort(values, kind="stable")
    return ordered[np.append(True, ordered[1:] != ordered[:-1])]


def load(table: Table, parsers: Mapping[str, Parser], findings: Findings) -> Rows:
    numbers, count = Buffer(np.uint32), 0

    def parse(chunk: pl.DataFrame) -> None:
        numbers.add(chunk[ROW])
        for parser in parsers.values():
            parser.add(chunk)

    # One chunk is parsed while the next is read.
    with ThreadPoolExecutor(1) as worker:
        parsed = worker.submit(lambda: None)
        for chunk in table.chunks(list(dict.fromkeys(name for each in parsers.values() for name in each.names))):
            if (count := count + len(chunk)) > (most := MAX_CELLS // max(len(parsers), 3)):
                raise GpusimError(f"is over the limit of {most:,} rows; export less, or a row per interval")
            parsed.result()
            parsed = worker.submit(parse, chunk) if len(chunk) else parsed
        parsed.result()
    findings.rows_read += count
    if not count:
        why = "".join(f" ({each.named_rows}: {each.reason})" for each in findings.dropped.values())
        raise GpusimError(f"has no rows to use{why}; check the export{' and workload.where' * bool(why)}")
    return Rows({ROW: numbers.take()} | {key: parser.finish() for key, parser in parsers.items()})
