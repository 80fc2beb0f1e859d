"""One replica of an LLM engine with continuous batching, an iteration at a time.

An iteration serves the running requests, and then admits waiting ones in order while the limits allow. A prompt that
does not fit in the iteration's tokens is cut into chunks. When the cache is full, the newest request is evicted, and
computes its tokens again later. A prompt is computed only from where its hit in the prefix cache ends.

Decoding requests are a heap, by the iteration in which each ends. So an iteration costs the same at any batch size.
"""

from typing import Any, NamedTuple

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.settings.profile import Profile
from gpusim.sim.engines import NOT_STARTED
from gpusim.sim.engines.common import compiled, compiled_entry, pop, push
from gpusim.sim.services.llm import cache
from gpusim.sim.services.llm.cache import HITS, QUERIES, Caches
from gpusim.workloads.prefixes import COPY, MEASURED, NODE, NONE, REPLY, PrefixTree

# These fields say what a replica has done since its last report. The times are sums over requests.
TOTALS = ("work", "prompt_tokens", "output_tokens", "first_tokens", "finished")
TIMES = ("ttft", "ttft_squared", "tpot", "tpot_squared")
REPLICA = np.dtype(
    [(name, np.float64) for name in ("busy_until", "iteration", "decode_time", *TOTALS, *TIMES)]
    + [(name, np.int64) for name in ("held", "waiting", "decoding", "context", "first", "last", "partial", "computed")]
    + [("received", np.int64), ("shared", np.int64)]
)
WAIT, TTFT, TPOT, LATENCY = range(4)  # These are the rows of `Requests.latencies`.


class Costs(NamedTuple):
    """A profile, in the simulation's unit of time."""

    iteration: float
    decode_request: float
    context_token: float
    prompt_token: float
    prompt_quadratic: float
    overhead: float
    most_running: int
    batched_tokens: int
    cache_tokens: int

    @classmethod
    def of(cls, profile: Profile, per_second: float = 1.0, capacity: float = 1.0) -> "Costs":
        """Convert a profile. `capacity` is the share of `max_num_seqs` that may run."""
        times = (profile.iteration_s, profile.decode_request_s, profile.context_token_s, profile.prompt_token_s)
        scaled: Any = [each * per_second for each in (*times, profile.prompt_quadratic_s, profile.ttft_overhead_s)]
        limits = (max(1, round(profile.max_num_seqs * capacity)), profile.max_num_batched_tokens)
        return cls._make([*scaled, min(limits), limits[1], profile.kv_cache_tokens])


class Requests(NamedTuple):
    """A batch of requests, with a row for each in order of arrival. A request's number is its row plus `offset`."""

    offset: int
    times: np.ndarray
    tokens: np.ndarray  # int64 [requests, 2] the tokens of the prompt and of the output
    prefixes: np.ndarray  # as in `RequestBatch`
    work: np.ndarray  # each request's slot-steps, which serve only the totals
    generated: np.ndarray  # int64 tokens that a request had generated when it was last evicted
    behind: np.ndarray  # int64 the next request in its replica's queue
    replica: np.ndarray  # int64 the replica that holds a request, or NONE
    rank: np.ndarray  # int64 how many requests had reached that replica before it
    latencies: np.ndarray  # [4, requests]


class Replicas(NamedTuple):
    """The state of every replica.

    In `state`, `held` counts all of a replica's requests, `waiting` those left after the last admission, and
    `decoding` those that decode. `first` and `last` are the ends of its queue. The request `partial` is in prefill,
    and `computed` tokens of its prompt are done. Running requests would need `shared` more tokens of memory if each
    held its own prefix. NONE stands in place of a request's number.
    """

    state: np.ndarray  # REPLICA [replicas]
    ends: np.ndarray  # [replicas, most running + 1] a heap of the iterations in which decoding requests end
    decoding: np.ndarray  # int64 the number of each request in that heap
    caches: Caches

    @classmethod
    def idle(cls, count: int, most_running: int, caches: Caches) -> "Replicas":
        state, shape = np.zeros(count, REPLICA), (count, most_running + 1)
        state["busy_until"], state["first"], state["partial"] = np.inf, NONE, NONE
        return cls(state, np.empty(shape), np.empty(shape, np.int64), caches)


class Latencies(NamedTuple):
    """The latencies of requests on one replica. Each is [requests]."""

    ttft_s: np.ndarray
    tpot_s: np.ndarray  # It is 0 for a request of one token.


def serve(
    profile: Profile, times: np.ndarray, prompt: np.ndarray, output: np.ndarray, cached: np.ndarray | None = None
) -> Latencies:
    """Serve requests on one replica. `times` are seconds in rising order. Token counts are raised to at least 1.

    The prefix cache holds the first `cached` tokens of each prompt.
    """
    tokens, count, costs = np.stack([prompt, output], 1).astype(np.int64).clip(1), len(times), Costs.of(profile)
    if (longest := int(tokens.sum(1).max())) > profile.kv_cache_tokens:
        raise GpusimError(f"a request of {longest:,} tokens does not fit in the cache; raise kv_cache_tokens")
    latencies, progress = np.full((4, count), NOT_STARTED), np.zeros((4, count), np.int64)
    prefixes = np.full((count, 0 if cached is None else COPY + 1), NONE)
    if cached is not None:
        prefixes[:, MEASURED] = cached
    fields = (0, times.astype(np.float64), tokens, prefixes, np.zeros(count), *progress, latencies)
    replicas = Replicas.idle(1, min(count, costs.most_running), Caches.empty(PrefixTree.empty(), 1, 0))
    _serve(costs, replicas, Requests._make(fields))
    return Latencies(latencies[TTFT], latencies[TPOT] * (tokens[:, 1] > 1))


@compiled_entry
def _serve(costs: Costs, replicas: Replicas, requests: Requests) -> None:
    for number, time in enumerate(requests.times):
        advance(costs, replicas, 0, requests, time)
        enqueue(replicas, 0, requests, number, time)
    advance(costs, replicas, 0, requests, np.inf)


@compiled
def enqueue(replicas: Replicas, index: int, requests: Requests, number: int, now: float) -> None:
    """Add a request to the queue of a replica that has been advanced to `now`."""
    own, row = replicas.state[index], number - requests.offset
    requests.behind[row], requests.replica[row], requests.rank[row] = NONE, index, own.received
    if own.first == NONE:
        own.first = number
    else:
        requests.behind[own.last - requests.offset] = number
    own.last, own.held, own.received = number, own.held + 1, own.received + 1
    if own.busy_until == np.inf:  # An idle replica wakes, and takes all that arrive at this very moment.
        own.busy_until = now


@compiled
def dequeue(replicas: Replicas, index: int, requests: Requests) -> int:
    """Take the first request from a queue, and return its number."""
    own = replicas.state[index]
    number = own.first
    own.first, own.held = requests.behind[number - requests.offset], own.held - 1
    return int(number)


@compiled
def advance(costs: Costs, replicas: Replicas, index: int, requests: Requests, until: float) -> float:
    """Start every iteration that is due before `until`. Return when the last starts, or the replica falls idle."""
    own, ends, now = replicas.state[index], replicas.ends[index], -np.inf
    while own.busy_until < until:
        now = own.busy_until
        own.context += own.decoding
        own.output_tokens += own.decoding
        while own.decoding and ends[0] <= own.iteration:
            row = pop(ends, replicas.decoding[index], own.decoding) - requests.offset
            if has_tree(replicas):
                _release_finished(costs, replicas, index, requests, row)
            _finish(costs, own, requests, row, now)
        if not own.held:
            own.busy_until, own.waiting = np.inf, 0
            break
        has_evicted = free_tokens(costs, own, requests) < 0
        while free_tokens(costs, own, requests) < 0:
            _evict_newest(costs, replicas, index, requests)
        own.iteration += 1
        own.decode_time = costs.iteration + costs.decode_request * own.decoding + costs.context_token * own.context
        own.busy_until = now + own.decode_time
        if own.partial != NONE or (own.first != NONE and not has_evicted):
            _prefill(costs, replicas, index, requests, now, not has_evicted)
        own.waiting = own.held - own.decoding - (own.partial != NONE)
    return now


@compiled
def _prefill(costs: Costs, replicas: Replicas, index: int, requests: Requests, now: float, admits: bool) -> None:
    """Fill the iteration that starts `now` with prompts."""
    own, latencies, completed = replicas.state[index], requests.latencies, NONE
    room = costs.batched_tokens - own.decoding
    while room:
        if own.partial == NONE:
            if own.first == NONE or own.decoding == costs.most_running or not admits:
                break
            row, lacking = own.first - requests.offset, _length(requests, own.first) - free_tokens(costs, own, requests)
            if lacking > 0 and has_tree(replicas):
                lacking -= cache.held_tokens(replicas.caches, index, *_path(requests, row))
            if lacking > 0:
                break
            hit = _look_up(costs, replicas, index, requests, row) if requests.prefixes.shape[1] else 0
            own.partial, own.first, own.computed = own.first, requests.behind[row], hit
        row, length = own.partial - requests.offset, _length(requests, own.partial)
        if latencies[WAIT, row] == NOT_STARTED:
            latencies[WAIT, row] = now - requests.times[row]
        tokens = min(length - own.computed, room)
        if requests.generated[row] and length - own.computed == 1:
            own.busy_until += costs.decode_request + costs.context_token * length
        else:
            own.busy_until += tokens * (costs.prompt_token + costs.prompt_quadratic * (2 * own.computed + tokens))
        own.computed, room = own.computed + tokens, room - tokens
        if own.computed == length:
            last_iteration = own.iteration + requests.tokens[row, 1] - requests.generated[row] - 1
            push(replicas.ends[index], replicas.decoding[index], own.decoding, last_iteration, own.partial)
            own.decoding, own.context, own.partial = own.decoding + 1, own.context + length, NONE
            if not requests.generated[row]:
                requests.behind[row], completed = completed, row

    while completed != NONE:  # The completed prompts get their first tokens when the whole iteration ends.
        latencies[TTFT, completed] = ttft = own.busy_until - requests.times[completed] + costs.overhead
        own.first_tokens, own.ttft, own.ttft_squared = own.first_tokens + 1, own.ttft + ttft, own.ttft_squared + ttft**2
        own.prompt_tokens += requests.tokens[completed, 0]
        completed = requests.behind[completed]


@compiled
def has_tree(replicas: Replicas) -> bool:
    """Return whether the load says which prompts begin alike, so that each replica has a cache of its own."""
    return len(replicas.caches.has_tree) > 0


@compiled
def free_tokens(costs: Costs, own: Any, requests: Requests) -> int:
    """Return the memory that no running request holds. It is below 0 when the last iteration has overfilled it."""
    return int(costs.cache_tokens - own.context - _length(requests, own.partial) + own.shared)


@compiled
def matched_tokens(costs: Costs, replicas: Replicas, index: int, requests: Requests, row: int) -> int:
    """Return the whole blocks of a request's prompt that a replica has, in tokens. The last token is never a hit."""
    caches = replicas.caches
    cache.shrink(caches, index, free_tokens(costs, replicas.state[index], requests))
    tokens = cache.cached_tokens(caches, index, *_path(requests, row))
    return int(min(tokens, _length(requests, row + requests.offset) - 1) // caches.block * caches.block)


@compiled
def _look_up(costs: Costs, replicas: Replicas, index: int, requests: Requests, row: int) -> int:
    """Return the hit of a request that is admitted, and hold its prefix. As in vLLM, only its first hit is counted."""
    hit = min(requests.prefixes[row, MEASURED], requests.tokens[row, 0] - 1)
    if has_tree(replicas):
        hit = matched_tokens(costs, replicas, index, requests, row)
        replicas.state[index].shared += cache.hold(replicas.caches, index, *_path(requests, row))
    if requests.latencies[WAIT, row] == NOT_STARTED:
        replicas.caches.counted[HITS] += hit
        replicas.caches.counted[QUERIES] += requests.tokens[row, 0]
    return int(hit)


@compiled
def _release(costs: Costs, replicas: Replicas, index: int, requests: Requests, row: int, computed: int) -> None:
    """Free the prefix of a request that is about to stop running, and still counts in the replica's memory."""
    own, (node, copy) = replicas.state[index], _path(requests, row)
    cache.shrink(replicas.caches, index, free_tokens(costs, own, requests))
    own.shared -= cache.release(replicas.caches, index, node, copy, computed)


@compiled
def _release_finished(costs: Costs, replicas: Replicas, index: int, requests: Requests, row: int) -> None:
    """Free a request that ends. If a later prompt repeats its output, then its path first grows by that."""
    own, caches, (node, copy) = replicas.state[index], replicas.caches, _path(requests, row)
    cache.shrink(caches, index, free_tokens(costs, own, requests))
    if requests.prefixes[row, REPLY] != NONE:
        own.shared += cache.hold(caches, index, requests.prefixes[row, REPLY], copy)
        own.shared -= cache.release(caches, index, node, copy, 0)
        node = requests.prefixes[row, REPLY]
    own.shared -= cache.release(caches, index, node, copy, requests.tokens[row, 0] + requests.tokens[row, 1])


@compiled
def _path(requests: Requests, row: int) -> tuple[int, int]:
    return requests.prefixes[row, NODE], requests.prefixes[row, COPY]


@compiled
def _finish(costs: Costs, own: Any, requests: Requests, row: int, now: float) -> None:
    """Record a request's end. The TPOT of a request of one token is the time that a second token would have taken."""
    prompt, output, latencies = requests.tokens[row, 0], requests.tokens[row, 1], requests.latencies
    latencies[LATENCY, row] = latency = now - requests.times[row] + costs.overhead
    latencies[TPOT, row] = tpot = (latency - latencies[TTFT, row]) / (output - 1) if output > 1 else own.decode_time
    own.finished, own.tpot, own.tpot_squared = own.finished + 1, own.tpot + tpot, own.tpot_squared + tpot**2
    own.decoding, own.held, own.context = own.decoding - 1, own.held - 1, own.context - prompt - output
    own.work, requests.replica[row] = own.work + requests.work[row], NONE


@compiled
def _evict_newest(costs: Costs, replicas: Replicas, index: int, requests: Requests) -> None:
    """Move the replica's newest running request to the head of its queue."""
    own, decoding = replicas.state[index], replicas.decoding[index]
    number = own.partial
    if number != NONE:
        _stop_prefill(costs, replicas, index, requests)
    else:
        at, ranks, offset = 0, requests.rank, requests.offset
        for place in range(own.decoding):
            at = place if ranks[decoding[place] - offset] > ranks[decoding[at] - offset] else at
        number = decoding[at]
        _stop_decoding(costs, replicas, index, requests, at, own.iteration)
    own.last = number if own.first == NONE else own.last
    requests.behind[number - requests.offset], own.first = own.first, number


@compiled
def _stop_prefill(costs: Costs, replicas: Replicas, index: int, requests: Requests) -> None:
    own = replicas.state[index]
    if has_tree(replicas):
        _release(costs, replicas, index, requests, own.partial - requests.offset, own.computed)
    own.partial = NONE


@compiled
def _stop_decoding(costs: Costs, replicas: Replicas, index: int, requests: Requests, at: int, ended: float) -> None:
    """Take the request in place `at` out of the heap and the cache, when the last iteration to end was `ended`."""
    own, ends, decoding = replicas.state[index], replicas.ends[index], replicas.decoding[index]
    number, row = decoding[at], decoding[at] - requests.offset
    requests.generated[row] = requests.tokens[row, 1] - int(ends[at] - ended)
    if has_tree(replicas):
        _release(costs, replicas, index, requests, row, _length(requests, number))
    push(ends, decoding, at, -np.inf, number)  # This moves the request to the top of the heap.
    pop(ends, decoding, own.decoding)
    own.decoding, own.context = own.decoding - 1, own.context - _length(requests, number)


@compiled
def cancel(costs: Costs, replicas: Replicas, requests: Requests, number: int) -> None:
    """Take a request from its replica, and forget its tokens. The iteration under way keeps its length."""
    row, index = number - requests.offset, requests.replica[number - requests.offset]
    own, at = replicas.state[index], 0
    while at < own.decoding and replicas.decoding[index, at] != number:
        at += 1
    if at < own.decoding:
        _stop_decoding(costs, replicas, index, requests, at, own.iteration - 1)
    elif number == own.partial:
        _stop_prefill(costs, replicas, index, requests)
    elif number == own.first:
        own.first = requests.behind[row]
    else:
        ahead = own.first
        while requests.behind[ahead - requests.offset] != number:
            ahead = requests.behind[ahead - requests.offset]
        requests.behind[ahead - requests.offset] = requests.behind[row]
        own.last = ahead if own.last == number else own.last
    own.held, requests.generated[row], requests.replica[row] = own.held - 1, 0, NONE
    own.waiting = min(own.waiting, own.held - own.decoding - (own.partial != NONE))


@compiled
def shut_down(costs: Costs, replicas: Replicas, index: int, requests: Requests) -> int:
    """Leave a replica empty and cold. Return the first of its requests, which `behind` links in their order."""
    own = replicas.state[index]
    while own.decoding or own.partial != NONE:
        _evict_newest(costs, replicas, index, requests)
    if has_tree(replicas):
        cache.clear(replicas.caches, index)
    first = number = own.first
    while number != NONE:
        row = number - requests.offset
        requests.generated[row], requests.replica[row], number = 0, NONE, requests.behind[row]
    own.first, own.held, own.waiting, own.context, own.busy_until = NONE, 0, 0, 0, np.inf
    return int(first)


@compiled
def has_queue(costs: Costs, replicas: Replicas, index: int, requests: Requests) -> bool:
    """Return whether a replica holds a request for which its next iteration has no room, unless others end first.

    The router that asks this does not know what the waiting requests will hit.
    """
    own, partial = replicas.state[index], _length(requests, replicas.state[index].partial)
    room = costs.batched_tokens - own.decoding - (partial - own.computed if partial else 0)
    free, number = free_tokens(costs, own, requests), own.first
    while number != NONE:
        length = _length(requests, number)
        if room <= 0 or length > free:
            return True
        room, free, number = room - length, free - length, requests.behind[number - requests.offset]
    return bool(own.held > costs.most_running)


@compiled
def _length(requests: Requests, number: int) -> int:
    """Return the tokens of cache that a request needs when it is admitted."""
    row = number - requests.offset
    return 0 if number == NONE else int(requests.tokens[row, 0] + requests.generated[row])
