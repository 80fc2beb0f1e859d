"""This module decodes the text of every file that a user brings."""

import io
from typing import Any

import chardet

ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def as_text(stream: "io.BufferedReader[Any]", newline: str | None = None) -> io.TextIOWrapper:
    """Decode a stream in the encoding that its buffered bytes show. ASCII may go on as UTF-8 after those bytes."""
    encoding = chardet.detect(stream.peek(), include_encodings=ENCODINGS)["encoding"]
    return io.TextIOWrapper(
        stream, "utf-8" if encoding in (None, "ascii") else encoding, errors="replace", newline=newline
    )
