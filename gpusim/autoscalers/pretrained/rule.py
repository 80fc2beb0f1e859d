"""The pretrained policy. A network gives the size that the fleet needs, and the time over which to give up the rest."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.pretrained.features import FLOOR, Facts, Memory, features, first_memory, remember
from gpusim.autoscalers.pretrained.history import PastLoad
from gpusim.policy.rule import Rule
from gpusim.runtime import Runtime
from gpusim.runtime.trees import map_tensors
from gpusim.sim.service import Observation
from gpusim.sim.tensors import clamp

Network = Callable[[Tensor], Tensor]  # It maps features [*B, F] to outputs [*B, 2].
LARGEST_OUTPUT = 8.0
ADDS_AT, RELEASES_AT = 0.6, 0.3  # Above n whole replicas, one more is added and released at these fractions.


class PretrainedBatch(NamedTuple):
    facts: Facts
    factor: Tensor  # 1 + headroom
    min_replicas: Tensor
    max_replicas: Tensor
    first_step: Tensor  # int32 the step of the timeline at which the run begins
    past: Memory | None = None  # the memory of the steps before it, with `day` as a tuple of its rows


class PretrainedMemory(NamedTuple):
    measured: Memory
    size: Tensor  # float32 [*B] the size before headroom and rounding
    replicas: Tensor  # float32 [*B] the replicas that the policy last offered


@dataclass(frozen=True)
class Pretrained(Rule):
    """An observation's `clock`, in steps, sets the time of day. Without one, the place on the timeline does."""

    network: Network
    past_load: PastLoad = field(compare=False)  # It shapes no step, so the rules of all fleets share one kernel.

    def starting_at(self, settings: PretrainedBatch, first_step: Tensor, runtime: Runtime) -> PretrainedBatch:
        past = self.past_load.memory_at(first_step, runtime)
        return settings._replace(first_step=first_step.int(), past=past._replace(day=past.day.unbind()))  # type: ignore[arg-type]

    def init(self, settings: PretrainedBatch, obs: Observation) -> PretrainedMemory:
        memory, replicas = first_memory(settings.facts, obs), obs["active_gpus"].float()
        if settings.past is not None:  # A perturbed world has had its higher load for a while, so that is no surge.
            past = map_tensors(lambda each: each.expand_as(replicas), settings.past)
            ceilings = map_tensors(torch.maximum, past.ceilings, memory.ceilings)
            memory = past._replace(day=torch.stack(tuple(past.day)), loads=memory.loads, ceilings=ceilings)
        return PretrainedMemory(memory, replicas / settings.factor, replicas)

    def act(
        self, settings: PretrainedBatch, memory: PretrainedMemory, obs: Observation
    ) -> tuple[Tensor, PretrainedMemory]:
        facts, clock = settings.facts, obs.get("clock", obs["time_step"] + settings.first_step)
        measured = remember(facts, memory.measured, obs, clock)
        outputs = self.network(features(facts, measured, obs, memory.size).movedim(0, -1))
        size = resized(facts, memory.size, measured.level, outputs).clamp_max(settings.max_replicas / settings.factor)
        wanted = size * settings.factor
        replicas = memory.replicas.clamp((wanted - ADDS_AT).ceil(), (wanted - RELEASES_AT).ceil())
        replicas = replicas.maximum(measured.sustained.ceil())  # Whatever the network says, the fleet must keep up.
        replicas = replicas.clamp(settings.min_replicas, settings.max_replicas)
        return replicas - obs["active_gpus"], PretrainedMemory(measured, size, replicas)


def resized(facts: Facts, size: Tensor, level: Tensor, outputs: Tensor) -> Tensor:
    """Return the next size, which rises at once and falls slowly.

    Outputs of 0 ask for 1.5 times the load, and give up an excess with a time constant of 1.6 times `facts.lead`.
    """
    margin, patience = outputs.clamp(-LARGEST_OUTPUT, LARGEST_OUTPUT).unbind(-1)
    needed = (level + FLOOR) * (0.5 * margin + 0.4).exp()
    fallen = size + (needed - size) / (1 + facts.lead * (patience + 0.5).exp())
    return clamp(torch.where(size < needed, needed, fallen), low=1)
