"""This module fits a profile to one run in which every request was timed, by simulating that run."""

import dataclasses

import numpy as np
from scipy.optimize import differential_evolution

from gpusim.common.errors import GpusimError
from gpusim.fitting.calibration.fit import PRIOR_WEIGHT, TYPICAL, USUAL_ERROR, Fit, Points
from gpusim.fitting.calibration.measurements import Request
from gpusim.settings.profile import LIMITS, Profile
from gpusim.sim.services.llm.scheduler import serve

MIN_REQUESTS, MOST_REQUESTS = 30, 1000
FITTED = ("iteration_s", "prompt_token_s", "context_token_s")  # One run cannot identify more than these.
MOST_ITERATIONS = 5_000_000  # The search simulates the run thousands of times, so this bounds its length.
RANGE = 30  # A coefficient may be this many times above or below its typical value.


def fit_requests(requests: list[Request], limits: dict[str, int]) -> Fit:
    """Fit a profile to all requests. Measure the error by fitting the first third and predicting the rest."""
    if len(requests) < MIN_REQUESTS:
        raise GpusimError(f"only {len(requests)} requests are timed; give at least {MIN_REQUESTS}")
    log = np.array(sorted(requests)[:MOST_REQUESTS]).T
    (times, prompt, output, ttft, tpot, cached), seen = log, log.shape[1] // 3
    if (output + prompt / limits.get("max_num_batched_tokens", Profile.max_num_batched_tokens)).sum() > MOST_ITERATIONS:
        raise GpusimError(f"the requests take over {MOST_ITERATIONS:,} iterations; give fewer, or check their tokens")
    if (longest := (prompt + output).max()) > limits.get("kv_cache_tokens", np.inf):
        raise GpusimError(
            f"a request of {longest:,.0f} tokens does not fit in the cache; raise calibrate.kv_cache_tokens"
        )
    got, decodes = serve(_fitted(log, seen, limits), times, prompt, output, cached), (output > 1) & (tpot > 0)
    held_out = {
        "tpot_s": Points(*(each[seen:][decodes[seen:]] for each in (tpot, got.tpot_s))),
        "ttft_s": Points(ttft[seen:], got.ttft_s[seen:]),
    }
    profile = _fitted(log, len(times), limits)
    is_under_way = (times[:, None] <= times) & ((times + ttft + tpot * output)[:, None] > times)  # [requests, moments]
    fills_cache = "kv_cache_tokens" in limits or ((prompt + output / 2) @ is_under_way).max() > profile.kv_cache_tokens
    if not fills_cache:
        profile = dataclasses.replace(profile, kv_cache_tokens=int(((prompt + output) @ is_under_way).max()))
    return Fit(profile, held_out, f"the last {len(times) - seen} of {len(times)} requests", bool(fills_cache))


def _fitted(log: np.ndarray, seen: int, limits: dict[str, int]) -> Profile:
    """Fit a profile to the latencies of the first `seen` requests. `log` is [fields of Request, requests]."""
    _, _, output, ttft, tpot, _ = log[:, :seen]
    # Later requests slow these down, but only those that arrive while they run.
    arrivals = log[[0, 1, 2, -1]][:, log[0] <= (log[0, :seen] + ttft + tpot * output).max()]
    decodes, lengths = (output > 1) & (tpot > 0), log[1] + log[2]
    bounds = [np.log([TYPICAL[name] / RANGE, TYPICAL[name] * RANGE]) for name in FITTED]
    if "kv_cache_tokens" not in limits:
        bounds.append(np.log([lengths.max() + 2, min(lengths.sum() + 3, LIMITS["kv_cache_tokens"].most)]))

    def profile_at(point: np.ndarray) -> Profile:
        iteration_s, token_s, context_s, *cache = np.exp(point).tolist()
        return Profile(
            iteration_s=iteration_s,
            prompt_token_s=token_s,
            decode_request_s=token_s,
            context_token_s=context_s,
            ttft_overhead_s=min(TYPICAL["ttft_overhead_s"], float(ttft.min()) / 2),
            **limits | ({"kv_cache_tokens": int(cache[0])} if cache else {}),
        )

    def loss(point: np.ndarray) -> float:
        got = serve(profile_at(point), *arrivals)
        errors = np.log(np.append(got.ttft_s[:seen] / ttft, got.tpot_s[:seen][decodes] / tpot[decodes]))
        # With a full cache, an iteration's fixed cost looks like that of its context. The prior settles their shares.
        prior = ((point[: len(FITTED)] - np.log([TYPICAL[name] for name in FITTED])) ** 2).sum()
        return float(np.sqrt(1 + (errors / USUAL_ERROR) ** 2).mean() + PRIOR_WEIGHT * prior)

    # The loss jumps wherever two events change their order, so the search takes no gradients.
    return profile_at(differential_evolution(loss, bounds, popsize=10, maxiter=80, tol=1e-3, polish=False, seed=0).x)
