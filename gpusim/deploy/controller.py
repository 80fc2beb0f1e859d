"""The controller shows a policy the ticks of a live fleet, as the simulation shows it steps."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusim.common.errors import GpusimError
from gpusim.policy import Policy
from gpusim.policy.rule import as_rule
from gpusim.sim.spec import EnvSpec
from gpusim.sim.state import features
from gpusim.sim.step import whole_gpus
from gpusim.traces.prometheus.client import PAGE_POINTS
from gpusim.traces.prometheus.live import LiveFleet, Ticks
from gpusim.workloads.shapes import DAY_S

ABSURD = 100  # A load or a fleet of this many times the largest fleet is an error of measurement.
FROZEN = 20  # If this many requests should have ended in a step and no counter moved, the series are frozen.
PAGE_TICKS = PAGE_POINTS - 100  # A page of ticks and the samples before it usually fit in one answer.


class Decision(NamedTuple):
    tick: int  # Unix seconds
    desired: int
    replicas: int  # the replicas that were ready or starting


class Controller:
    """Ticks are the multiples of the step. The policy sees each tick once and in order, unless it is unusable."""

    def __init__(self, policy: Policy, spec: EnvSpec, fleet: LiveFleet, history_s: float) -> None:
        self.policy, self.spec, self.fleet = as_rule(policy), spec, fleet
        self.step_s = fleet.source.step_s
        self._history_s = math.ceil(history_s / self.step_s) * self.step_s
        self.last_tick, self.steps = 0, 0  # the last tick that was taken in, and the ticks that the policy has seen
        self.has_read = False  # Prometheus has answered, and showed no setting to be wrong.
        self._arrivals = 0.0
        self._memory: Any = None
        self._averages: torch.Tensor | None = None

    def decide(self, tick: int) -> Decision:
        """Catch up with the ticks since the last call, and decide. An error says why there is no decision."""
        (newest,) = self._read(np.array([tick]), is_checked=True)
        self.has_read = True
        if reason := self._why_unusable(newest):  # The tick is read again later, when its samples may have arrived.
            raise GpusimError(reason)
        missed = np.arange(max(self.last_tick + self.step_s, tick - self._history_s), tick, self.step_s)
        for start in range(0, len(missed), PAGE_TICKS):
            page = missed[start : start + PAGE_TICKS]
            for measured in self._read(page):
                if self._why_unusable(measured) is None:
                    self._act(measured)
            self.last_tick = int(page[-1])
        self.last_tick = tick
        if (desired := self._act(newest)) is None:
            cause = "the policy gave a NaN or infinite action; check it, or train it again"
            raise GpusimError(cause if self.steps else "some replicas have been scraped too few times; wait")
        return Decision(tick, desired, round(newest.replicas))

    def _read(self, ticks: np.ndarray, is_checked: bool = False) -> list[Ticks[float]]:
        return [Ticks(*row) for row in np.transpose(self.fleet.read(ticks, is_checked)).tolist()]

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

    @torch.no_grad()
    def _act(self, measured: Ticks[float]) -> int | None:
        """Show the policy one step, and return the replicas that it wants. Its memory starts from exact arrivals."""
        if not self.steps and measured.fewest_arrivals < measured.most_arrivals:
            return None
        # Where the samples leave the arrivals open, they have changed as little as they can have.
        self._arrivals = min(max(self._arrivals, measured.fewest_arrivals), measured.most_arrivals)
        model, params, replicas = self.spec.model, self.spec.params, round(measured.replicas)
        counts = {"time_step": self.steps, "active_gpus": replicas}
        counts["ready_gpus"] = min(round(measured.ready_replicas), replicas)
        obs = {name: torch.tensor([count], dtype=torch.int32) for name, count in counts.items()}
        amounts = {"incoming_jobs": self._arrivals, "waiting_slots": measured.queue, "busy_slots": measured.running}
        obs |= {name: torch.tensor([amount], dtype=torch.float64) for name, amount in amounts.items()}
        if model.supply.has_reservation:
            obs["reserved_gpus"] = (params.reserved_gpus / model.supply.replica_gpus)[None]
        if self.policy.reads_features:
            view, old = model.view, self._averages
            self._averages = view.init_averages(params, obs) if old is None else view.update_averages(params, old, obs)
            assert self._averages is not None
            obs["load_averages"] = self._averages.movedim(0, -1)
            obs["policy"] = features(model, params, obs)
        rule, settings = self.policy.rule, self.policy.settings
        action, self._memory = rule.act(settings, self._memory if self.steps else rule.init(settings, obs), obs)
        self.steps += 1
        if not action.isfinite().all():
            return None
        return min(max(replicas + int(whole_gpus(model, action)), model.supply.min_gpus), model.supply.max_gpus)
