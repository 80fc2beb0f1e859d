"""This module opens a file, and detects its format from its contents rather than its name."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl
from xopen import xopen

from gpusim.common.errors import GpusimError
from gpusim.common.text import as_text
from gpusim.traces.readers import logs, sacct_text, swf
from gpusim.traces.readers.delimited import delimited_table
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.json_formats import MAX_DEPTH, json_log_table, json_table
from gpusim.traces.readers.lines import Lines
from gpusim.traces.readers.names import time_rank
from gpusim.traces.readers.table import CHUNK_ROWS, SAMPLE_ROWS, Table, column

MAX_PACKED_PARQUET_BYTES = 2**30
_REFUSED = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive; save or extract it as CSV",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet; save it as CSV",
}


@contextmanager
def open_table(path: Path, findings: Findings) -> Iterator[Table]:
    with _opened(path) as file:
        is_parquet = file.peek().startswith(b"PAR1") and file.seekable()
        table = _parquet_table(file, findings) if is_parquet else _table(_unpacked(file), findings)
        yield logs.unwrapped(table, findings)


def is_json(lines: Lines) -> bool:
    return bool(re.match(r'\s*(\{\s*["}]|\[\s*[\[{\]])', "\n".join(line.text[:4096] for line in lines.head[:8])))


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    """Open the file, and put its name in any error that arises while it is open."""
    try:
        if path.is_dir():
            raise GpusimError("is a folder; name a file in it")
        if not path.exists():
            raise GpusimError("there is no such file; check workload.path")
        with path.open("rb") as file:
            yield file
    except GpusimError as error:
        raise GpusimError(f"{path}: {' '.join(str(error).splitlines())}") from None
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise GpusimError(f"{path}: cannot be parsed ({str(error).splitlines()[0][:160]}); export it again") from None


class _Unpacked(io.RawIOBase):
    def __init__(self, file: io.BufferedReader) -> None:
        file.raw.name = ""  # type: ignore[attr-defined]  # xopen would trust the suffix over the contents.
        self._stream = xopen(file, "rb", threads=0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return self._stream.readinto(buffer)  # type: ignore[attr-defined]
        except Exception as error:  # Each codec raises its own types.
            raise GpusimError(f"is damaged or truncated ({error}); copy it again") from None


def _unpacked(file: io.BufferedReader) -> "io.BufferedReader[Any]":
    stream = io.BufferedReader(_Unpacked(file), 2**16)
    for magic, reason in _REFUSED.items():
        if stream.peek().startswith(magic):
            raise GpusimError(reason)
    return stream


def _lines(stream: "io.BufferedReader[Any]", findings: Findings) -> Lines:
    text = as_text(stream)
    findings.detected["encoding"] = text.encoding.lower().removesuffix("-sig").replace("windows-", "cp")
    lines = Lines(text)
    if not lines.head:
        raise GpusimError("is empty; export it again")
    if sum(line.text.count("\0", 0, 4096) for line in lines.head[:8]) > 4:
        raise GpusimError("is not text, JSON or Parquet; export it as CSV")
    return lines


def _table(stream: "io.BufferedReader[Any]", findings: Findings) -> Table:
    if stream.peek().startswith(b"PAR1"):  # The Parquet is compressed or piped, so a reader cannot seek its footer.
        data = stream.read(MAX_PACKED_PARQUET_BYTES)
        if stream.peek():
            raise GpusimError("is over the limit of 1 GiB for compressed Parquet; decompress it")
        return _parquet_table(io.BytesIO(data), findings)
    if is_json(lines := _lines(stream, findings)):
        return json_table(lines, findings)
    # A table may quote the lines of a log, but only a table has a header.
    has_header = any(time_rank(cell) is not None for cell in re.split(r"[\t,;|]", lines.head[0].text))
    log_readers = () if has_header else (json_log_table, logs.log_table)
    for reader in (sacct_text.sacct_table, swf.swf_table, logs.w3c_table, *log_readers):
        if table := reader(lines, findings):
            return table
    return delimited_table(lines, findings)


def _parquet_table(source: io.BufferedReader | io.BytesIO, findings: Findings) -> Table:
    findings.detected["format"] = "parquet"
    frame = pl.scan_parquet(source)
    for _ in range(MAX_DEPTH):
        nested = [name for name, dtype in frame.collect_schema().items() if dtype == pl.Struct]
        frame = frame.unnest(nested, separator=".") if nested else frame

    def chunks(names: list[str]) -> Iterator[pl.DataFrame]:
        return frame.select(map(column, names)).with_row_index(ROW, 1).collect_batches(chunk_size=CHUNK_ROWS)

    return Table(frame.head(SAMPLE_ROWS).collect(), chunks)
