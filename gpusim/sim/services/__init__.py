"""The kinds of service, and the one place that chooses among them."""

from typing import Literal

import torch

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings, Routing
from gpusim.sim.services import batch, classic, inference, llm
from gpusim.sim.spec import EnvSpec, Kind
from gpusim.workloads.workload import Workload

KINDS = {"classic": classic.KIND, "inference": inference.KIND, "llm": llm.KIND, "batch": batch.KIND}


def kind_named(name: str) -> Kind:
    if name not in KINDS:
        raise GpusimError(f"env.kind={name} is not valid; choose from {', '.join(KINDS)}")
    return KINDS[name]


def resolve_env(env: EnvSettings) -> EnvSettings:
    """Refuse settings that do not fit their kind of service, and fill in those that follow from others."""
    kind = kind_named(env.kind)
    for name, other in KINDS.items():
        if given := [key for key in other.keys if key not in kind.keys and getattr(env, key) is not None]:
            raise GpusimError(f"env.{given[0]} does not apply here; choose env={name}, or remove env.{given[0]}")
    return kind.resolve(env)


def resolve_routing(kind: str, routing: Routing | Literal["auto"]) -> Routing:
    routings = kind_named(kind).routings
    if routing == "prefix" and routing not in routings:
        raise GpusimError("only env=llm has a prefix cache to route by; choose env=llm, or another eval.routing")
    if routing != "auto" and routing not in routings:
        raise GpusimError("the jobs of this env share one queue; remove eval.routing, or choose env=inference")
    return routings[0] if routing == "auto" else routing


def build_spec(
    env: EnvSettings, workload: Workload, routing: Routing | Literal["auto"], device: torch.device
) -> EnvSpec:
    env, routing = resolve_env(env), resolve_routing(env.kind, routing)
    return EnvSpec.of(kind_named(env.kind).build(env, workload, routing, device), env, workload, routing, device)
