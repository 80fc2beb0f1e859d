"""This module predicts benchmark runs from a profile, in closed form, for one replica in a steady state."""

from typing import NamedTuple

import numpy as np

from gpusim.fitting.calibration.measurements import Run
from gpusim.settings.profile import Profile


class Predicted(NamedTuple):
    """A prediction has a value for each run, so each field is [runs]."""

    ttft_s: np.ndarray
    tpot_s: np.ndarray
    completed_per_s: np.ndarray
    load: np.ndarray  # the rate, or the clients, over what the replica can take
    cached_tokens: np.ndarray


def columns_of(runs: list[Run]) -> dict[str, np.ndarray]:
    return dict(zip(Run._fields, np.array(runs, dtype=float).T, strict=True))


def mean_context(runs: dict[str, np.ndarray]) -> np.ndarray:
    """Return the mean cached tokens of a decoding request. A request with a long output counts for longer."""
    output = runs["output_tokens"]
    return runs["input_tokens"] + (output + np.nan_to_num(runs["output_spread"]) ** 2 / output) / 2


def predict(profile: Profile, runs: dict[str, np.ndarray], burst: float = 0.0) -> Predicted:
    """Predict each run. `burst` is the share of clients that start together, which is a property of the benchmark."""
    prompt, output, rate, clients = (
        runs[key] for key in ("input_tokens", "output_tokens", "request_rate", "concurrency")
    )
    is_closed, context, fixed_s = ~np.isnan(clients), mean_context(runs), profile.iteration_s
    hits = np.minimum(runs["cached_tokens"], prompt - 1)  # A profile has the cost of the tokens that are computed.
    prompt = prompt - hits
    prompt_squared = prompt**2 + np.nan_to_num(runs["input_spread"]) ** 2
    prefill_s = profile.prompt_token_s * prompt + profile.prompt_quadratic_s * (prompt_squared + 2 * hits * prompt)
    decode_s = profile.decode_request_s + profile.context_token_s * context  # Each running request adds this.
    most = np.clip(profile.kv_cache_tokens / context, 1, profile.max_num_seqs)

    def tpot_at(running: np.ndarray) -> np.ndarray:
        return fixed_s + decode_s * running + (running - 1) * prefill_s / output

    capacity = most / (output * tpot_at(most) + prefill_s)
    served = np.minimum(rate, capacity)
    # Under open arrivals a request finds the mean batch, and adds itself to it.
    open_tpot = (fixed_s + decode_s) / (1 - served * (prefill_s + decode_s * output))
    running = np.where(is_closed, np.minimum(clients, most), served * output * open_tpot)
    tpot = np.where(is_closed, tpot_at(running), open_tpot)
    served = np.where(is_closed, running / (output * tpot + prefill_s), served)

    others, in_prefill = np.where(is_closed, running - 1, running), served * prefill_s
    decoding_s, chunks = fixed_s + decode_s * others, prompt / profile.max_num_batched_tokens
    # An arrival waits for the rest of an iteration. Under Poisson arrivals that is a gated queue: long iterations
    # gather many prompts, and those that fit in the next one finish together.
    bunched = ~is_closed * runs["is_poisson"] * np.minimum(in_prefill, 0.9)
    rest_s = (1 - np.exp(-others)) * decoding_s / (2 - 2 * bunched)
    rest_s = rest_s + bunched * prefill_s * prompt_squared / prompt**2 / (2 - 2 * bunched**2)
    queued = rest_s * (1 + bunched * (2 - np.minimum(chunks, 1)))
    queued = queued + np.where(is_closed, burst * others * prefill_s / 2 + (clients - running) / served, 0)
    ttft = profile.ttft_overhead_s + queued + prefill_s + decoding_s * np.maximum(1, chunks + 0.5)
    # Prompts that arrive during a request's own prefill are computed between its first tokens.
    tpot = tpot + bunched * prefill_s / (1 - bunched) ** 2 / output

    # A run that is cut off does not count the requests that were under way.
    unfinished = running * (1 + in_prefill) / 2 / runs["duration_s"]
    completed = np.where(runs["is_cut_off"] > 0, np.maximum(served - unfinished, served / 2), served)
    return Predicted(ttft, tpot, completed, np.where(is_closed, clients / most, rate / capacity), running * context)
