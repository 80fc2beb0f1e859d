"""Set up the prefix cache of a fleet for both simulations, from what its load says about prefixes."""

import dataclasses
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np

from gpusim.settings.env import EnvSettings, Routing
from gpusim.settings.profile import Profile
from gpusim.sim.services.llm.costs import Replica
from gpusim.sim.services.llm.hits import CacheParams, Prompts, warm_prompts
from gpusim.sim.services.llm.reuse import SIZES, class_distances, measure_reuse
from gpusim.sim.supply import INITIAL_UTILISATION
from gpusim.workloads.prefixes import PrefixTree, request_prefixes
from gpusim.workloads.timeline import Timeline
from gpusim.workloads.tokens import Tokens, TokenSums, sums_of
from gpusim.workloads.workload import Workload

GOLDEN = (5**0.5 - 1) / 2  # The fractions of its multiples pick any share of the rows evenly.
UNKNOWN = (
    "The load does not say which prompts begin alike, so none hits. A fleet with hits needs fewer GPUs; give "
    "workload.prefix_hit_rate, or a log with block hashes or conversations."
)


class Caching(NamedTuple):
    tokens: Tokens
    replica: Replica  # It has the hits of a fleet of the usual size.
    best_replica: Replica  # No fleet shares more memory than this one.
    warm_requests: TokenSums  # each request, if all of its reusable tokens hit
    description: str
    params: CacheParams | None = None
    tree: PrefixTree = PrefixTree.empty()
    columns: np.ndarray | None = None  # `Prefixes.requests`
    followed: float = 0.0  # as in `ReuseTable`
    digest: str = ""


def with_caching(
    env: EnvSettings, workload: Workload, timeline: Timeline, profile: Profile, tokens: Tokens, routing: Routing
) -> Caching:
    """Return the requests and the replica as the cache leaves them. Without prefixes, they are as they were."""
    requests, fit_rows, log = sums_of(tokens.counts), tokens.fit_rows, timeline.log
    fit = TokenSums(*(each[:fit_rows] for each in requests))
    cold = Replica.of(profile, fit)
    if not env.prefix_caching:
        return Caching(tokens, cold, cold, requests, "It is turned off.")
    settings, size = workload.settings, profile.kv_cache_tokens
    distances = class_distances(tokens.counts[:fit_rows], size, settings.mean_scale)
    prefixes, notes = request_prefixes(settings, log, tokens.counts, fit_rows, distances)
    tokens = tokens._replace(notes=(*tokens.notes, *notes))
    if prefixes is None:
        return Caching(tokens, cold, cold, requests, UNKNOWN)

    warm = warm_prompts(cold.timings, requests.prompt, prefixes.reusable)
    measure = partial(measure_reuse, prefixes, tokens.counts, log, distances, size, env.replica_limits[1])
    table = measure(follows=routing == "prefix")
    by_load = _as_tree(measure(follows=False).found) if table.followed else None
    replicas = (timeline.mean_rate or 0.0) * cold.work_s(cold.mean) / (env.step_s * INITIAL_UTILISATION)
    by_class = warm.reusable[:, :fit_rows].mean(1)
    hits, reusable = float(np.interp(replicas, SIZES[: len(table.found)], table.found @ by_class)), by_class.sum()
    found = hits / max(reusable, 1e-9)
    computed = np.where(np.arange(fit_rows) * GOLDEN % 1 < found, warm.computed[:fit_rows], fit.prompt)
    # The slots are those of one replica alone, so that they do not depend on the router.
    alone = dataclasses.replace(profile, kv_cache_tokens=min(round(table.room[0, 0]), 2**31))
    replica = Replica.of(alone, fit._replace(prompt=computed, prompt_squared=computed**2))

    least = requests._replace(prompt=warm.computed, prompt_squared=warm.computed**2)
    usual = Prompts(cold.mean.prompt, cold.mean.prompt_squared, hits, float(cold.prefill_s(least)[:fit_rows].mean()))
    measured = *map(_as_tree, table[:4]), tuple(table.distances.tolist()), by_load
    params = CacheParams._make([*measured, float(size), float(table.room.max()), usual])
    description = f"Hits follow from {prefixes.source}."
    if len(prefixes.tree.ends):
        description += f" {reusable / cold.mean.prompt:.0%} of the fit part's prompt tokens repeat an earlier prefix."
    return Caching(
        tokens._replace(warm=warm),
        replica,
        replica.holding(params.most_tokens),
        least,
        description,
        params,
        prefixes.tree,
        prefixes.requests,
        table.followed,
        f"{zlib.crc32(prefixes.reusable.sum(0).astype('<f4').tobytes()):x}",
    )


def _as_tree(table: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, table.astype(float).tolist()))
