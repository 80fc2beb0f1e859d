"""What the pretrained policy knows, remembers and sees. Loads are in replicas, and times are in steps.

A *lead* is the time from a change in the load until a replica that answers it is ready.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.gauge import delay_steps
from gpusim.sim.params import HOUR_S
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec

FLOOR = 0.25  # This many replicas are added to a load before its logarithm is taken.
LONG_HOURS = 8.0  # The memory's longest time constant is this long.
AVERAGE_LEADS = (1 / 16, 1 / 5, 1 / 2, 2.0, 8.0)
SLOPE_GAINS = (2.0, 6.0, 4.0, 3.0, 2.0, 1.5)  # They bring the gaps between successive averages to order 1.
PRIOR_REQUESTS = 2.0  # The stated duration counts for this many requests a step, against the measured one.
TINY = 1e-9  # It keeps the averages of an idle fleet out of the slow denormal range.


class Facts(NamedTuple):
    """What the user states about the fleet, as numbers or as float32 tensors."""

    slots: Any
    duration: Any
    lead: Any
    long: Any  # the steps in `LONG_HOURS`
    wait_price: Any  # the price of one waiting request, over that of a replica
    is_random: Any  # Each of the last four is 1 under that routing. None is under `least_busy`.
    is_round_robin: Any
    is_two_choices: Any
    is_shared: Any

    @classmethod
    def of(cls, spec: EnvSpec) -> "Facts":
        numbers, step_s = spec.nominal, spec.model.step_s
        delays = math.ceil(numbers.cold_start or 0) + math.ceil(numbers.metric_delay or 0) + delay_steps(step_s)
        return cls(
            spec.model.service.slots,
            numbers.job_work,
            delays + 1,
            LONG_HOURS * HOUR_S / step_s,
            numbers.wait_penalty / max(numbers.gpu_price, 1e-300),
            *(float(spec.routing == each) for each in ("random", "round_robin", "two_choices", "shared")),
        )


class Memory(NamedTuple):
    """Moving averages and fading peaks of the measurements. Each tensor is float32 [*B]."""

    age: Tensor  # the steps seen so far, up to `Facts.long`
    arrivals: Tensor  # With `busy`, it gives the mean duration by Little's law.
    busy: Tensor
    loads: tuple[Tensor, ...]  # the latest load, and ever slower averages of it
    peaks: tuple[Tensor, ...]  # ever more lasting peaks of the load
    noise: Tensor  # the variance of one step's load, over its mean
    surges: tuple[Tensor, ...]  # the mean squares, recent and lasting, of the load's relative rise over two leads
    steepest: tuple[Tensor, ...]  # the lasting peaks of its relative rise within a few steps, and over two leads
    growth: Tensor  # the lasting mean square of its rise over two leads, in replicas
    waits: tuple[Tensor, ...]  # the latest price of the waiting over that of the load, and two averages of it

    @property
    def level(self) -> Tensor:
        """Return the load that the policy's sizes are relative to."""
        return self.loads[2]


def first_memory(facts: Facts, obs: Observation) -> Memory:
    load = obs["incoming_jobs"].float() * (facts.duration / facts.slots)
    zero = torch.zeros_like(load)
    loads = (load,) * (len(AVERAGE_LEADS) + 2)
    return Memory(zero, zero, zero, loads, (load,) * 3, zero, (zero,) * 2, (zero,) * 2, zero, (zero,) * 3)


def remember(facts: Facts, old: Memory, obs: Observation) -> Memory:
    lead, long = facts.lead, facts.long
    age = torch.minimum(old.age + 1, long)
    per_age = 1 / age

    def average(mean: Tensor, value: Tensor, steps: Tensor) -> Tensor:
        """A young average is the plain mean of all that it has seen."""
        return mean + (value - mean) * per_age.clamp_min(1 / (1 + steps))

    def peak(highest: Tensor, value: Tensor, steps: Tensor) -> Tensor:
        return value + (highest - value).clamp_min(TINY) * (steps / (1 + steps))

    jobs = obs["incoming_jobs"].float() + TINY
    arrivals = average(old.arrivals, jobs, 16 * lead)
    busy = average(old.busy, obs["busy_slots"].float() + TINY, 16 * lead)
    prior = PRIOR_REQUESTS + arrivals * (lead * per_age)  # A few samples of a gauge say little.
    load = jobs * ((busy + prior * facts.duration) / ((arrivals + prior) * facts.slots))
    spans = (*(each * lead for each in AVERAGE_LEADS), long)
    loads = (load, *(average(mean, load, steps) for mean, steps in zip(old.loads[1:], spans, strict=True)))
    _, fast, level, _, slow, *_ = loads
    per_level = 1 / (level + FLOOR)
    rise, jump = (level - slow).clamp_min(TINY), (fast - level).clamp_min(TINY) * per_level
    surge = rise * per_level
    waiting = (obs["waiting_slots"].float() * facts.wait_price * per_level).clamp(TINY, 30)
    return Memory(
        age,
        arrivals,
        busy,
        loads,
        (peak(old.peaks[0], fast, 4 * lead), peak(old.peaks[1], level, 24 * lead), peak(old.peaks[2], level, long)),
        average(old.noise, (load - old.loads[0]).square() * (0.5 * per_level) + TINY, 4 * lead),
        (average(old.surges[0], surge * surge, 8 * lead), average(old.surges[1], surge * surge, long)),
        (peak(old.steepest[0], jump, long), peak(old.steepest[1], surge, long)),
        average(old.growth, rise * rise, long),
        (waiting, average(old.waits[1], waiting, 2 * lead), average(old.waits[2], waiting, 32 * lead)),
    )


def features(facts: Facts, memory: Memory, obs: Observation) -> Tensor:
    """Return the network's inputs [F, *B], which are logarithms of ratios, and so are free of scale."""
    logs, level, per_level = [_log(each + FLOOR) for each in memory.loads], memory.level, 1 / (memory.level + FLOOR)
    backlog = obs["waiting_slots"].float() * (facts.duration / (facts.slots * facts.lead)) * per_level
    stated = (facts.slots / 16, facts.duration * 4, facts.lead / 16, facts.wait_price * facts.slots / 3)
    columns = [
        *(gain * (faster - slower) for gain, faster, slower in zip(SLOPE_GAINS, logs, logs[1:], strict=False)),
        *(2 * ((each - level) * per_level).log1p() for each in (*memory.peaks, obs["ready_gpus"].float())),
        (10 * (memory.noise * per_level).sqrt()).log1p(),
        *((30 * each.sqrt()).log1p() for each in memory.surges),
        *((10 * each).log1p() for each in memory.steepest),
        (30 * memory.growth.sqrt() * per_level).log1p(),
        (10 * backlog).log1p(),
        *(0.5 * (30 * each).log1p() for each in memory.waits),
        0.5 * logs[2] - 1,
        0.3 * _log(memory.age / facts.long),
        *(0.7 * _log(each) for each in stated),
        *(facts.is_random, facts.is_round_robin, facts.is_two_choices, facts.is_shared),
    ]
    return torch.stack([each.expand_as(level) for each in columns])


def _log(value: Tensor) -> Tensor:
    return (value - 1).log1p()  # A kernel has only this logarithm.
