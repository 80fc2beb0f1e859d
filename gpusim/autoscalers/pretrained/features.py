"""What the pretrained policy knows, remembers and sees. Loads are in replicas, and times are in steps.

A *lead* is the time from a change in the load until a replica that answers it is ready.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.gauge import delay_steps
from gpusim.autoscalers.pretrained.ranges import wait_prices
from gpusim.runtime.trees import map_tensors
from gpusim.sim.params import HOUR_S
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec

FEATURES = 54
FLOOR = 0.25  # This many replicas are added to a load before its logarithm is taken.
RECORD_HOURS = (4.0, 96.0)  # The two records of the load's past have these time constants.
AVERAGE_LEADS = (1 / 16, 1 / 5, 1 / 2, 2.0, 8.0)
SLOPE_GAINS = (2.0, 6.0, 4.0, 3.0, 2.0)  # They bring the gaps between successive averages to order 1.
DAY_SLOTS = 48  # The daily pattern has a peak for each half hour, which fades by two fifths in a day.
PRIOR_REQUESTS = 2.0  # The stated duration counts for this many requests a step, against the measured one.
LARGEST_SHARE = 10.0  # A relative rise counts as this much at most.
TINY = 1e-9  # It keeps the averages of an idle fleet out of the slow denormal range.


class Facts(NamedTuple):
    """What the user states about the fleet, as numbers or as float32 tensors."""

    slots: Any
    duration: Any
    lead: Any
    hour: Any  # the steps in an hour
    wait_price: Any  # the price of one waiting request, over that of a replica
    is_random: Any  # Each of the last four is 1 under that routing. None is under `least_busy`.
    is_round_robin: Any
    is_two_choices: Any
    is_shared: Any

    @classmethod
    def of(cls, spec: EnvSpec) -> "Facts":
        numbers, step_s = spec.nominal, spec.model.step_s
        delays = math.ceil(numbers.cold_start or 0) + math.ceil(numbers.metric_delay or 0) + delay_steps(step_s)
        lowest, highest = wait_prices(spec)  # The network would not know what to make of a price beyond these.
        return cls(
            spec.model.service.slots,
            numbers.job_work,
            delays + 1,
            HOUR_S / step_s,
            min(max(numbers.wait_penalty / max(numbers.gpu_price, 1e-300), lowest), highest),
            *(float(spec.routing == each) for each in ("random", "round_robin", "two_choices", "shared")),
        )


class Record(NamedTuple):
    """Moving means of powers, which show how heavy the tails of the load have been. Each tensor is float32 [*B]."""

    levels: tuple[Tensor, ...]  # the load, to the powers 1 and 4
    rises: tuple[Tensor, ...]  # its rise over the last leads, to the powers 2 and 4
    surges: tuple[Tensor, ...]  # that rise as a share of the load before it, to the powers 2 and 4
    records: tuple[Tensor, ...]  # the share by which the load passed its peak of the last hour, likewise
    surprises: tuple[Tensor, ...]  # the share by which it passed both its recent peak and the daily pattern, likewise
    misses: Tensor  # the square of the share by which it stayed below the daily pattern
    reached: Tensor  # the load times the fourth power of the rise, which shows where the large rises ended
    jumps: Tensor  # the fourth power of the load's relative rise within a fraction of a lead


class Memory(NamedTuple):
    """Moving averages and fading peaks of the measurements. Each tensor is float32 [*B]."""

    age: Tensor  # the steps seen so far, up to the longest time constant
    arrivals: Tensor  # With `busy`, it gives the mean duration by Little's law.
    busy: Tensor
    loads: tuple[Tensor, ...]  # the latest load, and ever slower averages of it
    peaks: tuple[Tensor, ...]  # ever more lasting peaks of the load
    day: Tensor  # [DAY_SLOTS, *B] the daily pattern
    ahead: tuple[Tensor, ...]  # the pattern a lead from now, and half a slot later
    usual: Tensor  # the pattern as it stood for the last half hour, before today's load joined it
    ceilings: tuple[Tensor, ...]  # A lead ago, these were the second peak, and the higher of the first and the pattern.
    noise: Tensor  # the variance of one step's load, over its mean
    unrest: Tensor  # the recent mean square of the load's relative change
    waits: tuple[Tensor, ...]  # the latest price of the waiting over that of the load, and two averages of it
    records: tuple[Record, ...]  # one for each of `RECORD_HOURS`

    @property
    def level(self) -> Tensor:
        """Return the load that the policy's sizes are relative to."""
        return self.loads[2]

    @property
    def sustained(self) -> Tensor:
        """Return the load that is there now, and has been for two leads."""
        return self.loads[1].minimum(self.loads[4])


def first_memory(facts: Facts, obs: Observation) -> Memory:
    load = obs["incoming_jobs"].float() * (facts.duration / facts.slots)
    zero = torch.zeros_like(load)
    pair = zero, zero
    return Memory(
        *(zero, zero, zero),
        loads=(load,) * (len(AVERAGE_LEADS) + 1),
        peaks=(load,) * 3,
        day=zero.expand(DAY_SLOTS, *zero.shape),
        ahead=(zero, zero),
        usual=zero,
        ceilings=(load, load),
        noise=zero,
        unrest=zero,
        waits=(zero,) * 3,
        records=(Record(pair, pair, pair, pair, pair, zero, zero, zero),) * len(RECORD_HOURS),
    )


def remember(facts: Facts, old: Memory, obs: Observation, clock: Tensor) -> Memory:
    """Take in one step. `clock` counts steps from any fixed moment."""
    lead, age = facts.lead, (old.age + 1).clamp_max(RECORD_HOURS[-1] * facts.hour)
    per_age = 1 / age

    def average(mean: Any, value: Any, steps: Tensor) -> Any:
        """Move a tree of means. A young one is the plain mean of all that it has seen."""
        rate = per_age.clamp_min(1 / (1 + steps))
        return map_tensors(lambda before, now: before + (now - before) * rate, mean, value)

    def peak(highest: Tensor, value: Tensor, steps: Tensor) -> Tensor:
        return value + (highest - value).clamp_min(TINY) * (steps / (1 + steps))

    jobs = obs["incoming_jobs"].float() + TINY
    arrivals, busy = average((old.arrivals, old.busy), (jobs, obs["busy_slots"].float() + TINY), 16 * lead)
    prior = PRIOR_REQUESTS + arrivals * (lead * per_age)  # A few samples of a gauge say little.
    load = jobs * ((busy + prior * facts.duration) / ((arrivals + prior) * facts.slots))
    spans = zip(old.loads[1:], AVERAGE_LEADS, strict=True)
    _, fast, level, medium, slow, _ = loads = (load, *(average(mean, load, leads * lead) for mean, leads in spans))
    per_level, rise = 1 / (level + FLOOR), level - slow
    peaks = peak(old.peaks[0], fast, 4 * lead), *map(peak, old.peaks[1:], (level, level), (facts.hour, 24 * facts.hour))
    slot = facts.hour * (24 / DAY_SLOTS)
    now, *later = (
        (((clock.double() + steps) / slot).floor().int() % DAY_SLOTS).long().expand_as(level)[None]
        for steps in (0, lead, lead + slot / 2)
    )
    day = old.day.scatter(0, now, peak(old.day.gather(0, now)[0], level, 2 * slot)[None])
    ahead = tuple(day.gather(0, each)[0] for each in later)
    surges, records, surprises = (
        _powers((level - each) / (each + FLOOR), LARGEST_SHARE) for each in (slow, *old.ceilings)
    )
    record = Record(
        (level, _powers(level)[1]),
        rises := _powers(rise),
        surges,
        records,
        surprises,
        _powers((old.usual - peaks[1]) / (old.usual + FLOOR))[0],
        level * rises[1],
        _powers((fast - medium) / (medium + FLOOR), LARGEST_SHARE)[1],
    )
    waiting = (obs["waiting_slots"].float() * facts.wait_price * per_level).clamp(TINY, 30)
    return Memory(
        age,
        arrivals,
        busy,
        loads,
        peaks,
        day,
        ahead,
        average(old.usual, ahead[1], slot),
        average(old.ceilings, (peaks[1], peaks[0].maximum(ahead[1])), lead),
        average(old.noise, (load - old.loads[0]).square() * (0.5 * per_level) + TINY, 4 * lead),
        average(old.unrest, (rise / (level + slow + FLOOR)).square() + TINY, 8 * lead),
        (waiting, average(old.waits[1], waiting, 2 * lead), average(old.waits[2], waiting, 32 * lead)),
        tuple(average(each, record, hours * facts.hour) for each, hours in zip(old.records, RECORD_HOURS, strict=True)),
    )


def features(facts: Facts, memory: Memory, obs: Observation, size: Tensor) -> Tensor:
    """Return the network's inputs [F, *B]. They are logarithms of ratios, and so are free of scale.

    `size` is the policy's own last size. The real fleet's would mislead it in shadow mode, or undo its headroom.
    """
    logs, level, per_level = [_log(each + FLOOR) for each in memory.loads], memory.level, 1 / (memory.level + FLOOR)

    def against_level(replicas: Tensor) -> Tensor:
        return 2 * ((replicas - level) * per_level).log1p()

    def spread(share: Tensor) -> Tensor:
        return 1.5 * (20 * share).log1p() - 1.5

    backlog = obs["waiting_slots"].float() * (facts.duration / (facts.slots * facts.lead)) * per_level
    shortage_price = facts.wait_price * facts.slots / facts.duration * (facts.lead / 16).square()
    stated = (facts.slots / 16, facts.duration * 4, facts.lead / 16, shortage_price / 10)
    columns = [
        *(gain * (faster - slower) for gain, faster, slower in zip(SLOPE_GAINS, logs, logs[1:], strict=False)),
        *map(against_level, (*memory.peaks, *memory.ahead, memory.usual, size)),
        spread((memory.noise * per_level).sqrt()),
        spread(2 * memory.unrest.sqrt()),
        (10 * backlog).log1p(),
        *(0.5 * (30 * each).log1p() for each in memory.waits),
        0.5 * logs[2] - 1,
        0.5 * _log(memory.age / (24 * facts.hour)),
        *(0.7 * _log(each) for each in stated),
        *(facts.is_random, facts.is_round_robin, facts.is_two_choices, facts.is_shared),
    ]
    for record in memory.records:
        columns += map(against_level, (record.levels[0], _fourth_root(record.levels[1]), _spike_level(record)))
        shares = (*(each * per_level for each in _roots(record.rises)), *_roots(record.surges), *_roots(record.records))
        columns += map(spread, (*shares, *_roots(record.surprises), record.misses.sqrt(), _fourth_root(record.jumps)))
    return torch.stack([each.expand_as(level) for each in columns])


def _spike_level(record: Record) -> Tensor:
    """Return the load that the largest rises have reached."""
    return record.reached / record.rises[1]


def _powers(value: Tensor, most: float | None = None) -> tuple[Tensor, Tensor]:
    square = value.clamp(1e-4, most).square()
    return square, square * square


def _roots(powers: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    return powers[0].sqrt(), _fourth_root(powers[1])


def _fourth_root(value: Tensor) -> Tensor:
    return value.sqrt().sqrt()


def _log(value: Tensor) -> Tensor:
    return (value - 1).log1p()  # A kernel has only this logarithm.
