"""The prefix cache of each replica in the event simulation, by vLLM's rules.

Running requests hold the nodes on their paths, and a node that several hold is in memory once. What a request frees
joins the end of a free list, last token first, and stays valid until the replica needs that memory, oldest first. So
the cache is whatever the running requests leave. Memory that was never used goes before all of that.

A node is freed after its children, and so is reused after them. The cached part of a path is therefore its start.
"""

from typing import NamedTuple

import numpy as np
import torch

from gpusim.runtime.memory import require_memory
from gpusim.sim.engines.common import compiled, compiled_apart
from gpusim.workloads.prefixes import NONE, PrefixTree

# An entry is one node of one copy of the log. `users` counts the requests that end in it, and its children in use.
# `gap` is the freed tokens just before it in the free list that no prompt will repeat. `chain` is the next entry of its
# bucket, or the next spare one. Entry 0 is both ends of the free list, and stands for none elsewhere.
ENTRY = np.dtype([("key", np.int64), ("gap", np.int64)] + [(name, np.int32) for name in ("tokens", "users")]
                 + [(name, np.int32) for name in ("older", "newer", "chain", "bucket")])  # fmt: skip
TABLE = np.dtype([(name, np.int64) for name in ("listed", "made", "spare")])
HITS, QUERIES = range(2)  # These index `Caches.counted`.
GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Caches(NamedTuple):
    """The caches of all replicas. Zeros are an empty cache, so a replica that never runs takes no real memory."""

    parents: np.ndarray  # These three are the fields of the `PrefixTree`.
    ends: np.ndarray
    block: int
    tables: np.ndarray  # TABLE [replicas] the tokens in the free list, the entries made, and the first spare entry
    entries: np.ndarray  # ENTRY [replicas, most entries]
    buckets: np.ndarray  # int32 [replicas, a power of two] the first entry for each hash
    counted: np.ndarray  # the prompt tokens that hit, and all that were looked up, since the last report
    # It is empty where there is no tree. Its length is part of its type, so that engine is compiled with no cache.
    has_tree: tuple[bool, ...]

    @classmethod
    def empty(cls, tree: PrefixTree, replicas: int, cache_tokens: int, copies: int = 1) -> "Caches":
        """The free list is cut only before it is read, so it and the running requests may each fill the memory."""
        most = min(2 * (cache_tokens // tree.block) + 2, len(tree.ends) * copies) + 1
        shape = (replicas if len(tree.ends) else 0, most)
        size = shape[0] * most * (ENTRY.itemsize + 8)
        require_memory(size, torch.device("cpu"), "the replicas' prefix caches", "lower env.max_gpus")
        buckets = np.zeros((shape[0], 1 << most.bit_length()), np.int32)
        return cls(
            *tree, np.zeros(shape[0], TABLE), np.zeros(shape, ENTRY), buckets, np.zeros(2), (True,) * bool(shape[0])
        )


@compiled_apart
def cached_tokens(caches: Caches, index: int, node: int, copy: int) -> int:
    """Return the tokens of the path to `node` that a replica has."""
    while node != NONE:
        at = _find(caches, index, node, copy)
        if at:
            return int(_start(caches, node) + caches.entries[index, at].tokens)
        node = caches.parents[node]
    return 0


@compiled_apart
def held_tokens(caches: Caches, index: int, node: int, copy: int) -> int:
    """Return the tokens of a path that running requests hold, and that would take no more memory."""
    while node != NONE:
        at = _find(caches, index, node, copy)
        if at and caches.entries[index, at].users:
            return int(caches.ends[node])
        node = caches.parents[node]
    return 0


@compiled_apart
def hold(caches: Caches, index: int, node: int, copy: int) -> int:
    """Hold the whole of a path for one more request. Return the tokens of it that others hold too."""
    while node != NONE:
        at = _find(caches, index, node, copy)
        if not at:
            at = _add(caches, index, node, copy)
        elif not caches.entries[index, at].users:
            _unlist(caches, index, at)
        entry = caches.entries[index, at]
        entry.tokens, entry.users = caches.ends[node] - _start(caches, node), entry.users + 1
        if entry.users > 1:
            return int(caches.ends[node])
        node = caches.parents[node]
    return 0


@compiled_apart
def release(caches: Caches, index: int, node: int, copy: int, computed: int) -> int:
    """Free a request that has `computed` tokens, on its path and beyond. Return the tokens that others still hold."""
    table, entries = caches.tables[index], caches.entries[index]
    own = max(0, computed - (0 if node == NONE else caches.ends[node]))
    entries[0].gap, table.listed = entries[0].gap + own, table.listed + own
    while node != NONE:
        at = _find(caches, index, node, copy)
        entry = entries[at]
        entry.users -= 1
        if entry.users:
            return int(caches.ends[node])
        entry.tokens = min(entry.tokens, max(0, computed // caches.block * caches.block - _start(caches, node)))
        if entry.tokens:
            entry.gap, entry.older, entry.newer = entries[0].gap, entries[0].older, 0
            entries[entry.older].newer, table.listed = at, table.listed + entry.tokens
            entries[0].older, entries[0].gap = at, 0
        else:
            _remove(caches, index, at)
        node = caches.parents[node]
    return 0


@compiled_apart
def shrink(caches: Caches, index: int, free: int) -> None:
    """Reuse the oldest tokens of the free list, until it has no more than the `free` memory."""
    table, entries = caches.tables[index], caches.entries[index]
    while table.listed > max(free, 0):
        at, over = entries[0].newer, table.listed - max(free, 0)
        entry = entries[at]
        if entry.gap:
            taken = min(over, entry.gap)
            entry.gap -= taken
        else:
            taken = min(over, entry.tokens)
            entry.tokens -= taken
            if not entry.tokens:
                _unlist(caches, index, at)
                _remove(caches, index, at)
        table.listed -= taken


@compiled_apart
def clear(caches: Caches, index: int) -> None:
    table, entries = caches.tables[index], caches.entries[index]
    for at in range(1, table.made + 1):
        caches.buckets[index, entries[at].bucket] = 0
    table.listed = table.made = table.spare = entries[0].gap = entries[0].older = entries[0].newer = 0


@compiled
def _start(caches: Caches, node: int) -> int:
    return 0 if caches.parents[node] == NONE else int(caches.ends[caches.parents[node]])


@compiled
def _bucket(caches: Caches, key: int) -> int:
    return int(np.int64((np.uint64(key) * GOLDEN) >> np.uint64(32))) & (caches.buckets.shape[1] - 1)


@compiled
def _find(caches: Caches, index: int, node: int, copy: int) -> int:
    key = node + copy * len(caches.ends)
    at = caches.buckets[index, _bucket(caches, key)]
    while at and caches.entries[index, at].key != key:
        at = caches.entries[index, at].chain
    return np.int64(at)  # type: ignore[return-value]


@compiled
def _add(caches: Caches, index: int, node: int, copy: int) -> int:
    table = caches.tables[index]
    at = table.spare
    if at:
        table.spare = caches.entries[index, at].chain
    else:
        table.made += 1
        at = table.made
    entry = caches.entries[index, at]
    entry.key, entry.users = node + copy * len(caches.ends), 0
    entry.bucket = _bucket(caches, entry.key)
    entry.chain, caches.buckets[index, entry.bucket] = caches.buckets[index, entry.bucket], at
    return np.int64(at)  # type: ignore[return-value]


@compiled
def _remove(caches: Caches, index: int, at: int) -> None:
    entries, table = caches.entries[index], caches.tables[index]
    before = caches.buckets[index, entries[at].bucket]
    if before == at:
        caches.buckets[index, entries[at].bucket] = entries[at].chain
    else:
        while entries[before].chain != at:
            before = entries[before].chain
        entries[before].chain = entries[at].chain
    entries[at].chain, table.spare = table.spare, at


@compiled
def _unlist(caches: Caches, index: int, at: int) -> None:
    entries = caches.entries[index]
    entry = entries[at]
    entries[entry.older].newer, entries[entry.newer].older = entry.newer, entry.older
    entries[entry.newer].gap += entry.gap
    caches.tables[index].listed -= entry.tokens
