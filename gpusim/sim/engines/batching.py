"""One replica of an LLM engine with continuous batching, an iteration at a time. Times are in seconds.

An iteration serves the running requests, oldest first, and then admits waiting ones in order while the limits allow.
A prompt that does not fit in the iteration's tokens is cut into chunks. When the cache is full, the newest request is
evicted, and computes its tokens again later.
"""

from typing import NamedTuple

import numpy as np

from gpusim.errors import GpusimError
from gpusim.settings.profile import Profile
from gpusim.sim.engines.common import compiled


class Latencies(NamedTuple):
    """Each [requests]."""

    ttft_s: np.ndarray
    tpot_s: np.ndarray  # 0 for a request of one token


class _Requests(NamedTuple):
    """Each [requests], in order of arrival."""

    times: np.ndarray
    prompt: np.ndarray
    output: np.ndarray
    cached: np.ndarray  # tokens whose keys and values have been computed
    generated: np.ndarray
    first_token: np.ndarray
    last_token: np.ndarray


def serve(profile: Profile, times: np.ndarray, prompt: np.ndarray, output: np.ndarray) -> Latencies:
    """`times` must not fall. A request has at least one token of each kind."""
    prompt, output, count = prompt.astype(np.int64).clip(1), output.astype(np.int64).clip(1), len(times)
    if (longest := int((prompt + output).max())) > profile.kv_cache_tokens:
        raise GpusimError(f"a request of {longest:,} tokens does not fit in the cache; raise kv_cache_tokens")
    progress = (np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(count), np.zeros(count))
    requests = _Requests(times.astype(np.float64), prompt, output, *progress)
    costs = (profile.iteration_s, profile.decode_request_s, profile.context_token_s, profile.prompt_token_s)
    limits = (profile.max_num_seqs, profile.max_num_batched_tokens, profile.kv_cache_tokens)
    _serve(requests, np.empty(count, np.int64), np.array([*costs, profile.prompt_quadratic_s]), *limits)
    ttft_s = requests.first_token - requests.times + profile.ttft_overhead_s
    return Latencies(ttft_s, (requests.last_token - requests.first_token) / (output - 1).clip(1))


@compiled
def _serve(requests: _Requests, line: np.ndarray, costs: np.ndarray, most_running: int, batch: int, cache: int) -> None:
    """`line[first:stop]` holds the unfinished requests in order of arrival. The first `running` of them run."""
    times, prompt, output, cached, generated, first_token, last_token = requests
    iteration_s, decode_s, context_s, prompt_s, quadratic_s = costs[0], costs[1], costs[2], costs[3], costs[4]
    now, first, stop, running, reserved = -np.inf, 0, 0, 0, 0
    while first < len(times):
        now = max(now, times[stop]) if first == stop else now
        while stop < len(times) and times[stop] <= now:
            line[stop], stop = stop, stop + 1

        # A running request has room for its prompt and for every token that it has generated.
        has_evicted = reserved > cache
        while reserved > cache:
            running -= 1
            newest = line[first + running]
            reserved, cached[newest] = reserved - prompt[newest] - generated[newest], 0

        room, at = batch, first
        now += iteration_s
        while room and at < stop:
            each = line[at]
            length = prompt[each] + generated[each]
            if at == first + running:
                if has_evicted or running == most_running or reserved + length > cache:
                    break
                running, reserved = running + 1, reserved + length
            tokens = min(length - cached[each], room)
            if generated[each] and length - cached[each] == 1:
                now += decode_s + context_s * length
            else:
                now += tokens * (prompt_s + quadratic_s * (2 * cached[each] + tokens))
            cached[each] += tokens
            room, at = room - tokens, at + 1

        # Going backwards closes the gaps of finished requests without moving those that wait.
        kept = at
        for index in range(at - 1, first - 1, -1):
            each = line[index]
            if cached[each] == prompt[each] + generated[each]:
                first_token[each] = first_token[each] if generated[each] else now
                generated[each], last_token[each], reserved = generated[each] + 1, now, reserved + 1
            if generated[each] == output[each]:
                running, reserved = running - 1, reserved - prompt[each] - output[each]
            else:
                kept -= 1
                line[kept] = each
        first = kept
