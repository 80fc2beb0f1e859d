"""Language models (`llm`): replicas that batch continuously, and SLOs on the time to each token."""

import dataclasses
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpusim.common.errors import GpusimError
from gpusim.runtime import Runtime
from gpusim.runtime.trees import map_tensors
from gpusim.settings.env import EnvSettings, Routing
from gpusim.settings.profile import ENGINE_LIMITS, Profile, read_profile, require_possible
from gpusim.sim.delays import Lognormal, Mixture
from gpusim.sim.engines import Engine
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.scoring import SpanScoring, work_bounds
from gpusim.sim.service import Observation
from gpusim.sim.services.fleet import ROUTINGS, SERVING_KEYS, FleetView, LoadAnchor, fleet_parts, resolve_serving
from gpusim.sim.services.llm.costs import Replica
from gpusim.sim.services.llm.model import Latency, Llm, LlmParams
from gpusim.sim.spec import Kind, Parts
from gpusim.sim.waits import FirstTokens, FluidWaits, LaterTokens, QueueHistory
from gpusim.workloads.bursts import with_bursts
from gpusim.workloads.demand import Arrivals, EpisodeStart, build_demand
from gpusim.workloads.requests import RequestSource
from gpusim.workloads.timeline import build_timeline
from gpusim.workloads.tokens import TokenPool, TokenSums, mean_work, request_tokens, sums_of, work_by_step
from gpusim.workloads.workload import Workload

DEFAULT_PROFILE = "llama-8b"
MOST_GPUS = 100_000


def profile_of(env: EnvSettings) -> Profile:
    limits = {key: value for key in ENGINE_LIMITS if (value := getattr(env, key)) is not None}
    require_possible(limits, "env.")
    return dataclasses.replace(read_profile(env.profile or DEFAULT_PROFILE), **limits)


def resolve(env: EnvSettings) -> EnvSettings:
    """Check the settings, and take the GPUs of a replica from the profile unless the settings give them."""
    env = resolve_serving(env)
    if env.slots_per_gpu != 1:
        raise GpusimError("the profile's max_num_seqs and cache limit an LLM's batch; remove env.slots_per_gpu")
    if not 0 < (env.max_gpus or 0) <= MOST_GPUS:
        raise GpusimError(
            f"the event simulation keeps every replica's batch; set env.max_gpus to at most {MOST_GPUS:,}"
        )
    profile = profile_of(env)
    try:
        return dataclasses.replace(env, gpus_per_replica=env.gpus_per_replica or profile.gpus_per_replica)
    except ValueError:
        raise GpusimError(
            f"no whole number of {profile.gpus_per_replica}-GPU replicas fits; raise env.max_gpus"
        ) from None


def build(env: EnvSettings, workload: Workload, routing: Routing, device: torch.device) -> Parts:
    profile = profile_of(env).slowed(workload.settings.duration_scale)
    timeline, notes = with_bursts(build_timeline(workload, env), workload, env.step_s)
    tokens = request_tokens(workload, timeline, env.step_s, profile.kv_cache_tokens)
    requests = sums_of(tokens.counts)
    replica = Replica.of(profile, TokenSums(*(each[: tokens.fit_rows] for each in requests)))
    service, notes = Llm(replica.limits.slots, replica.limits, env.step_s), [*notes, *tokens.notes]
    job_work = service.slots * (replica.work_s(replica.mean) / env.step_s)
    lag = math.ceil(job_work)  # A request's work is due after as many steps as it takes on a full replica.
    if env.profile is None and workload.trace is not None:
        notes.append(f"the engine is the shipped {DEFAULT_PROFILE}; fit your own env.profile with `gpusim calibrate`")
    durations = replica.work_s(requests) * (service.slots / env.step_s)
    scoring = SpanScoring(
        description="Replicas batch continuously, so tokens slow down as the batch grows, until the cache or the batch "
        "is full. The fluid model takes a good router to spread the requests evenly.",
        left_out="Prefix caching, disaggregated prefill, speculative decoding and failures. "
        "Error is largest near saturation.",
        assumptions={
            "Durations": f"from a mean of {replica.mean.prompt:,.0f} tokens in and {replica.mean.decoded + 1:,.0f} out",
            "Engine": f"{env.profile or DEFAULT_PROFILE}: a replica is full with {service.slots:,} average requests, "
            f"and then serves {1 / replica.work_s(replica.mean):,.3g} a second",
        },
        latencies={"ttft": FirstTokens, "tpot": LaterTokens, "wait": FluidWaits},
        histories=partial(_histories, service),
        alone_s=replica.alone(requests),
        validation_episodes=64,
        warm_up_s=3600.0,
        parallel_windows=True,
        offered_work=partial(_offered_work, service, lag),
        bounds=partial(_bounds, lag),
        requests=RequestSource(durations, np.ones(len(durations), np.int64), timeline, tokens.counts),
        engine=partial(_engine, profile),
    )
    if timeline.log is None:
        demand = build_demand(timeline, device, draw_work=TokenPool.of(tokens, device).draw)
    else:
        demand = build_demand(timeline, device, work=work_by_step(tokens, timeline.log, device))
    return fleet_parts(
        env,
        service,
        timeline,
        device,
        view=LlmView,
        notes=notes,
        files=str(profile),
        scoring=scoring,
        demand=demand,
        job_work=job_work,
        service_params=LlmParams(*replica[1:], mean_work(tokens).long),
    )


class LlmView(FleetView):
    def penalised_jobs(self, obs: Observation) -> Tensor:
        return obs["waiting_slots"] + obs["busy_slots"]


def _histories(
    service: Llm, params: Params, queue: QueueHistory, latency: Latency, arrivals: Arrivals
) -> dict[str, QueueHistory]:
    """Return histories [steps, *B]. TTFT is the wait for the backlog, and a lognormal for each class of prompts."""
    replica = service.replica(map_tensors(Tensor.float, params))
    scale, like = (params.slowdown / service.step_s).float(), latency.decode_s
    jobs, classes = map_tensors(
        lambda each: each.float().view(len(each), *[1] * (like.dim() - 2), -1), (arrivals.jobs, arrivals.work.classes)
    )
    parts = []
    for count, total, squared in classes:
        mean = TokenSums(total / count.clamp_min(1), squared / count.clamp_min(1), None, None, None)
        own_s, variance = replica.own_prompt(mean, latency.decode_s)
        share, mean_s = (count / jobs.clamp_min(1)).expand_as(like), latency.before_prompt_s + own_s
        parts.append(Lognormal(share, mean_s * scale, (latency.variance + variance) * scale**2))
    tpot = Lognormal(torch.ones_like(like), latency.tpot_s * scale, latency.tpot_variance * scale**2)
    return {
        "ttft": queue._replace(delay=Mixture(tuple(parts))),
        "tpot": queue._replace(jobs=latency.finished.double(), delay=Mixture((tpot,))),
    }


def _offered_work(
    service: Llm, lag: int, runtime: Runtime, params: Params, arrivals: Arrivals, start: EpisodeStart
) -> Tensor:
    work = service.replica(params).work_s(arrivals.work.sums) * (service.slots / service.step_s)
    return pad(work, (0, 0, min(len(work), lag), 0))[: len(work)]


def _bounds(lag: int, model: Model, params: Sequence[Params[float]], offered: np.ndarray, *rest: Any) -> np.ndarray:
    """Return bounds as if replicas started at once and were always full. Work from before the span is left out."""
    return work_bounds(model, params, offered[:, lag:], *rest)


def _engine(profile: Profile, *arguments: Any) -> Engine:
    from gpusim.sim.services.llm.engine import LlmEngine  # Numba is slow to import.

    return LlmEngine(profile, *arguments)


def _stand_in(env: EnvSettings, slots: int) -> EnvSettings:
    unset: dict[str, Any] = dict.fromkeys(("profile", *ENGINE_LIMITS))
    return dataclasses.replace(env, kind="inference", slots_per_gpu=slots, **unset)


KIND = Kind(
    Llm,
    build,
    LoadAnchor,
    resolve,
    ("profile", *ENGINE_LIMITS, *SERVING_KEYS),
    ("gpus_per_replica", "gpus_per_node"),
    ROUTINGS,
    _stand_in,
)
