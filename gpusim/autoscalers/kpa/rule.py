"""This rule runs Knative's Pod Autoscaler, with its stable and panic windows and its scaling to zero."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings, Choice, choose
from gpusim.autoscalers.controller import EPSILON_S, UNLIMITED, Controller
from gpusim.autoscalers.windows import init_window, mean_over, push, read
from gpusim.policy.rule import RulePolicy
from gpusim.runtime.trees import tree_where
from gpusim.settings.rules import KpaSettings
from gpusim.sim.service import Observation, ready_gpus
from gpusim.sim.spec import EnvSpec

PROGRESS_DEADLINE_S = 600.0 + 30.0


class KpaBatch(NamedTuple):
    min_scale: Tensor  # int32
    max_scale: Tensor  # int32
    signal: Choice
    target: Tensor  # the target for each pod
    window_s: Tensor
    panic_window_s: Tensor
    panic_threshold: Tensor  # the ratio of wanted to ready pods that starts a panic
    max_up_rate: Tensor
    max_down_rate: Tensor
    activation_scale: Tensor  # This is 0 if there is no activation scale.
    down_delay: Tensor  # int64 earlier ticks whose recommendation still holds
    may_reach_zero: Tensor  # bool
    zero_delay_s: Tensor
    step_s: Tensor
    million: Tensor  # Knative rounds its averages to six decimals.


class KpaMemory(NamedTuple):
    sums: Tensor  # float64 [rows, *B] window of the signal
    highest: Tensor  # int32 [rows, *B] window of recommendations
    panic_at: Tensor  # float64 [*B] the time in seconds at which the threshold was last crossed
    panic_peak: Tensor  # float64 [*B] the most pods asked for in this panic
    active_since: Tensor  # float64 [*B] seconds
    inactive_since: Tensor  # float64 [*B] a time in seconds, which is infinite while the revision is active


@dataclass(frozen=True)
class Kpa(Controller):
    signal_rows: int
    delay_rows: int

    loop_s = 2.0

    def init(self, settings: KpaBatch, obs: Observation) -> KpaMemory:
        ready = ready_gpus(obs)
        zero = torch.zeros_like(ready, dtype=torch.float64)
        return KpaMemory(
            sums=init_window(self.signal_rows, zero),
            highest=init_window(self.delay_rows, torch.zeros_like(ready)),
            # The KPA cannot know why pods already run, so it starts in panic and holds them.
            panic_at=torch.where(ready > 1, zero, -math.inf),
            panic_peak=zero + ready * (ready > 1),
            active_since=zero,
            inactive_since=zero + math.inf,
        )

    def decide(
        self, settings: KpaBatch, memory: KpaMemory, now: Tensor, requested: Tensor, ready: Tensor, obs: Observation
    ) -> tuple[Tensor, KpaMemory]:
        value = choose(settings.signal, lambda name: self.signal(obs, name, settings.step_s))
        memory = KpaMemory(push(memory.sums, value, torch.add), *memory[1:])

        def average(window_s: Tensor) -> Tensor:
            mean = mean_over(memory.sums, torch.minimum(window_s, now + self.step_s) / settings.step_s)
            return (mean * settings.million).round() / settings.million

        stable, panic = average(settings.window_s), average(settings.panic_window_s)
        wanted, ticked = recommend(settings, memory, now, ready, stable, panic)
        result, ticked = _scale_to_zero(settings, ticked, now, requested, ready, wanted)
        if self.step_s >= self.loop_s:
            return result, ticked
        due = self.is_due(now, self.loop_s) | ((requested == 0) & (value > 0))
        return tree_where(due, (result, ticked), (requested, memory))


def recommend(
    settings: KpaBatch, memory: KpaMemory, now: Tensor, ready: Tensor, stable: Tensor, panic: Tensor
) -> tuple[Tensor, KpaMemory]:
    """Turn the means over the two windows into a pod count between the minimum and the maximum scale."""
    pods = ready.clamp_min(1).double()
    floor, ceiling = (pods / settings.max_down_rate).floor(), (pods * settings.max_up_rate).ceil()
    raw_stable, raw_panic = (stable / settings.target).ceil(), (panic / settings.target).ceil()
    stable_pods, panic_pods = (
        torch.maximum(raw.clamp(floor, ceiling), settings.activation_scale * (raw > 0))
        for raw in (raw_stable, raw_panic)
    )

    panic_at = torch.where(raw_panic / pods >= settings.panic_threshold, now, memory.panic_at)
    in_panic = now - panic_at <= settings.window_s + EPSILON_S
    peak = torch.maximum(memory.panic_peak, torch.maximum(stable_pods, panic_pods)) * in_panic
    highest = push(memory.highest, torch.where(in_panic, peak, stable_pods).clamp_max(UNLIMITED).int(), torch.maximum)
    wanted = read(highest, settings.down_delay).clamp(settings.min_scale, settings.max_scale)
    return wanted, KpaMemory(memory.sums, highest, panic_at, peak, memory.active_since, memory.inactive_since)


def _scale_to_zero(
    settings: KpaBatch, memory: KpaMemory, now: Tensor, requested: Tensor, ready: Tensor, wanted: Tensor
) -> tuple[Tensor, KpaMemory]:
    is_wanted, was_inactive = wanted > 0, memory.inactive_since < math.inf
    active_since = torch.where(is_wanted & (was_inactive | (requested == 0)), now, memory.active_since)
    active_for = now - active_since + EPSILON_S
    first_pod_starts = (requested > 0) & (ready == 0) & (active_for < PROGRESS_DEADLINE_S)
    is_inactive = ~is_wanted & settings.may_reach_zero & ~first_pod_starts & (active_for >= settings.window_s)
    inactive_since = torch.where(is_inactive, torch.minimum(memory.inactive_since, now), math.inf)
    has_waited = now - inactive_since + EPSILON_S >= settings.zero_delay_s
    goes_to_zero = settings.may_reach_zero & ((requested == 0) | has_waited)
    result = torch.where(is_wanted, wanted, torch.where(first_pod_starts, requested, (~goes_to_zero).int()))
    return result, KpaMemory(*memory[:-2], active_since, inactive_since)


def signal_of(settings: KpaSettings) -> str:
    return "arrival_rate" if settings.metric == "rps" else "concurrency"


def per_pod_target(settings: KpaSettings) -> float:
    assert settings.target is not None
    cap = settings.container_concurrency if settings.metric == "concurrency" else 0
    return max(0.01, min(settings.target, cap or math.inf) * settings.target_utilization_percentage / 100)


def build(batch: BatchedSettings[KpaSettings], spec: EnvSpec) -> RulePolicy:
    def down_delay(each: KpaSettings) -> int:
        return max(0, math.ceil(each.scale_down_delay / Kpa.tick_s(spec.model.step_s)) - 1)

    def panic_window_s(each: KpaSettings) -> int:
        return max(1, math.floor(each.window * each.panic_window_percentage / 100 + 0.5))

    settings = KpaBatch(
        min_scale=batch.tensor(lambda each: each.min_scale, torch.int32),
        max_scale=batch.tensor(lambda each: each.max_scale or UNLIMITED, torch.int32),
        signal=batch.choice(signal_of),
        target=batch.tensor(per_pod_target),
        window_s=batch.tensor(lambda each: each.window),
        panic_window_s=batch.tensor(panic_window_s),
        panic_threshold=batch.tensor(lambda each: each.panic_threshold_percentage / 100),
        max_up_rate=batch.tensor(lambda each: each.max_scale_up_rate),
        max_down_rate=batch.tensor(lambda each: each.max_scale_down_rate),
        activation_scale=batch.tensor(lambda each: each.activation_scale if each.activation_scale > 1 else 0),
        down_delay=batch.tensor(down_delay, torch.int64),
        may_reach_zero=batch.tensor(lambda each: each.enable_scale_to_zero, torch.bool),
        zero_delay_s=batch.tensor(
            lambda each: max(each.scale_to_zero_grace_period, each.scale_to_zero_pod_retention_period)
        ),
        step_s=batch.divisor(spec.model.step_s),
        million=batch.divisor(1e6),
    )
    signal_rows = batch.largest(lambda each: max(1, max(each.window, panic_window_s(each)) / spec.model.step_s)) + 1
    return RulePolicy(
        Kpa(spec.model.step_s, spec.model.service.slots, signal_rows, batch.largest(down_delay) + 1), settings
    )
