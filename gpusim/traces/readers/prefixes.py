"""This module reads what a log says about the prompts that begin alike: block hashes, or a conversation's id."""

import numpy as np
import polars as pl

from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.names import BLOCK_HASHES, CONVERSATION, is_named
from gpusim.traces.readers.rows import Buffer
from gpusim.traces.readers.table import Table
from gpusim.traces.trace import Blocks

PREFIX, TURN = "prefix", "conversation"  # These are the roles of the two columns.
_HASH = r"""[^\s,;|\[\](){}"']+"""


def prefix_columns(table: Table, settings: WorkloadSettings) -> dict[str, str]:
    """Return at most one column, by its role. A column that the user names wins, and otherwise block hashes do."""
    given = {PREFIX: settings.prefix_column, TURN: settings.conversation_column}
    for role, name in given.items():
        if name is not None and str(name).lower() != "none":
            return {role: table.named(name, role)}
    for role, pattern in ((PREFIX, BLOCK_HASHES), (TURN, CONVERSATION)):
        if given[role] is None and (found := [name for name in table.names if is_named(name, pattern, False)]):
            return {role: found[0]}
    return {}


class BlockHashes:
    """This parser gives each row the key of its last block, or 0 if it has none, and keeps each distinct block once.

    A key covers its block and all blocks before it, as in vLLM, whether or not the log's own hashes do.
    """

    def __init__(self, name: str) -> None:
        self.names, self._last = [name], Buffer(np.uint64)
        self._found: list[pl.DataFrame] = []

    def add(self, chunk: pl.DataFrame) -> None:
        cells = chunk[self.names[0]]
        is_list = isinstance(cells.dtype, pl.List | pl.Array)
        lists = cells.cast(pl.List(pl.String)) if is_list else cells.cast(pl.String).str.extract_all(_HASH)
        counts = lists.list.len().fill_null(0).to_numpy().astype(np.int64)
        ends, hashes = counts.cumsum(), lists.filter(counts > 0).explode()
        depths = np.arange(1, len(hashes) + 1) - np.repeat(ends - counts, counts)
        terms = pl.DataFrame({"hash": hashes, "depth": depths}).hash_rows().to_numpy()
        totals = np.append(np.uint64(0), terms.cumsum())  # The sums wrap around, and their differences are exact.
        self._last.add(pl.Series(totals[ends] - totals[ends - counts]))
        keys = totals[1:] - np.repeat(totals[ends - counts], counts)
        found = pl.DataFrame({"key": keys, "parent": keys - terms, "depth": depths.astype(np.int32)})
        self._found.append(found.unique("key", maintain_order=True))

    def finish(self) -> np.ndarray:
        return self._last.take()

    def blocks(self, last: np.ndarray) -> Blocks:
        """Return the blocks of the rows that were kept, which have these keys."""
        found = pl.concat(self._found).unique("key", maintain_order=True).with_row_index()

        def index(keys: pl.Series) -> np.ndarray:
            joined = pl.DataFrame({"key": keys}).join(
                found.select("key", "index"), "key", "left", maintain_order="left"
            )
            return joined["index"].cast(pl.Int64).fill_null(-1).to_numpy()

        return Blocks(index(pl.Series(last)), index(found["parent"]), found["depth"].cast(pl.Int64).to_numpy())
