"""Which prompts begin alike, from a log's block hashes or conversations, or from a measured hit rate.

The prompts form a tree. A node is a run of whole blocks that the same requests use, and a request is the path from a
root to its node. An engine uses and frees the blocks of a node together, so a cache of nodes acts as one of blocks.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.trace import Blocks
from gpusim.workloads.timeline import RequestLog

NONE = -1  # This stands in place of a node.
BLOCK = 64  # vLLM caches whole blocks of this many tokens. A log with smaller blocks keeps its own.
# These are the columns of `Prefixes.requests`. The event simulation adds the last, which numbers a request's copies.
NODE, REPLY, MEASURED, COPY = range(4)
FITTING_SHARE = 0.9  # A size of block must explain the number of hashes in this share of the rows.
# A measured rate is spread over the requests by a beta distribution with this sum of parameters. With the same share
# for all, the long prompts that miss would be left out, and those decide the tail of TTFT.
CONCENTRATION = 0.5


class PrefixTree(NamedTuple):
    parents: np.ndarray  # int64 [nodes] the node before each, or NONE
    ends: np.ndarray  # int64 [nodes] the tokens from the start of a prompt to the end of the node
    block: int

    @classmethod
    def empty(cls) -> "PrefixTree":
        return cls(np.empty(0, np.int64), np.empty(0, np.int64), 1)

    def end_of(self, nodes: np.ndarray) -> np.ndarray:
        return np.append(self.ends, 0)[nodes]

    @property
    def sizes(self) -> np.ndarray:
        return self.ends - self.end_of(self.parents)


class Prefixes(NamedTuple):
    """Prefixes have a row for each request, as `Tokens` do."""

    tree: PrefixTree  # It is empty for a measured hit rate.
    # int64 [requests, 3] the node of the prompt, that of the output if a later prompt repeats it, and the tokens that
    # are cached on any replica by a measured hit rate
    requests: np.ndarray
    # [distances + 1, requests] the tokens that would hit in one cache without a limit, by how long ago they were used
    reusable: np.ndarray
    source: str  # The report says where the prefixes come from in these words.


def request_prefixes(
    settings: WorkloadSettings, log: RequestLog | None, counts: np.ndarray, fit_rows: int, distances: np.ndarray
) -> tuple[Prefixes | None, list[str]]:
    """Return the prefixes of requests with these tokens [requests, 2], if the load has any, and notes on them.

    `distances` are the most requests since a token's last use, for each class of reusable tokens but the last.
    """
    prompts, none = counts[:, 0], np.full(len(counts), NONE)
    if settings.prefix_hit_rate is not None:
        hits = _measured_hits(settings.prefix_hit_rate, prompts, fit_rows, abs(settings.shape_seed))
        source = f"a measured {settings.prefix_hit_rate:.0%} of the prompt tokens, on any fleet"
        measured = Prefixes(PrefixTree.empty(), np.stack([none, none, hits], 1), hits[None].astype(float), source)
        return measured if hits.any() else None, []
    if log is None or (log.requests.blocks is None and log.requests.conversations is None):
        return None, []
    if settings.tokens_in is not None or log.requests.tokens_in is None:
        return None, ["the log's prefixes need its own prompt lengths, and are not used; set workload.prefix_hit_rate"]
    if (blocks := log.requests.blocks) is not None:
        tokens = settings.prefix_block_tokens or _block_tokens(blocks, log.requests.tokens_in[:fit_rows])
        (tree, nodes), replies = _from_blocks(blocks, tokens, prompts), none
        source = f"the log's hashes of blocks of {tokens:,} tokens"
    else:
        assert log.requests.conversations is not None
        tree, nodes, replies = _from_conversations(log.requests.conversations, counts)
        source = "the log's conversations, in which a prompt repeats the turn before it"
    kept, reusable = log.copies > 0, np.zeros((len(distances) + 1, len(prompts)))
    reusable[:, kept] = _repeated(tree, nodes[kept], replies[kept], distances)
    reusable *= ((prompts - 1) // tree.block * tree.block / reusable.sum(0).clip(1)).clip(max=1)
    skips = "workload.scale skips requests that later ones repeat, so the prefix cache hits less than it would"
    prefixes = Prefixes(tree, np.stack([nodes, replies, np.zeros_like(none)], 1), reusable, source)
    return prefixes if len(tree.ends) else None, [skips] * (settings.mean_scale < 1)


def _measured_hits(rate: float, prompts: np.ndarray, fit_rows: int, seed: int) -> np.ndarray:
    """Return cached tokens that make up this share of the fit part's prompts. The last token is always computed."""
    if rate == 0:
        return np.zeros_like(prompts)
    parts = (np.random.default_rng([seed, 5, part]).random(rows) for part, rows in enumerate((fit_rows, len(prompts))))
    places = np.append(next(parts), next(parts)[: len(prompts) - fit_rows])
    grid, low, high = np.linspace(0, 1, 1025), 1e-9, 1 - 1e-9
    for _ in range(30):  # The long prompts weigh most, so the mean of a sample needs this correction.
        mean = (low + high) / 2
        shares = special.betaincinv(CONCENTRATION * mean, CONCENTRATION * (1 - mean), grid)
        weights = np.bincount((places[:fit_rows] * len(grid)).astype(int), prompts[:fit_rows] - 1, len(grid))
        low, high = (mean, high) if shares @ weights < rate * prompts[:fit_rows].sum() else (low, mean)
    return (shares[(places * len(grid)).astype(int)] * (prompts - 1)).round().astype(np.int64)


def _block_tokens(blocks: Blocks, prompts: np.ndarray) -> int:
    """Return the tokens in a block of the log. A log either lists the last, partial block of a prompt or omits it."""
    last = blocks.last[: len(prompts)]
    prompts, counts = prompts[last != NONE], blocks.depths[last[last != NONE]]
    if not len(counts):
        raise GpusimError("no request of the fit part lists its blocks; add workload.prefix_column=none")
    for sizes in (2 ** np.arange(17), [max(1, int(np.ceil(prompts / counts).max()))]):
        for rounded in (np.ceil, np.floor):
            fits = [float((rounded(prompts / size) == counts).mean()) for size in sizes]
            if max(fits) >= FITTING_SHARE:
                return int(sizes[int(np.argmax(fits))])
    raise GpusimError(
        "the number of block hashes does not follow the length of the prompts; "
        "add workload.prefix_block_tokens=TOKENS, or workload.prefix_column=none"
    )


def _from_blocks(blocks: Blocks, tokens: int, prompts: np.ndarray) -> tuple[PrefixTree, np.ndarray]:
    """Return the tree and each request's node. A prompt that ends within a block of the log splits that block."""
    block, last = min(BLOCK, tokens), blocks.last.copy()
    whole = PrefixTree(blocks.parents, blocks.depths * tokens // block * block, block)
    starts, lengths = whole.end_of(whole.parents), prompts // block * block
    rows = np.flatnonzero(last != NONE)
    while len(rows := rows[(last[rows] != NONE) & (starts[last[rows]] >= lengths[rows])]):
        last[rows] = whole.parents[last[rows]]
    rows, width = np.flatnonzero(last != NONE), 2 * tokens
    of_blocks = np.arange(len(starts)) * width + whole.ends - starts
    of_rows = np.minimum(of_blocks[last[rows]], last[rows] * width + lengths[rows] - starts[last[rows]])
    pieces = np.sort(np.append(of_blocks, of_rows), kind="stable")  # `np.unique` would hash, and be far slower.
    pieces = pieces[np.diff(pieces, prepend=NONE) > 0]
    owners, last_piece = pieces // width, np.append(np.searchsorted(pieces, of_blocks), NONE)
    follows = np.diff(owners, prepend=NONE) == 0
    parents = np.where(follows, np.arange(len(pieces)) - 1, last_piece[whole.parents[owners]])
    last[rows] = np.searchsorted(pieces, of_rows)
    return _joined(PrefixTree(parents, starts[owners] + pieces % width, block), last)


def _joined(tree: PrefixTree, nodes: np.ndarray) -> tuple[PrefixTree, np.ndarray]:
    """Join each node to its only child, unless a prompt ends in it."""
    is_kept = np.bincount(tree.parents + 1, minlength=len(tree.ends) + 1)[1:] > 1
    is_kept = np.append(is_kept, True)  # The last entry stands for NONE.
    is_kept[nodes] = True
    above = np.append(tree.parents, NONE)
    while len(rows := np.flatnonzero(~is_kept[above])):
        above[rows] = above[above[rows]]
    kept, index = np.flatnonzero(is_kept[:-1]), np.append(is_kept[:-1].cumsum() - 1, NONE)
    return PrefixTree(index[above[kept]], tree.ends[kept], tree.block), index[nodes]


def _from_conversations(ids: np.ndarray, counts: np.ndarray) -> tuple[PrefixTree, np.ndarray, np.ndarray]:
    """Return the tree, and the nodes of each prompt and output.

    A prompt repeats the prompt before it if it is at least as long, and that turn's output too if it has room for it.
    A shorter prompt has lost its start, and so shares nothing.
    """
    order = np.argsort(ids, kind="stable")
    (prompts, outputs), ids = counts[order].T, ids[order]
    goes_on = np.append((ids[1:] == ids[:-1]) & (ids[1:] != 0) & (prompts[1:] >= prompts[:-1]), False)
    has_reply = goes_on & (np.roll(prompts, -1) >= prompts + outputs)
    # The last token of an output is never fed back, and so is not in the cache.
    ends = (np.stack([prompts, prompts + (outputs - 1) * has_reply], 1) // BLOCK * BLOCK).ravel()
    before = np.roll(ends, 1) * np.stack([np.roll(goes_on, 1), np.ones_like(goes_on)], 1).ravel()
    is_new = ends > before
    at = np.where(ends > 0, is_new.cumsum() - 1, NONE)
    tree = PrefixTree(np.where(before > 0, at - 1, NONE)[is_new], ends[is_new], BLOCK)
    nodes, replies = np.empty((2, len(ids)), np.int64)
    nodes[order], replies[order] = at[::2], np.where(is_new[1::2], at[1::2], NONE)
    return tree, nodes, replies


def _repeated(tree: PrefixTree, nodes: np.ndarray, replies: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the tokens of each prompt that an earlier request had too, by their class of distance.

    All requests climb the tree together, a level at a time, so that those which pass a node meet there.
    """
    levels, above = np.append(np.ones_like(tree.ends), 0), np.append(tree.parents, NONE)
    while (above != NONE).any():
        levels, above = levels + levels[above], above[above]
    at, sizes, count = np.where(replies == NONE, nodes, replies), tree.sizes, len(nodes)
    order, repeated = np.argsort(levels[at], kind="stable"), np.zeros((len(distances) + 1, count))
    rows = order[:0]
    for joining in np.split(order, np.bincount(levels[at]).cumsum()[:-1])[:0:-1]:
        rows = np.append(rows, joining)
        rows = rows[np.argsort(at[rows] * count + rows, kind="stable")]
        later, earlier = rows[1:], rows[:-1]
        repeats = (at[later] == at[earlier]) & (at[later] != replies[later])
        later, earlier = later[repeats], earlier[repeats]
        repeated[np.searchsorted(distances, later - earlier), later] += sizes[at[later]]
        at[rows] = tree.parents[at[rows]]
    return repeated
