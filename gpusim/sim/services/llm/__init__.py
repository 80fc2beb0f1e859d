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
from gpusim.settings.env import FOREVER_S, EnvSettings, Routing
from gpusim.settings.platform import with_defaults
from gpusim.settings.profile import ENGINE_LIMITS, Profile, read_profile, require_possible
from gpusim.sim.engines import Engine
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.routing import Picks
from gpusim.sim.scoring import SpanScoring, work_bounds
from gpusim.sim.service import Observation
from gpusim.sim.services.fleet import ROUTINGS, SERVING_KEYS, FleetView, LoadAnchor, fleet_parts, resolve_serving
from gpusim.sim.services.llm.caching import with_caching
from gpusim.sim.services.llm.costs import Replica
from gpusim.sim.services.llm.hits import warm_sums
from gpusim.sim.services.llm.latency import Latency, first_tokens, later_tokens, output_classes
from gpusim.sim.services.llm.model import Llm, LlmParams
from gpusim.sim.services.llm.spread import Clumps, spread_of
from gpusim.sim.spec import Kind, Parts
from gpusim.sim.waits import FirstTokens, FluidWaits, LaterTokens, QueueHistory
from gpusim.workloads.demand import Arrivals, EpisodeStart, build_demand
from gpusim.workloads.pool import serving_timeline
from gpusim.workloads.requests import RequestSource
from gpusim.workloads.timeline import Timeline
from gpusim.workloads.tokens import TokenPool, TokenSums, mean_work, request_tokens, work_by_step
from gpusim.workloads.workload import Workload

DEFAULT_PROFILE = "llama-8b"
MOST_GPUS = 100_000


def profile_of(env: EnvSettings) -> Profile:
    limits = {key: value for key in ENGINE_LIMITS if (value := getattr(env, key)) is not None}
    require_possible(limits, "env.")
    gpus = {"gpus_per_replica": env.gpus_per_replica} if env.gpus_per_replica else {}
    return dataclasses.replace(read_profile(env.profile or DEFAULT_PROFILE, limits | gpus), **limits)


def resolve(env: EnvSettings) -> EnvSettings:
    """Check the settings, and take the GPUs of a replica from the profile unless the settings give them."""
    env = with_defaults(resolve_serving(env), prefix_caching=True)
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
    timeline, notes = serving_timeline(workload, env)
    tokens = request_tokens(workload, timeline, env.step_s, profile.kv_cache_tokens)
    caching = with_caching(env, workload, timeline, profile, tokens, routing)
    tokens, replica, best, requests = caching.tokens, caching.replica, caching.best_replica, caching.warm_requests
    fit, notes = TokenSums(*(each[: tokens.fit_rows] for each in requests)), [*notes, *tokens.notes]
    can_drop = (env.grace_s or 0) < FOREVER_S or env.timeout_s is not None or env.replica_mtbf_s is not None
    service = Llm(
        replica.limits.slots,
        replica.limits,
        env.step_s,
        is_routed=routing != "shared",
        drop_wait=env.drop_wait_s / env.step_s * can_drop,
        retries=None if env.timeout_s is None else env.retries,
        caches_prefixes=caching.params is not None,
        samples_gauges=env.gauges == "sample",
    )
    job_work = service.slots * (replica.work_s(replica.mean) / env.step_s)
    lag = math.ceil(job_work)  # A request's work is due after as many steps as it takes on a full replica.
    if env.profile is None and workload.has_files:
        notes.append(f"the engine is the shipped {DEFAULT_PROFILE}; fit your own env.profile with `gpusim calibrate`")
    durations = best.work_s(requests) * (service.slots / env.step_s)
    prompt = tokens.counts[: tokens.fit_rows, 0].mean()
    scoring = SpanScoring(
        description="Replicas batch continuously, so tokens slow down as the batch grows, until the cache or the batch "
        "is full.",
        left_out="Disaggregated prefill and speculative decoding. Error is largest near saturation.",
        assumptions={
            "Durations": f"from a mean of {prompt:,.0f} tokens in and {replica.mean.decoded + 1:,.0f} out",
            "Engine": f"{env.profile or DEFAULT_PROFILE}: a replica is full with {service.slots:,} average requests, "
            f"and then serves {1 / replica.work_s(replica.mean):,.3g} a second",
            "Prefix cache": caching.description,
        },
        latencies={"ttft": FirstTokens, "tpot": LaterTokens, "wait": FluidWaits},
        histories=partial(_histories, service),
        alone_s=replica.alone(requests),
        validation_episodes=64,
        warm_up_s=3600.0,
        parallel_windows=True,
        offered_work=partial(_offered_work, service, lag),
        bounds=partial(_bounds, lag),
        requests=RequestSource(durations, np.ones(len(durations), np.int64), timeline, tokens.counts, caching.columns),
        engine=partial(_engine, profile, env.retries, caching.tree, math.ceil(workload.settings.mean_scale)),
        drop_wait=service.drop_wait,
        has_prefixes=len(caching.tree.ends) > 0,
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
        files=str(profile) + caching.digest,
        scoring=scoring,
        demand=demand,
        job_work=job_work,
        service_params=LlmParams(
            *replica[1:],
            long=mean_work(tokens).long,
            sizes=_size_variation(fit),
            outputs=output_classes(replica, fit),
            clumps=_clumps(replica, timeline, env.step_s),
            spread=spread_of(routing, caching.followed),
            picks=Picks.of(routing),
            cache=caching.params,
        ),
    )


def _size_variation(requests: TokenSums) -> float:
    """Return the squared CV of the cached tokens of a request that decodes at a random moment."""
    squares = requests.context**2 / requests.decoded + requests.decoded**3 / 12
    return max(0.0, float(squares.sum() * requests.decoded.sum() / requests.context.sum() ** 2) - 1)


def _clumps(replica: Replica, timeline: Timeline, step_s: float) -> Clumps:
    if timeline.log is None:
        return Clumps(0.0, 0.0)
    tpot_s = replica.timings.iteration_s + replica.per_decoding_s(replica.mean.context / replica.mean.decoded)
    prompt_s = replica.prefill_s(replica.mean) + tpot_s
    return Clumps.of_log(timeline.log, prompt_s / step_s, (prompt_s + replica.mean.decoded * tpot_s) / step_s)


class LlmView(FleetView):
    def penalised_jobs(self, obs: Observation) -> Tensor:
        return obs["waiting_slots"] + obs["busy_slots"]


def _histories(
    service: Llm, params: Params, queue: QueueHistory, recorded: tuple[Latency, Tensor], arrivals: Arrivals
) -> dict[str, QueueHistory]:
    """Return histories [steps, *B]. TTFT adds to the wait for the backlog, and TPOT to an empty iteration."""
    params, (latency, finished) = map_tensors(Tensor.float, params), recorded
    replica, scale = service.replica(params), params.slowdown / service.step_s
    least_s = replica.timings.iteration_s
    tpot = later_tokens(params.service.outputs, latency, least_s, scale)
    least = (least_s * scale).expand_as(finished)
    return {
        "ttft": queue._replace(delay=first_tokens(replica, latency, arrivals, scale)),
        "tpot": queue._replace(jobs=finished.double(), backlog=least, delay=tpot),
    }


def _offered_work(
    service: Llm, lag: int, runtime: Runtime, params: Params, arrivals: Arrivals, start: EpisodeStart
) -> Tensor:
    work = service.best_replica(params).work_s(warm_sums(arrivals.work)) * (service.slots / service.step_s)
    return pad(work, (0, 0, min(len(work), lag), 0))[: len(work)]


def _bounds(lag: int, model: Model, params: Sequence[Params[float]], offered: np.ndarray, *rest: Any) -> np.ndarray:
    """Return bounds as if replicas started at once and were always full. Work from before the span is left out."""
    return work_bounds(model, params, offered[:, lag:], *rest)


def _engine(profile: Profile, *arguments: Any) -> Engine:
    from gpusim.sim.services.llm.engine import LlmEngine  # Numba is slow to import.

    return LlmEngine(profile, *arguments)


def _stand_in(env: EnvSettings, slots: int) -> EnvSettings:
    unset: dict[str, Any] = dict.fromkeys(("profile", "prefix_caching", *ENGINE_LIMITS))
    return dataclasses.replace(env, kind="inference", slots_per_gpu=slots, **unset)


KIND = Kind(
    Llm,
    build,
    LoadAnchor,
    resolve,
    ("profile", "prefix_caching", *ENGINE_LIMITS, *SERVING_KEYS),
    ("gpus_per_replica", "gpus_per_node"),
    (*ROUTINGS, "prefix"),
    _stand_in,
)
