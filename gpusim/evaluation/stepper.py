"""Policy, dynamics and totals over a few steps: the unit that scoring compiles."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.errors import GpusimError, log
from gpusim.policy import Policy
from gpusim.runtime import Runtime
from gpusim.sim.load import load_gpus
from gpusim.sim.observation import observe
from gpusim.sim.params import Params
from gpusim.sim.service import waiting_jobs, waiting_slots
from gpusim.sim.state import State
from gpusim.sim.step import step
from gpusim.sim.supply import is_broke, is_finite, whole_gpus
from gpusim.workloads.workload import Demand

Totals = dict[str, Tensor]  # float64, flags too
TIMELINE = ("load", "requested", "ready", "queue")
FUSED_STEPS = 10  # divides the length of every preset; 25 compiles to slower code
SHORT_S = 5.0


class Record(NamedTuple):
    history: tuple[Tensor, ...]  # the fields of a `QueueHistory`, if there are details
    point: Tensor | None  # [TIMELINE, candidates], if there is a timeline


class Stepper:
    def __init__(self, params: Params, policy: Policy, details: bool, timeline: bool) -> None:
        self.params, self.policy, self.details, self.timeline = params, policy, details, timeline
        self.reads_features = getattr(policy, "reads_features", True)
        # Fused steps keep the state in registers. Only small ones are fused, since compile time grows with each.
        self.fused = FUSED_STEPS if params.is_classic and not (details or self.reads_features) else 1
        self._compiled: Callable[[State, Totals, Demand], tuple[State, Totals, list[Record]]] | None = None
        self._eager_s, self._may_compile = 0.0, True

    def prepare(self, runtime: Runtime, state: State, eager_s: float) -> None:
        """Before a run of about `eager_s`. Tracing takes seconds, so even compile=true leaves one short run eager."""
        is_first, self._eager_s = self._eager_s == 0, self._eager_s + eager_s
        runtime = runtime.expecting(self._eager_s / 2)
        if self._compiled is None and self._may_compile and runtime.compile and not (is_first and eager_s < SHORT_S):
            self._compiled = runtime.unit(self._steps, graphs=False)
        if self._compiled is not None:
            self.policy(observe(self.params, state, self.reads_features))  # sets up its memory before it is traced

    def advance(self, state: State, totals: Totals, demand: Demand) -> tuple[State, Totals, list[Record]]:
        """demand [steps, draws]"""
        steps, done, records = len(demand.jobs), 0, list[Record]()
        while self._compiled is not None and done + self.fused <= steps:
            try:
                state, totals, new = self._compiled(state, totals, demand.at(slice(done, done + self.fused)))
                done, records = done + self.fused, records + new
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                log.warning(f"this policy is scored eagerly, as it does not compile: {str(error).splitlines()[0]}")
                self._compiled, self._may_compile = None, False
        state, totals, new = self._steps(state, totals, demand.at(slice(done, steps)))
        return state, totals, records + new

    def _steps(self, state: State, totals: Totals, demand: Demand) -> tuple[State, Totals, list[Record]]:
        records = []
        for index in range(len(demand.jobs)):
            state, totals, record = self._step(state, totals, demand.at(index))
            records.append(record)
        return state._replace(incoming_jobs=state.incoming_jobs.contiguous()), totals, records

    def _step(self, state: State, totals: Totals, demand: Demand) -> tuple[State, Totals, Record]:
        params, before, running = self.params, state, totals["running"]
        actions = self.policy(observe(params, state, self.reads_features))
        if not isinstance(actions, Tensor) or actions.numel() != running.numel():
            raise GpusimError(f"a policy must return a GPU delta for each cluster, in a tensor {list(running.shape)}")
        actions = actions.reshape(running.shape)
        state, outcome = step(params, state, whole_gpus(actions, params), demand)
        service = outcome.service

        def counted(value: Tensor) -> Tensor:  # classic episodes end at different times, and are not restarted
            return value * running if params.is_classic else value

        added = {"return": outcome.reward}
        if self.details or not params.is_classic:
            added["busy"] = state.busy_slots
        if self.details:
            added |= {"steps": running, "arrivals": state.incoming_jobs, "billed": service.billed_gpus}
            added |= {"changes": state.active_gpus != before.active_gpus}
            added |= {} if service.dropped is None else {"dropped": service.dropped}
        totals = totals | {name: totals[name] + counted(value) for name, value in added.items()}
        if actions.is_floating_point():
            totals["bad_action"] = totals["bad_action"] + counted(torch.where(is_finite(actions), 0.0, 1.0))

        history: tuple[Tensor, ...] = ()
        if self.details:
            for name, last in (
                ("unfinished", waiting_jobs(params, state).double()),
                ("out_of_budget", is_broke(params, state).double()),
            ):
                totals[name] = torch.where(running > 0, last, totals[name]) if params.is_classic else last
            admitted = (
                state.incoming_jobs if service.dropped is None else (state.incoming_jobs - service.dropped).relu()
            )
            done = service.served if params.requests is None else state.busy_slots
            backlog = totals["unfinished"] if params.requests is None else state.backlog
            history = tuple(each.double() for each in (counted(admitted), counted(done), backlog, service.capacity))
        if params.is_classic:
            totals["running"] = torch.where(outcome.done, 0.0, running)
        return state, totals, Record(history, self._point(state) if self.timeline else None)

    def _point(self, state: State) -> Tensor:
        load = load_gpus(self.params, state.incoming_jobs, state.busy_slots, waiting_slots(self.params, state))
        shown = (load, state.active_gpus, state.ready_gpus, waiting_jobs(self.params, state))
        return torch.stack([value[..., 0].float() for value in shown]).reshape(len(TIMELINE), -1)
