"""The kinds of service, and the one place that chooses among them."""

import torch

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings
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


def build_spec(env: EnvSettings, workload: Workload, device: torch.device) -> EnvSpec:
    env = resolve_env(env)
    return EnvSpec.of(kind_named(env.kind).build(env, workload, device), env, workload, device)
