"""How much of a load's reusable tokens a fleet finds in its caches, measured on the fit part for the fluid model.

A cache that evicts the oldest first holds what its replica saw in the fleet's last W requests. A node that k of them
used is on a random one of R replicas with the chance 1 - (1 - 1/R)^k. The tokens that missed in that window fill the
cache, which gives W for a cache of any size (Denning's working set). A cache that has taken in few tokens since its
start acts as a small one, so the same table serves replicas of any age.
"""

from typing import NamedTuple

import numpy as np

from gpusim.workloads.prefixes import NODE, NONE, REPLY, Prefixes, PrefixTree
from gpusim.workloads.timeline import RequestLog

FILLS = (0.0, 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1.0)  # The table has a column for each share of the cache.
SIZES = (1, 2, 4, 8, 16, 32, 128, 512, 2048, 2**17)  # It has a row for each of these fleets, up to the largest.
HISTORY, SAMPLE = 2**17, 2048  # This many requests are looked up, in this many of the fit part's last ones.
WINDOWS = 48
# A prefix router follows a hit more often the larger its share of the prompt, and always from this share on. It is
# fitted to event simulations.
FOLLOWED_SHARE = 0.5


class ReuseTable(NamedTuple):
    """Each table is [sizes, FILLS]."""

    found: np.ndarray  # the share of the reusable tokens that hit, when the caches have filled this far
    fitting: np.ndarray  # the tokens of the running requests that take up this much of a cache, over its size
    followed: float  # the share of the requests that go to a replica for its cache, and not for its load


def measure_reuse(
    prefixes: Prefixes, counts: np.ndarray, log: RequestLog | None, cache_tokens: int, most: int, follows: bool
) -> ReuseTable:
    """Return the table for fleets of up to `most` replicas. The router `follows` hits, or else is blind to them."""
    tree, fills = prefixes.tree, np.array(FILLS)
    if log is None or not len(tree.ends):  # A measured hit rate holds for any fleet, and does not say what is shared.
        return ReuseTable(np.ones((1, len(fills))), fills[None], 0.0)
    rows = np.flatnonzero(log.copies[: log.fit_rows])[-HISTORY:]
    nodes, replies = prefixes.requests[rows, NODE], prefixes.requests[rows, REPLY]
    # The later half has a past that is more like that of the test part.
    asked = np.unique(np.linspace(len(rows) // 2, len(rows) - 1, SAMPLE).astype(np.int64))
    windows = np.unique(np.append(0, np.geomspace(1, len(rows), WINDOWS).round().astype(np.int64)))
    owners, sizes, uses = _earlier_uses(tree, np.where(replies == NONE, nodes, replies), nodes, asked, windows)

    (prompts, outputs), reusable = counts[rows[asked]].T, prefixes.reusable[rows[asked]]
    by_request = np.stack([np.bincount(owners, sizes * (each > 0), len(asked)) for each in uses])
    everywhere = np.bincount(owners, sizes * (uses[-1] > SIZES[4] * 2), len(asked))  # Every replica soon has these.
    follow = ((by_request - everywhere) / (FOLLOWED_SHARE * prompts)).clip(0, 1) * follows
    copies, found, fitting = float(log.copies[rows].mean()), [], []
    for replicas in SIZES[: int(np.searchsorted(SIZES, most)) + 1]:
        blind = np.stack([np.bincount(owners, sizes * (1 - (1 - 1 / replicas) ** each), len(asked)) for each in uses])
        hits = np.minimum(blind + follow * (by_request - blind), reusable).mean(1)
        on_each = windows * copies / (replicas * cache_tokens)  # A request of each token adds this share of a cache.
        taken_in = _missed(on_each, (prompts + outputs).mean() - hits)
        found.append(np.interp(fills, taken_in, hits) / max(reusable.mean(), 1e-9))
        running = (prompts + outputs / 2).mean()
        held = _missed(on_each, running - hits)
        beyond = (fills - held[-1]).clip(0) / (running - hits[-1])
        fitting.append((np.interp(fills, held, on_each) + beyond) * running)
    return ReuseTable(np.array(found).clip(0, 1), np.array(fitting), float(follow[-1].mean()))


def _earlier_uses(
    tree: PrefixTree, used: np.ndarray, nodes: np.ndarray, asked: np.ndarray, windows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Count the requests in each window before an `asked` one that `used` each node of its prompt.

    Return for each such node the place in `asked` and its tokens, and then the counts [windows, nodes].
    """
    rows, passed = _paths(tree, used)
    keys = np.sort(passed * len(used) + rows)
    owners, passed = _paths(tree, nodes[asked])
    first = passed * len(used) + (asked[owners] - windows[:, None]).clip(0)
    places = np.searchsorted(keys, first)
    return owners, tree.sizes[passed], places[0] - places


def _paths(tree: PrefixTree, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return every node on the paths to `nodes`, after the index of its path."""
    rows, pairs = np.arange(len(nodes)), [np.empty((2, 0), np.int64)]
    while len(rows := rows[nodes != NONE]):
        nodes = nodes[nodes != NONE]
        pairs.append(np.stack([rows, nodes]))
        nodes = tree.parents[nodes]
    rows, nodes = np.concatenate(pairs, 1)
    return rows, nodes


def _missed(requests: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Return the integral of the `tokens` that each request adds, up to each number of `requests`."""
    return np.append(0, (np.diff(requests) * (tokens[1:] + tokens[:-1]) / 2).cumsum())
