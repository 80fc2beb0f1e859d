"""The controller shows a policy the ticks of a live fleet, as the simulation shows it steps."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.policy import Policy
from gpusim.policy.rule import Rule, as_rule
from gpusim.runtime import Runtime
from gpusim.runtime.scan import Scan
from gpusim.sim.spec import EnvSpec
from gpusim.sim.state import features
from gpusim.sim.step import whole_gpus
from gpusim.traces.prometheus.client import PAGE_POINTS
from gpusim.traces.prometheus.live import LiveFleet, Ticks
from gpusim.workloads.shapes import DAY_S

ABSURD = 100  # A load or a fleet of this many times the largest fleet is an error of measurement.
FROZEN = 20  # If this many requests should have ended in a step and no counter moved, the series are frozen.
COUNTS = ("time_step", "active_gpus", "ready_gpus")
EAGER_STEP_S = 2e-3
PAGE_TICKS = PAGE_POINTS - 100  # A page of ticks and the samples before it usually fit in one answer.


class Decision(NamedTuple):
    tick: int  # Unix seconds
    desired: int
    replicas: int  # the replicas that were ready or starting


class Controller:
    """Ticks are the multiples of the step. The policy sees each tick once and in order, unless it is unusable."""

    def __init__(self, policy: Policy, spec: EnvSpec, fleet: LiveFleet, history_s: float, runtime: Runtime) -> None:
        self.policy, self.spec, self.fleet = as_rule(policy), spec, fleet
        self.step_s = fleet.source.step_s
        self._history_s = math.ceil(history_s / self.step_s) * self.step_s
        self.last_tick, self.steps = 0, 0  # the last tick that was taken in, and the ticks that the policy has seen
        self.has_read = False  # Prometheus has answered, and showed no setting to be wrong.
        self._arrivals = 0.0
        self._memory: Any = None
        self._averages: Tensor | None = None
        rule = self.policy.rule  # A pure rule takes in days of history in one kernel.
        is_pure = rule.is_pure and not rule.reads_features
        self._scan = Scan(runtime, partial(_remember, rule), is_pure=True) if is_pure else None

    def decide(self, tick: int) -> Decision:
        """Catch up with the ticks since the last call, and decide. An error says why there is no decision."""
        (newest,) = self._read(np.array([tick]), is_checked=True)
        self.has_read = True
        if reason := self._why_unusable(newest):  # The tick is read again later, when its samples may have arrived.
            raise GpusimError(reason)
        missed = np.arange(max(self.last_tick + self.step_s, tick - self._history_s), tick, self.step_s)
        for start in range(0, len(missed), PAGE_TICKS):
            page = missed[start : start + PAGE_TICKS]
            pairs = zip(page.tolist(), self._read(page), strict=True)
            self._take_in([self._observed(*each) for each in pairs if self._is_usable(each[1])])
            self.last_tick = int(page[-1])
        if not self._is_usable(newest):
            raise GpusimError("some replicas have been scraped too few times; wait")
        self.last_tick, model, seen = tick, self.spec.model, self._observed(tick, newest)
        if not (action := self._act(seen)).isfinite().all():
            raise GpusimError("the policy gave a NaN or infinite action; check it, or train it again")
        replicas = int(seen["active_gpus"])
        desired = min(max(replicas + int(whole_gpus(model, action)), model.supply.min_gpus), model.supply.max_gpus)
        return Decision(tick, desired, replicas)

    def _read(self, ticks: np.ndarray, is_checked: bool = False) -> list[Ticks[float]]:
        return [Ticks(*row) for row in np.transpose(self.fleet.read(ticks, is_checked)).tolist()]

    def _is_usable(self, measured: Ticks[float]) -> bool:
        """A memory starts from exact arrivals."""
        is_open = measured.fewest_arrivals < measured.most_arrivals
        return self._why_unusable(measured) is None and bool(self.steps or not is_open)

    def _why_unusable(self, measured: Ticks[float]) -> str | None:
        most, own = self.spec.model.supply.max_gpus, self.fleet.source.own
        served = most * self.spec.model.service.slots / self.spec.nominal.job_work  # by the largest fleet, in a step
        for name, value, limit, key in (
            ("requests", measured.fewest_arrivals, ABSURD * served, "serve.selector"),
            ("queue", measured.queue, served * DAY_S / self.step_s, "serve.selector"),
            ("running", measured.running, ABSURD * most * self.spec.model.service.slots, "serve.selector"),
            ("replicas", measured.replicas, ABSURD * most, "kube-state-metrics for serve.deployment"),
            ("ready_replicas", measured.ready_replicas, ABSURD * most, "kube-state-metrics for serve.deployment"),
        ):
            source = f"serve.queries.{name}" if name in own else f"{key}, or add serve.queries.{name}"
            if math.isnan(value):
                return f"the measurement of {name} is missing or stale; check the scrapes and {source}"
            if not 0 <= value <= min(limit, 2**30):
                return f"the measurement of {name} is negative, or far beyond env.max_gpus; check {source}"
        due = measured.running / self.spec.nominal.job_work
        if due >= FROZEN and measured.finished == measured.most_arrivals == 0:
            return "many requests run, and yet none arrives or ends, so the series look frozen; check the servers"
        return None

    def _observed(self, tick: int, measured: Ticks[float]) -> dict[str, float]:
        """Count a step, and return its observation. The clock goes on through ticks that are left out."""
        # Where the samples leave the arrivals open, they have changed as little as they can have.
        self._arrivals = min(max(self._arrivals, measured.fewest_arrivals), measured.most_arrivals)
        self.steps += 1
        return {
            "time_step": self.steps - 1,
            "clock": tick // self.step_s,
            "active_gpus": round(measured.replicas),
            "ready_gpus": round(min(measured.ready_replicas, measured.replicas)),
            "incoming_jobs": self._arrivals,
            "waiting_slots": measured.queue,
            "busy_slots": measured.running,
            "reserved_gpus": self.spec.nominal.reserved_gpus / self.spec.model.supply.replica_gpus,
        }

    def _take_in(self, steps: list[dict[str, float]]) -> None:
        one_by_one = len(steps) if self._scan is None else 1  # The first step may have to start the memory.
        for seen in steps[:one_by_one]:
            self._act(seen)
        if self._scan is not None and (rest := steps[one_by_one:]):
            self._scan.budget.expect(len(rest) * EAGER_STEP_S)
            self._memory, _ = self._scan(self._memory, self.policy.settings, _as_tensors(rest), (1,))

    @torch.no_grad()
    def _act(self, seen: dict[str, float]) -> Tensor:
        model, params, rule, settings = self.spec.model, self.spec.params, self.policy.rule, self.policy.settings
        obs = {name: values[0] for name, values in _as_tensors([seen]).items()}
        if rule.reads_features:
            view, old = model.view, self._averages
            self._averages = view.init_averages(params, obs) if old is None else view.update_averages(params, old, obs)
            assert self._averages is not None
            obs["load_averages"] = self._averages.movedim(0, -1)
            obs["policy"] = features(model, params, obs)
        action, self._memory = rule.act(settings, self._memory if seen["time_step"] else rule.init(settings, obs), obs)
        return action


def _as_tensors(steps: list[dict[str, float]]) -> dict[str, Tensor]:
    """Return the observations [steps, 1] of a batch of one cluster."""
    types = {name: torch.int32 if name in COUNTS else torch.float64 for name in steps[0]}
    return {name: torch.tensor([[each[name]] for each in steps], dtype=dtype) for name, dtype in types.items()}


def _remember(rule: Rule, memory: Any, settings: Any, obs: dict[str, Tensor]) -> tuple[Any, None]:
    return rule.act(settings, memory, obs)[1], None
