"""This module parses a JSON file one value at a time, so that a long list is never in memory at once."""

import json
import re
from collections.abc import Iterator
from typing import Any

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.lines import Lines

MAX_VALUE_CHARS = 2**28
NEW_LIST = object()
_GAP = re.compile(r"[\s,]*")


def json_values(lines: Lines) -> Iterator[Any]:
    """Yield each of the file's JSON documents. For a list, yield NEW_LIST and then its items."""
    pieces, decoder = lines.pieces(), json.JSONDecoder()
    text, at, first_row, last_row, in_list = "", 0, 1, 1, False
    while True:
        at, failure = _GAP.match(text, at).end(), None  # type: ignore[union-attr]
        if text[at : at + 1] == "[]"[in_list]:
            at, in_list = at + 1, not in_list
            yield from [NEW_LIST] * in_list
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            failure = GpusimError(
                f"is not valid JSON at line {first_row + error.lineno - 1} ({error.msg}); export it again"
            )
            if error.pos < len(text) - 16 and not error.msg.startswith("Unterminated"):
                raise failure from None
        except (RecursionError, ValueError):
            raise GpusimError("has too deep a nesting or too long a number for a trace; export it again") from None
        else:
            yield value
            continue

        # The value goes on past the text in hand. Doubling that keeps the repeated parsing cheap.
        first_row, parts, size = first_row + text.count("\n", 0, at), [text[at:]], len(text) - at
        if size > MAX_VALUE_CHARS:
            raise GpusimError(
                f"has an object of over {MAX_VALUE_CHARS // 2**20} MiB; export it in parts, and join them"
            )
        for piece in pieces:
            parts += ["\n" * min(piece.row - last_row, 1000), piece.text]
            last_row, size = piece.row + piece.rows - 1, size + len(piece.text)
            if size >= min(2 * len(parts[0]), MAX_VALUE_CHARS + 1):
                break
        if len(parts) == 1:
            if parts[0] or in_list:
                raise failure
            return
        text, at = "".join(parts), 0
