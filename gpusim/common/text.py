"""From bytes to text, for every file that a user brings."""

import io
from typing import Any

import chardet

ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def as_text(stream: "io.BufferedReader[Any]", newline: str | None = None) -> io.TextIOWrapper:
    """The encoding is told from the bytes that fill the stream's buffer. Past those, ASCII may go on as UTF-8."""
    encoding = chardet.detect(stream.peek(), include_encodings=ENCODINGS)["encoding"]
    return io.TextIOWrapper(
        stream, "utf-8" if encoding in (None, "ascii") else encoding, errors="replace", newline=newline
    )
