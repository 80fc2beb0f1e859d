"""This module wraps a rule so that its queries are computed once a step."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.controller import Controller
from gpusim.autoscalers.histograms import wait_squares
from gpusim.autoscalers.queries.expressions import POD_WINDOWS, WINDOWS, Expression, compute, walk
from gpusim.autoscalers.queries.metrics import busy_percent
from gpusim.autoscalers.queries.pod_windows import COMBINE, PodWindow, push_pods
from gpusim.autoscalers.windows import init_window, push
from gpusim.common.errors import GpusimError
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.runtime import Runtime
from gpusim.settings.env import Routing
from gpusim.sim.service import Observation, ready_gpus, waiting_slots
from gpusim.sim.spec import Calendar, EnvSpec

MAX_ROWS = 4000
_EMPTY = {"max_over": -math.inf, "min_over": math.inf}  # The other windows start as zeros.


class Settings(NamedTuple):
    inner: Any
    first_step: Tensor  # int32, the step of the timeline at which the run begins
    step_s: Tensor
    duration_s: Tensor  # the mean request's duration
    replica_gpus: Tensor


class Memory(NamedTuple):
    inner: Any
    windows: tuple[Any, ...]  # Each is a `PodWindow`, or float64 [rows, *B].


def query_key(index: int) -> str:
    """Return the key of a query's value in the observation that the inner rule sees."""
    return f"query {index}"


@dataclass(frozen=True)
class WithQueries(Rule):
    """This rule computes the queries for `inner`. A window that is not yet full covers the steps so far."""

    inner: Controller
    queries: tuple[Expression, ...]
    calendar: Calendar
    routing: Routing
    # This holds each schedule's replicas, by its index and by device. `init` fills it, since a traced step could not.
    tables: dict[tuple[int, str], Tensor] = field(default_factory=dict, compare=False)

    def starting_at(self, settings: Settings, first_step: Tensor, runtime: Runtime) -> Settings:
        return settings._replace(first_step=first_step.int())

    def init(self, settings: Settings, obs: Observation) -> Memory:
        like = torch.zeros_like(obs["active_gpus"], dtype=torch.float64)

        def empty(each: Expression) -> Tensor:
            return init_window(self._rows(each), like + _EMPTY.get(each.op, 0.0))

        windows = tuple(
            PodWindow(*(empty(each) for _ in PodWindow._fields)) if each.op in POD_WINDOWS else empty(each)
            for each in self._windows()
        )
        for index, query in enumerate(self.queries):
            if query.op == "schedule":
                from gpusim.autoscalers.queries.schedule import replicas_by_step  # Only a schedule needs cronsim.

                table = replicas_by_step(query.value, self.calendar, self.inner.step_s, like.device)
                self.tables[index, like.device.type] = table
        return Memory(self.inner.init(settings.inner, obs), windows)

    def act(self, settings: Settings, memory: Memory, obs: Observation) -> tuple[Tensor, Memory]:
        old = dict(zip(self._windows(), memory.windows, strict=True))
        new, steps = dict(old), obs["time_step"]

        def given(each: Expression, args: list[Tensor]) -> Tensor:
            if each.op == "signal":
                return self._signal(each.value, obs, settings)
            if each not in old:
                return args[0]
            if each.op in POD_WINDOWS:
                new[each], total = push_pods(POD_WINDOWS[each.op], old[each], args[0], ready_gpus(obs).double())
                return total
            new[each] = window = push(old[each], args[0], COMBINE[each.op])
            return window[-1] / (steps + 1).clamp_max(len(window)) if each.op == "mean_over" else window[-1]

        now = (steps + settings.first_step).clamp_max(self.calendar.steps - 1)
        values = {
            query_key(index): self.tables[index, steps.device.type][now]
            if query.op == "schedule"
            else compute(query, steps, given)
            for index, query in enumerate(self.queries)
        }
        delta, inner = self.inner.act(settings.inner, memory.inner, {**obs, **values})
        return delta, Memory(inner, tuple(new.values()))

    def _signal(self, name: str, obs: Observation, settings: Settings) -> Tensor:
        if name == "completion_rate":
            if "completions_per_s" in obs:
                return obs["completions_per_s"]
            duration_s = obs["duration_steps"] * settings.step_s if "duration_steps" in obs else settings.duration_s
            return obs["busy_slots"].double() / duration_s
        if name == "gpu_busy":
            return busy_percent(obs["busy_slots"].double(), ready_gpus(obs).double(), self.inner.slots)
        if name == "wait_squares":
            return wait_squares(waiting_slots(obs).double(), ready_gpus(obs).double(), self.routing)
        if name == "replica_gpus":
            return settings.replica_gpus + torch.zeros_like(obs["active_gpus"])
        if name in ("ready", "requested"):
            return ready_gpus(obs) if name == "ready" else obs["active_gpus"]
        return self.inner.signal(obs, name, settings.step_s)

    def _windows(self) -> list[Expression]:
        """Return the windows that reach back past the last step."""
        windows = dict.fromkeys(each for query in self.queries for each in walk(query) if each.op in WINDOWS)
        return [each for each in windows if self._rows(each) > 1]

    def _rows(self, window: Expression) -> int:
        rows = max(1, round(window.value / self.inner.step_s) + (window.op == "before"))
        if rows > MAX_ROWS:
            raise GpusimError(f"a query's window of {window.value:g} s spans over {MAX_ROWS:,} steps; raise env.step_s")
        return int(rows)


def with_queries(
    inner: Controller, settings: Any, queries: tuple[Expression, ...], spec: EnvSpec, device: torch.device
) -> RulePolicy:
    if not queries:
        return RulePolicy(inner, settings)
    rule = WithQueries(inner, queries, spec.calendar, spec.routing)
    first_step = torch.zeros(1, dtype=torch.int32, device=device)
    step_s = first_step.double() + spec.model.step_s
    replica_gpus = first_step.double() + spec.model.supply.replica_gpus
    return RulePolicy(rule, Settings(settings, first_step, step_s, step_s * spec.nominal.job_work, replica_gpus))
