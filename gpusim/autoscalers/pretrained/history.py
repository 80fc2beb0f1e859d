"""A run begins with the memory of the load before it, as `gpusim serve` begins with what Prometheus has kept."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from gpusim.autoscalers.pretrained.features import Facts, Memory, first_memory, remember
from gpusim.runtime import Runtime
from gpusim.runtime.scan import Scan
from gpusim.runtime.trees import map_tensors, tree_where
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.demand import Cursor, Demand

HISTORY_HOURS = 7 * 24


@dataclass(frozen=True)
class PastLoad:
    """The load of a timeline, as a fleet in which nothing waited would have measured it."""

    demand: Demand
    rate: float
    parts: tuple[range, range]  # The fit part and the test part are drawn apart, so that neither moves the other.
    facts: Facts

    @classmethod
    def of(cls, spec: EnvSpec) -> "PastLoad":
        assert spec.timeline is not None
        parts = spec.timeline.part("fit"), spec.timeline.part("test")
        return cls(spec.demand, spec.nominal.arrival_rate, parts, Facts.of(spec))

    def memory_at(self, first_steps: Tensor, runtime: Runtime) -> Memory:
        """Return the memory [draws] of the steps before each of these."""
        distinct, places = first_steps.unique(return_inverse=True)
        memory = _replay(self, tuple(distinct.tolist()), runtime)
        return map_tensors(lambda each: each[..., places], memory)


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def _replay(past: PastLoad, first_steps: tuple[int, ...], runtime: Runtime) -> Memory:
    device, jobs, busy = runtime.device, [], []
    for part in filter(None, past.parts):
        cursor, rate = Cursor(torch.tensor([part.start], device=device)), torch.tensor([past.rate], device=device)
        _, drawn = past.demand.draw(cursor, rate.double(), len(part), part, runtime.generator(part.start, "history"))
        jobs.append(drawn.jobs[:, 0])
        busy.append(jobs[-1] * past.facts.duration if drawn.offered is None else drawn.offered[:, 0])
    steps = max(1, min(max(first_steps), round(HISTORY_HOURS * past.facts.hour)))
    places = torch.tensor(first_steps, device=device) + torch.arange(-steps, 0, device=device)[:, None]
    obs = {"incoming_jobs": torch.cat(jobs)[places], "busy_slots": torch.cat(busy)[places].float()}
    obs |= {"waiting_slots": torch.zeros_like(obs["busy_slots"]), "clock": places.int()}
    facts = Facts(*torch.tensor(past.facts, dtype=torch.float32, device=device))
    nothing = first_memory(facts, {"incoming_jobs": torch.zeros_like(places[0])})
    scan = Scan.shared(runtime, _remember, is_pure=True)
    scan.budget.expect(steps * 5e-4)
    return scan(nothing, facts, obs, (len(first_steps),))[0]


def _remember(memory: Memory, facts: Facts, obs: dict[str, Tensor]) -> tuple[Memory, None]:
    return tree_where(obs["clock"] >= 0, remember(facts, memory, obs, obs["clock"]), memory), None
