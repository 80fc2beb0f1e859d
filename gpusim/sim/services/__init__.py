"""The kinds of service, and the one place that chooses among them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.sim.services import batch as jobs
from gpusim.sim.services import fleet, llm
from gpusim.sim.services.classic import model as classic
from gpusim.sim.services.classic import regimes
from gpusim.sim.services.inference import model as fluid
from gpusim.sim.spec import EnvSpec, Parts
from gpusim.sim.view import Anchor
from gpusim.workloads.workload import Workload


class Kind(NamedTuple):
    build: Callable[[EnvSettings, Workload, torch.device], Parts]
    anchor: Callable[..., Anchor]  # rebuilds a saved policy's anchor from its fields
    check: Callable[[EnvSettings], None] = lambda env: None  # refuses settings that do not fit, before any long work
    complete: Callable[[EnvSettings], EnvSettings] = lambda env: env  # fills in settings that follow from others


def _classic(env: EnvSettings, workload: Workload, device: torch.device) -> Parts:
    return (classic.build if env.regime_rates is None else regimes.build)(env, workload, device)


KINDS = {
    "classic": Kind(_classic, classic.QueueAnchor, classic.check),
    "inference": Kind(fluid.build, fleet.LoadAnchor, fleet.check_fleet),
    "llm": Kind(llm.build, fleet.LoadAnchor, llm.check, llm.with_replica_gpus),
    "batch": Kind(jobs.build, fleet.LoadAnchor, jobs.check),
}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise GpusimError(f"env.kind={name} is not valid; choose from {', '.join(KINDS)}")
    return KINDS[name]


def check_env(env: EnvSettings) -> None:
    if env.profile is not None and env.kind != "llm":
        raise GpusimError("a profile describes an LLM engine; choose env=llm, or remove env.profile")
    if env.kind == "classic" and (keys := env.supply_keys):
        raise GpusimError(f"env.{keys[0]} is for fleets; choose env=inference, llm or batch")
    kind_named(env.kind).check(env)


def build_spec(env: EnvSettings, workload: Workload, device: torch.device) -> EnvSpec:
    check_env(env)
    env = kind_named(env.kind).complete(env)
    return EnvSpec.of(kind_named(env.kind).build(env, workload, device), env, workload, device)
