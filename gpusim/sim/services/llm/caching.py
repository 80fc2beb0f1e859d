"""Set up the prefix cache of a fleet for both simulations, from what its load says about prefixes."""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

from gpusim.settings.env import EnvSettings, Routing
from gpusim.settings.profile import Profile
from gpusim.sim.services.llm.costs import Replica
from gpusim.sim.services.llm.hits import CacheParams, Prompts, warm_prompts
from gpusim.sim.services.llm.reuse import SIZES, measure_reuse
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
    prefixes, notes = request_prefixes(workload.settings, log, tokens.counts, fit_rows)
    tokens = tokens._replace(notes=(*tokens.notes, *notes))
    if prefixes is None:
        return Caching(tokens, cold, cold, requests, UNKNOWN)

    size, warm = profile.kv_cache_tokens, warm_prompts(cold.timings, requests.prompt, prefixes.reusable)
    table = measure_reuse(prefixes, tokens.counts, log, size, env.replica_limits[1], routing == "prefix")
    replicas = (timeline.mean_rate or 0.0) * cold.work_s(cold.mean) / (env.step_s * INITIAL_UTILISATION)
    found = float(np.interp(replicas, SIZES[: len(table.found)], table.found[:, -1]))
    computed = np.where(np.arange(fit_rows) * GOLDEN % 1 < found, warm.computed[:fit_rows], fit.prompt)
    # The slots are those of one replica alone, so that they do not depend on the router.
    alone = dataclasses.replace(profile, kv_cache_tokens=min(round(size * table.fitting[0, -1]), 2**31))
    replica = Replica.of(alone, fit._replace(prompt=computed, prompt_squared=computed**2))

    least = requests._replace(prompt=warm.computed, prompt_squared=warm.computed**2)
    reusable, least_s = (float(each[:fit_rows].mean()) for each in (warm.reusable, cold.prefill_s(least)))
    usual = Prompts(cold.mean.prompt, cold.mean.prompt_squared, found * reusable, least_s)
    tables = (tuple(map(tuple, each.tolist())) for each in (table.found, table.fitting))
    params = CacheParams._make([*tables, float(size), size * float(table.fitting.max()), usual])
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
        f"{zlib.crc32(prefixes.reusable.astype('<i8').tobytes()):x}",
    )
