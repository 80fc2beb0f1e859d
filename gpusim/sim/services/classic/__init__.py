"""The classic model: every job takes one slot for one step, and an episode ends with its clock or its budget."""

import dataclasses

import numpy as np
import torch

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings, Routing
from gpusim.settings.fields import extremes
from gpusim.sim.scoring import Scoring
from gpusim.sim.services.classic.model import Classic, Regimes
from gpusim.sim.services.classic.view import ClassicView, QueueAnchor, RegimeView
from gpusim.sim.spec import Kind, Parts
from gpusim.sim.supply.on_demand import OnDemand
from gpusim.sim.waits import JobWaits
from gpusim.workloads.demand import build_demand
from gpusim.workloads.regimes import Chain, RegimeDemand
from gpusim.workloads.timeline import build_timeline
from gpusim.workloads.workload import Workload

SCORING = Scoring(
    description="The classic model: a job takes one step on one slot, and running out of budget ends the episode.",
    latencies={"wait": JobWaits},
    baselines=("static", "queue", "base_stock"),
    validation_episodes=2048,
    has_exact_optimum=True,
)


def check(env: EnvSettings) -> EnvSettings:
    if keys := env.supply_keys:
        raise GpusimError(f"env.{keys[0]} is for fleets; choose env=inference, llm or batch")
    if env.replica_gpus != 1:
        raise GpusimError("env.gpus_per_replica applies to env=inference only; remove it")
    for key in ("metric_delay_s", "cold_start_sigma"):
        if getattr(env, key):
            raise GpusimError(f"env.{key} applies to fleets only; remove it, or choose env=inference")
    return env


def build(env: EnvSettings, workload: Workload, routing: Routing, device: torch.device) -> Parts:
    if env.regime_rates is not None and not (workload.is_steady and isinstance(env.job_arrival_rate, float)):
        raise GpusimError(
            "env.regime_rates sets the load here; remove the workload and any list or range of env.job_arrival_rate, "
            "or choose another env="
        )
    timeline, start = None if workload.is_steady else build_timeline(workload, env), env.cold_start_steps
    parts = Parts(
        service=Classic(env.slots_per_gpu, start > 0),
        supply=OnDemand(
            min_gpus=env.min_gpus, max_gpus=env.gpu_limit, initial_gpus=env.initial_gpus, replica_start=start
        ),
        view=ClassicView(env.slots_per_gpu, start > 0),
        scoring=SCORING,
        demand=build_demand(timeline, device),
        timeline=timeline,
        max_steps=env.episode_steps,
        rate_steps=1.0,
        backlog_steps=extremes(env.episode_steps)[1],
    )
    return parts if env.regime_rates is None else _with_regimes(parts, env, workload, device)


def _with_regimes(parts: Parts, env: EnvSettings, workload: Workload, device: torch.device) -> Parts:
    """Let the arrival rate follow a Markov chain, as in `surge` and `tide`."""
    chain = Chain(np.array(env.regime_rates) * workload.settings.mean_scale, np.array(env.regime_transitions))
    demand, mean_rate = RegimeDemand(chain, env.regime_visible, device), chain.mean_rate(int(parts.backlog_steps))
    shown, has_cold_start = len(chain.rates) if env.regime_visible else 0, env.cold_start_steps > 0
    description = f"The classic model, with an arrival rate that follows a {'visible' if shown else 'hidden'} regime."
    return dataclasses.replace(
        parts,
        service=Regimes(env.slots_per_gpu, has_cold_start, demand if shown else None),
        view=RegimeView(env.slots_per_gpu, has_cold_start, env.initial_budget is not None, shown, mean_rate),
        scoring=dataclasses.replace(SCORING, description=description),
        demand=demand,
        mean_rate=mean_rate,
        backlog_steps=parts.backlog_steps * chain.rates.max() / (mean_rate or 1.0),
    )


KIND = Kind(Classic, build, QueueAnchor, check, manifest_keys=())
