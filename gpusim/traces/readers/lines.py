"""This module reads a text file in blocks of whole lines, so that it is never in memory at once."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW
from gpusim.traces.readers.table import SAMPLE_ROWS

BLOCK_CHARS = 2**22
HEAD_CHARS = 2**18
MAX_LINE_CHARS = 2**24
MAX_CHARS = 2**35
COLOUR = r"\x1b\[[0-9;]*[mK]"  # This pattern matches the colour codes of a terminal.


class Block(NamedTuple):
    row: int  # the number of the block's first line, from 1
    text: str

    @property
    def rows(self) -> int:
        return self.text.count("\n") + 1

    def starting_at(self, row: int) -> "Block":
        skipped = max(0, row - self.row)
        return Block(self.row + skipped, "".join(self.text.split("\n", skipped)[skipped:]))

    def after(self, earlier: "Block | None") -> "Block":
        """Return this block with `earlier` in front, which holds the lines of an unfinished record."""
        if earlier is None:
            return self
        blank = self.row - earlier.row - earlier.rows
        if len(earlier.text) + blank > MAX_LINE_CHARS:
            raise GpusimError(f"row {earlier.row} starts a record that never ends; check its quotes")
        return Block(earlier.row, earlier.text + "\n" * (blank + 1) + self.text)

    def lines(self) -> pl.DataFrame:
        """Return the lines that are not blank, in the columns ROW and `line`."""
        lines = pl.Series("line", [self.text]).str.split("\n").explode().to_frame().with_row_index(ROW, self.row)
        return lines.filter(pl.col("line").str.contains(r"\S"))


class Lines:
    """This class streams a text file once, so the file may be a pipe. `head` serves to detect the format."""

    def __init__(self, stream: TextIO) -> None:
        self._rest, self._first = _blocks(stream), list[Block]()
        self.head: list[Block] = []  # the first lines that are not blank, each as a block
        size = 0
        for block in self._rest:
            self._first.append(block)
            row, at = block.row, 0
            for line in re.finditer(r"(?m)^[^\S\n]*\S.*", block.text):
                row, at = row + block.text.count("\n", at, line.start()), line.start()
                self.head.append(Block(row, line[0]))
                size += len(line[0])
                if len(self.head) >= SAMPLE_ROWS or (size >= HEAD_CHARS and len(self.head) >= 3):
                    return
            if size >= MAX_LINE_CHARS or len(self._first) >= 8:
                return

    def head_lines(self) -> pl.DataFrame:
        return pl.DataFrame(self.head, {ROW: pl.UInt32, "line": pl.String}, orient="row")

    def pieces(self) -> Iterator[Block]:
        """Return the blocks, with a very long line cut into several pieces."""
        first, self._first = self._first, []
        return itertools.chain(first, self._rest)

    def blocks(self, from_row: int = 1) -> Iterator[Block]:
        for block in self.pieces():
            if len(block.text) - block.text.rfind("\n") > MAX_LINE_CHARS:
                raise GpusimError(
                    f"has a line of over {MAX_LINE_CHARS:,} characters; export it with a row on each line"
                )
            if (block := block.starting_at(from_row)).text:
                yield block


def _blocks(stream: TextIO) -> Iterator[Block]:
    row, size = 1, 0
    while text := stream.read(BLOCK_CHARS) + stream.readline(MAX_LINE_CHARS):
        size, line_ends = size + len(text), text.count("\n")
        if size > MAX_CHARS or row + line_ends >= 2**32:
            raise GpusimError(f"is over the limit of {MAX_CHARS / 2**30:g} GiB; export less, or a row per interval")
        # Files that were joined have the marks of their starts and ends inside.
        text = text.replace("\ufeff", "").replace("\x1a", "")
        text = re.sub(COLOUR, "", text) if "\x1b" in text else text
        if text and not text.isspace():
            body = text.lstrip("\n")
            yield Block(row + len(text) - len(body), body.rstrip("\n"))
        row += line_ends
