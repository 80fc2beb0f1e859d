"""Fixed LLM fleets on a request log, in the fluid model and the event simulation. The benchmarks use them too."""

import json

import numpy as np
import torch

from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.rollout import rollout
from gpusim.evaluation.scores import scores_of
from gpusim.settings.profile import Profile, profile_yaml
from tests.helpers import problem, read_file, static

SHIFT_S, PERIOD_S = 37.3, 3502.0


def _profile(a_ms, prompt_us, decode_us, context_ns, quadratic_ns, overhead_ms, cache, sequences, batch, gpus):
    return Profile(
        iteration_s=a_ms * 1e-3,
        prompt_token_s=prompt_us * 1e-6,
        decode_request_s=decode_us * 1e-6,
        context_token_s=context_ns * 1e-9,
        prompt_quadratic_s=quadratic_ns * 1e-9,
        ttft_overhead_s=overhead_ms * 1e-3,
        kv_cache_tokens=cache,
        max_num_seqs=sequences,
        max_num_batched_tokens=batch,
        gpus_per_replica=gpus,
    )


# Fitted to the public measurements that docs/reference/figures.md credits. Each is limited by something else.
PROFILES = {
    "Llama 8B": _profile(6.67, 22.1, 25.2, 41.9, 0.42, 8.0, 469_000, 1024, 8192, 1),
    "Llama 70B FP8, 2 H100": _profile(16.4, 71.6, 27.8, 68.6, 0, 7.4, 262_000, 256, 8192, 2),
    "Qwen3 32B, 2 H100": _profile(14.0, 51.9, 27.4, 72.3, 0, 35.8, 283_000, 64, 2048, 2),
    "Llama 8B, RTX 4090": _profile(18.0, 88.1, 88.1, 91.0, 0, 10, 41_408, 256, 2048, 1),
}


def requests(rate, seconds=900, seed=0):
    rng, count = np.random.default_rng(seed), int(rate * seconds)
    times = np.sort(rng.random(count) * seconds).round(4)
    return times - times[0], *(2 + rng.lognormal([[6.5], [5.0]], 0.7, (2, count)).astype(int))


class Sizes:
    """A policy that goes through these fleet sizes, and keeps what it saw."""

    reads_features = False

    def __init__(self, sizes):
        self.sizes, self.seen = torch.as_tensor(sizes), []

    def __call__(self, obs):
        self.seen.append({name: value.double().mean().item() for name, value in obs.items()})
        return self.sizes[obs["time_step"].long() % len(self.sizes)] - obs["active_gpus"]


def write_log(path, times, prompt, output):
    rows = np.stack([times, prompt, output], 1)[np.argsort(times, kind="stable")]
    np.savetxt(path, rows, "%.4f,%d,%d", header="time_s,input_tokens,output_tokens", comments="")
    return path


def write_records(path, times, prompt, output, **columns):
    names = ("time_s", "input_tokens", "output_tokens", *columns)
    rows = zip(*(np.asarray(each).tolist() for each in (times, prompt, output)), *columns.values(), strict=True)
    path.write_text("".join(json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in rows))
    return path


def shifted_copies(trace, copies, path):
    """Of a log's first hour, each later than the last and wrapped around."""
    log = read_file(trace).requests
    rows = log.times < PERIOD_S
    times = np.concatenate([(log.times[rows] + SHIFT_S * copy) % PERIOD_S for copy in range(copies)])
    return write_log(path, times, np.tile(log.tokens_in[rows], copies), np.tile(log.tokens_out[rows], copies))


def llm_problem(profile, log, *overrides):
    """All of the log is scored."""
    (path := log.with_suffix(".yaml")).write_text(profile_yaml(profile, {}))
    whole = ("split=all", "workload.test_days=0", "env.cold_start_s=0", "eval.draws=1")
    return problem("env=llm", f"env.profile={path}", f"workload.path={log}", *whole, *overrides)


def fluid_metrics(built, sizes):
    run = rollout(built.scored, static(torch.tensor(sizes)[:, None]), candidates=len(sizes))
    return [score.metrics for score in scores_of(built.scored, run)]


def event_metrics(built, size):
    return simulate_events(built.scored, static(size), built.settings.eval).metrics
