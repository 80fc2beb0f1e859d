"""How much of a load's reusable tokens a fleet finds in its caches, measured on the fit part for the fluid model.

A cache that evicts the oldest first holds what its replica saw in the fleet's last W requests. A node that k of them
used is on a random one of R replicas with the chance 1 - (1 - 1/R)^k. The tokens that missed in that window fill the
cache, which gives W for a cache of any size (Denning's working set). A cache that has taken in few tokens since its
start acts as a small one, so the same table serves replicas of any age.

A busier hour puts more requests between two turns of a conversation. So tokens are in classes by the requests since
their last use, and each step of the log brings its own mix of them.
"""

from typing import NamedTuple

import numpy as np

from gpusim.workloads.prefixes import NODE, NONE, REPLY, Prefixes, PrefixTree
from gpusim.workloads.timeline import RequestLog

FILLS = (0.0, 1 / 256, 1 / 64, 1 / 16, 1 / 4, 1 / 2, 1.0)  # The table has a column for each share of the cache.
SIZES = (1, 2, 4, 8, 16, 40, 128, 1024)  # It has a row for each of these fleets, up to the largest.
HISTORY, SAMPLE = 2**17, 2048  # This many requests are looked up, in this many of the fit part's last ones.
WINDOWS = 48
DISTANCES = (2, 8, 32, 128)  # The classes of distance end at this many times the requests that fill one cache.
# A prefix router follows a hit more often the larger its share of the prompt, and always from this share on. It is
# fitted to event simulations.
FOLLOWED_SHARE = 0.5
POPULAR = 32  # A node with this many earlier uses is on many replicas, and so draws no request to one of them.


class ReuseTable(NamedTuple):
    """Each table has a row for each of `SIZES`."""

    found: np.ndarray  # [sizes, classes] the share of each class of reusable tokens that hits in full caches
    warmth: np.ndarray  # [sizes, FILLS] the share of those hits in caches that have filled this far
    usage: np.ndarray  # [sizes, FILLS] the share of a replica's memory that is held, at this share of `room`
    room: np.ndarray  # [sizes, 1] the tokens of the running requests that fill a replica, since they share some
    distances: np.ndarray  # [classes] the usual number of requests since a token's last use
    followed: float  # the share of the requests that go to a replica for its cache, and not for its load


def class_distances(counts: np.ndarray, cache_tokens: int, scale: float) -> np.ndarray:
    """Return where the classes of distance end, in rows of a log whose fit part has these tokens [requests, 2]."""
    return np.ceil(np.multiply(DISTANCES, cache_tokens / (counts.sum(1).mean() * max(scale, 1)))).astype(np.int64)


def measure_reuse(
    prefixes: Prefixes,
    counts: np.ndarray,
    log: RequestLog | None,
    distances: np.ndarray,
    cache_tokens: int,
    most: int,
    follows: bool,
) -> ReuseTable:
    """Return the table for fleets of up to `most` replicas. The router `follows` hits, or else is blind to them."""
    tree, fills = prefixes.tree, np.array(FILLS)
    if log is None or not len(tree.ends):  # A measured hit rate holds for any fleet, and does not say what is shared.
        return ReuseTable(
            np.ones((1, 1)), np.ones((1, len(fills))), fills[None], np.full((1, 1), cache_tokens), np.zeros(1), 0.0
        )
    rows = np.flatnonzero(log.copies[: log.fit_rows])[-HISTORY:]
    nodes, replies = prefixes.requests[rows, NODE], prefixes.requests[rows, REPLY]
    # The later half has a past that is more like that of the test part.
    asked = np.unique(np.linspace(len(rows) // 2, len(rows) - 1, SAMPLE).astype(np.int64))
    windows = np.union1d(np.geomspace(1, len(rows), WINDOWS).round().astype(np.int64), [0, *distances])
    owners, sizes, uses = _earlier_uses(tree, np.where(replies == NONE, nodes, replies), nodes, asked, windows)
    classes = (uses[np.searchsorted(windows, distances)] == 0).sum(0)

    def summed(groups: np.ndarray, count: int, chances: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(groups, sizes * each, count) for each in chances])

    prompts, outputs = counts[rows[asked]].T
    gain = summed(owners, len(asked), (uses > 0) & (uses[-1] < POPULAR)) / prompts
    follow, reusable = (gain / FOLLOWED_SHARE).clip(0, 1) * follows, summed(classes, len(distances) + 1, uses[-1:] > 0)
    lows, highs, tables = np.append(0, distances), np.append(distances, 4 * distances[-1]), []
    for replicas in SIZES[: int(np.searchsorted(SIZES, most)) + 1]:
        blind = 1 - (1 - 1 / replicas) ** uses
        by_class = summed(classes, len(lows), blind + follow[:, owners] * ((uses > 0) - blind))
        hits = by_class.sum(1) / len(asked)
        # Each token of a request takes this share of a cache, when all requests in the window have it.
        on_each = windows * log.copies[rows].mean() / (replicas * cache_tokens)
        taken_in = _missed(on_each, (prompts + outputs).mean() - hits)
        # A class that the fit part lacks is taken to have one earlier use of each token.
        in_reach = ((np.interp(1, taken_in, windows) - lows) / (highs - lows).clip(1)).clip(0, 1)
        found = [np.interp(1, taken_in, each) for each in by_class.T] + in_reach / (1 if follows else replicas)
        warmth = np.interp(fills, taken_in, hits) + 1e-9 * fills
        running = (prompts + outputs / 2).mean()
        held = _missed(on_each, running - hits)
        full = np.interp(1, held, on_each) + max(0, 1 - held[-1]) / (running - hits[-1])
        usage = np.interp(
            fills * full,
            np.append(on_each, on_each[-1] + full),
            np.append(held, held[-1] + full * (running - hits[-1])),
        )
        tables.append((found / (reusable[0] + 1), warmth / warmth[-1], usage, [full * running * cache_tokens]))
    # The geometric mean describes a class better, since a shared system prompt lies in the first, at a distance of 1.
    logs = np.log(windows[(uses == 0).sum(0).clip(max=len(windows) - 1)]) * (uses[-1] > 0)
    usual = np.exp((summed(classes, len(lows), logs[None])[0] + np.log(highs)) / (reusable[0] + 1))
    return ReuseTable._make(
        [*map(np.array, zip(*tables, strict=True)), usual * log.copies[rows].mean(), float(follow[-1].mean())]
    )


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
