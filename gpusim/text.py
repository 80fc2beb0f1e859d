"""From bytes to text, for every file that a user brings."""

import io
from typing import Any

import chardet

ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")


def as_text(stream: "io.BufferedReader[Any]", newline: str | None = None) -> io.TextIOWrapper:
    """The encoding is told from the bytes that fill the stream's buffer."""
    encoding = chardet.detect(stream.peek(), include_encodings=ENCODINGS)["encoding"]
    return io.TextIOWrapper(stream, encoding or "utf-8", errors="replace", newline=newline)
