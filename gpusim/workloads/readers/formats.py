"""Open a file, and tell its format from its contents rather than its name."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

import polars as pl

from gpusim.errors import GpusimError
from gpusim.workloads.readers.delimited import delimited_table
from gpusim.workloads.readers.findings import ROW, Findings
from gpusim.workloads.readers.json_formats import json_table
from gpusim.workloads.readers.table import SAMPLE_ROWS, Table, column

MAX_BYTES = 4 * 2**30  # after decompression
_CHUNK = 2**24
_REFUSED = {
    b"PK\x03\x04": "is a spreadsheet or a zip archive; save or extract it as CSV",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet; save it as CSV",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; decompress it, or use gzip",
    b"\xfd7zXZ": "is compressed with xz; decompress it, or use gzip",
    b"BZh9": "is compressed with bzip2; decompress it, or use gzip",
}


def open_table(path: Path, findings: Findings) -> Table:
    data = _read_bytes(path)
    if data.startswith(b"PAR1"):
        findings.detected["format"] = "parquet"
        return Table(
            pl.read_parquet(data, n_rows=SAMPLE_ROWS),
            lambda names: pl.scan_parquet(io.BytesIO(data)).select(map(column, names)).with_row_index(ROW, 1).collect(),
        )
    for magic, reason in _REFUSED.items():
        if data.startswith(magic):
            raise GpusimError(reason)
    text, findings.detected["encoding"] = _as_utf8(data)
    if not re.search(rb"\S", text):
        raise GpusimError("is empty; export it again")
    if text[:4096].count(0) > 4:
        raise GpusimError("is not text, JSON or Parquet; export it as CSV")
    if re.match(rb'\s*(\{\s*["}]|\[\s*[\[{\]])', text):
        return json_table(text, findings)
    return delimited_table(text, findings)


def _read_bytes(path: Path) -> bytes:
    if not path.exists() or path.is_dir():
        raise GpusimError(
            "is a folder; name a file in it" if path.is_dir() else "there is no such file; check workload.path"
        )
    too_large = GpusimError(f"is over the limit of {MAX_BYTES / 2**30:g} GiB; export less, or a row per interval")
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    data = path.read_bytes()
    if not data.startswith(b"\x1f\x8b"):
        return data
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while chunk := file.read(_CHUNK):
                if unpacked.write(chunk) and unpacked.tell() > MAX_BYTES:
                    raise too_large
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise GpusimError("is a damaged or truncated gzip file; copy it again") from None
    return unpacked.getvalue()


def _as_utf8(data: bytes) -> tuple[bytes, str]:
    head = data[:2048]
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif head.count(0) > len(head) // 3:  # UTF-16 with no mark: every other byte of Latin text is 0
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    else:
        encoding = "utf-8" if _is_utf8(data) else "cp1252"
    text = data if encoding == "utf-8" else data.decode(encoding, errors="replace").encode()
    while text.startswith(codecs.BOM_UTF8):
        text = text[3:]
    if b"\n" not in text[:65536].rstrip():
        text = text.replace(b"\r", b"\n")
    return text.removesuffix(b"\x1a"), encoding


def _is_utf8(data: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for start in range(0, len(data), _CHUNK):
            decoder.decode(data[start : start + _CHUNK], final=start + _CHUNK >= len(data))
    except UnicodeDecodeError:
        return False
    return True
