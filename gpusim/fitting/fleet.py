"""Fit the duration, slots, cold start and metric delay under which the simulation follows a history."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpusim.common.progress import Advance
from gpusim.evaluation.problem import Problem
from gpusim.fitting.simulation import Fleets, Simulation
from gpusim.policy.rule import RulePolicy
from gpusim.settings.env import MAX_COLD_START_STEPS, MAX_DELAY_STEPS
from gpusim.settings.platform import SERVING

BLOCKS = 48  # The history is cut into this many blocks, whose errors are taken as independent.
# These differences in the loss decide whatever the blocks say. They are about 2% and 28% more squared error.
TOO_CLOSE, CLEARLY_WORSE = 0.02, 0.25
NOISE_FLOOR = 0.02  # Squared errors count as at least this, so that one perfect match cannot outweigh the rest.
LONGEST_COLD_START_S = 900.0  # The search goes up to this, or to three times the given cold start.
LONGEST_DELAY_S = 120.0  # The search goes up to this, or to twice the given metric delay.
FREE, GUIDED = 0, 1  # A `Simulation` makes these two runs.
ROUNDS = 6
WIDEST_RATIO = 1.5  # Values that fit and differ by more than this factor do not identify a setting.
AT_ONCE = 2**22  # One run holds at most this many rows times candidates.


class Point(NamedTuple):
    duration: float  # a factor on the given duration
    slots: int
    cold_start: int  # steps
    metric_delay: int  # steps


class Observed(NamedTuple):
    """The history on the simulation's steps."""

    steps: range  # the steps of the timeline that the history covers
    rows: np.ndarray  # [samples] the step of each, counted from the first
    series: dict[str, np.ndarray]  # [samples] as in `History`
    counts_ready: bool


class Fit(NamedTuple):
    best: Point
    plausible: list[Point]  # These fit no worse, as far as the history can tell.
    counts_ready: bool  # The history's replicas are the ready ones, and leave out those that start.
    searched: dict[str, tuple[float, float]]  # the extremes that were tried for each field of `Point`
    loss: float  # that of the best point


def fit(problem: Problem, policy: RulePolicy, observed: Observed, advance: Advance) -> Fit:
    """Fit the fleet. The slots and the metric delay are changed only if the history rules the given ones out."""
    env, can_scale = problem.spec.env, problem.spec.model.service.scales_capacity
    given = Point(1.0, env.slots_per_gpu, env.cold_start_steps, env.metric_delay_steps)
    longest, latest = _longest(given, env.step_s)
    cold_starts = _whole(np.append(np.linspace(0, longest**0.5, 14) ** 2, given.cold_start))
    delays = _whole(np.append(np.linspace(0, latest, 13) if env.kind in SERVING else [], given.metric_delay))
    search = _Search(problem, policy, observed, given, longest, delays[-1])

    def durations(around: float, spread: float, count: int) -> Iterable[float]:
        return around * np.geomspace(1 / spread, spread, count) if can_scale else [1.0]

    def descend(slots: int, delay: int) -> Point:
        """Look far along both axes and close by, since the loss has narrow valleys where the load jumps."""
        for _ in range(ROUNDS):
            best = search.best(slots, delay)
            near = _whole(np.arange(best.cold_start - 8, best.cold_start + 9).clip(0, longest))
            search.add(itertools.product(durations(best.duration, 1.04, 3), [slots], {*near, *cold_starts}, [delay]))
            duration, _, cold_start, _ = search.best(slots, delay)
            far_and_near = [*durations(duration, 4, 41), *durations(duration, 1.06, 13)]
            search.add(itertools.product(far_and_near, [slots], [cold_start], [delay]))
            advance(0.25)
            if search.best(slots, delay) == best:
                break
        return search.best(slots, delay)

    def with_best_delay(point: Point) -> Point:
        """Try each delay with the same cold start, and with one that leaves the sum of the two as it is."""
        for _ in range(ROUNDS * (len(delays) > 1)):
            duration, slots, cold_start, own = point
            pairs = [(min(max(0, cold_start + by), longest), delay) for delay in delays for by in (0, own - delay)]
            search.add((each, slots, *pair) for each in durations(duration, 1.04, 3) for pair in pairs)
            if (best := search.best(slots)) == point or search.allows(slots, given.metric_delay):
                break
            point = descend(slots, best.metric_delay)
        return search.best(point.slots, given.metric_delay) if search.allows(point.slots, given.metric_delay) else point

    first_starts = [given.cold_start, *cold_starts[3::3]]
    search.add(itertools.product(durations(1, 16, 41), [given.slots], first_starts, [given.metric_delay]))
    search.centre_on(search.best())
    chosen = with_best_delay(descend(given.slots, given.metric_delay))
    for _ in range(ROUNDS * problem.spec.model.service.has_adjustable_slots):
        duration, own, *delayed = best = search.best()
        options = _whole(np.append(own * np.geomspace(1 / 3, 3, 15), [own - 1, own + 1, given.slots]), least=1)
        search.add((each, slots, *delayed) for each in durations(duration, 1.1, 5) for slots in options)
        search.add((duration * each / own, each, *delayed) for each in options)  # These keep the capacity.
        if search.best() == best or any(point.slots == given.slots for point in search.plausible()):
            break
        chosen = with_best_delay(descend(search.best().slots, search.best().metric_delay))
    allowed = {point.slots for point in search.plausible()}
    if given.slots not in allowed and max(allowed) > WIDEST_RATIO * min(allowed):  # The least change is the safest.
        chosen = search.best(min(allowed, key=lambda slots: abs(slots - given.slots)))
    searched = {
        name: (min(values), max(values))
        for name, values in zip(Point._fields, zip(*search.points, strict=True), strict=True)
    }
    best, counts_ready = search.best(chosen.slots, chosen.metric_delay), search.counts_ready()
    return Fit(best, search.plausible(), counts_ready, searched, _loss(search.points[best][int(counts_ready)]))


def rough_loss(problem: Problem, policy: RulePolicy, observed: Observed) -> float:
    """Return the loss after a coarse search of the duration and the cold start alone."""
    env, can_scale = problem.spec.env, problem.spec.model.service.scales_capacity
    given = Point(1.0, env.slots_per_gpu, env.cold_start_steps, env.metric_delay_steps)
    longest, latest = _longest(given, env.step_s)
    search = _Search(problem, policy, observed, given, longest, latest)
    for spread in (16, 1.3):
        best, factors = search.best(), np.geomspace(1 / spread, spread, 16 * can_scale)
        search.add(best._replace(duration=best.duration * each) for each in factors)
        best = search.best()
        search.add(best._replace(cold_start=each) for each in _whole(np.linspace(0, longest**0.5, 14) ** 2))
    return _loss(search.points[search.best()][int(search.counts_ready())])


def _longest(given: Point, step_s: float) -> tuple[int, int]:
    """Return the longest cold start and metric delay that are searched, in steps."""
    start = min(MAX_COLD_START_STEPS, max(3 * given.cold_start, round(LONGEST_COLD_START_S / step_s), 8))
    return start, min(MAX_DELAY_STEPS, max(2 * given.metric_delay, round(LONGEST_DELAY_S / step_s), 2))


class _Search:
    """A search holds every simulated point, with its mean squared errors [reading of replicas, series, block]."""

    def __init__(
        self, problem: Problem, policy: RulePolicy, observed: Observed, given: Point, longest: int, latest: int
    ) -> None:
        """Prepare for cold starts of up to `longest` steps, and metric delays of up to `latest`."""
        self.problem, self.policy, self.observed, self.given = problem, policy, observed, given
        env = problem.spec.env
        self._room = {"cold_start_s": longest * env.step_s, "metric_delay_s": latest * env.step_s, "gauges": env.gauges}
        self.centre_on(given)

    def centre_on(self, point: Point) -> None:
        """Start again. A fleet's `slowdown` is exact only near 1, as it leaves out how work spreads over time."""
        settings, observed, duration = self.problem.settings, self.observed, point.duration
        problem = self.problem.variant(
            env=self._room,
            workload={"duration_scale": settings.workload.duration_scale * duration},
        )
        self._simulation = Simulation(problem, self.policy, observed.steps, observed.rows, observed.series["replicas"])
        self._centre, self.points = duration, dict[Point, np.ndarray]()
        self.add([point])

    def add(self, points: Iterable[Sequence[float]]) -> None:
        new = sorted(
            {Point(round(float(duration), 4), *map(int, rest)) for duration, *rest in points} - self.points.keys()
        )
        size = max(16, AT_ONCE // len(self.observed.rows))
        for first in range(0, len(new), size):
            batch = new[first : first + size]
            # A short batch is padded, so that one kernel serves all.
            durations, slots, *delays = np.resize(np.array(batch), (max(16, len(batch)), len(Point._fields))).T
            fleets = Fleets(durations / self._centre, slots / self.given.slots, *delays)
            self.points |= zip(batch, self._errors(fleets), strict=False)

    def best(self, slots: int | None = None, delay: int | None = None) -> Point:
        """Return the point that fits best. Of equals, it is the nearest to the settings."""
        given, reading = self.given, int(self.counts_ready())

        def key(point: Point) -> tuple[float, ...]:
            distance = abs(point.slots - given.slots), abs(point.metric_delay - given.metric_delay)
            loss = round(_loss(self.points[point][reading]), 9)
            return loss, *distance, abs(np.log(point.duration)), abs(point.cold_start - given.cold_start)

        points = (each for each in self.points if slots in (None, each.slots) and delay in (None, each.metric_delay))
        return min(points, key=key)

    def allows(self, slots: int, delay: int) -> bool:
        return any((point.slots, point.metric_delay) == (slots, delay) for point in self.plausible())

    def counts_ready(self) -> bool:
        requested, ready = (min(_loss(errors[reading, :1]) for errors in self.points.values()) for reading in (0, 1))
        return self.observed.counts_ready or ready < requested - 5 * TOO_CLOSE

    def plausible(self) -> list[Point]:
        """Return the points that do not lose to the best by two standard errors, block by block."""
        reading = int(self.counts_ready())
        best = self.points[self.best()][reading]
        # Luck moves a scaling as a whole, so replicas alone give no more evidence than one block for each size held.
        sizes_held = 1 + np.count_nonzero(np.diff(self.observed.series["replicas"]))
        independent = min(best.shape[1], sizes_held if len(self.observed.series) == 1 else BLOCKS)
        clearly_worse = CLEARLY_WORSE * best.shape[1] / independent

        def is_plausible(errors: np.ndarray) -> bool:
            by_block = np.log((errors[0] + NOISE_FLOOR) / (best[0] + NOISE_FLOOR))
            by_block += ((errors - best) / (best.mean(1, keepdims=True) + NOISE_FLOOR))[1:].sum(0)
            is_within_noise = by_block.mean() <= 2 * by_block.std() / np.sqrt(independent)
            worse = _loss(errors) - _loss(best)
            return bool(worse <= TOO_CLOSE or (is_within_noise and worse <= clearly_worse))

        return [point for point, errors in self.points.items() if is_plausible(errors[reading])]

    def _errors(self, fleets: Fleets) -> np.ndarray:
        """Return mean squared errors [candidates, 2, series, blocks]."""
        rows, series = self.observed.rows, self.observed.series
        trajectory = self._simulation.run(fleets, kept := np.unique([rows, (rows - 1).clip(0)]))
        now, before = np.searchsorted(kept, rows), np.searchsorted(kept, (rows - 1).clip(0))
        starts = np.unique(np.linspace(0, len(rows), BLOCKS, endpoint=False).astype(int))

        def by_block(simulated: np.ndarray, real: np.ndarray) -> np.ndarray:
            squares = np.nan_to_num((simulated - real[:, None].astype(np.float32)) ** 2)
            return np.add.reduceat(squares, starts, dtype=float).T * (len(starts) / len(rows))

        def of_reading(replicas: np.ndarray, run: int) -> list[np.ndarray]:
            """Return each series' errors. A sample shows a step's replicas, and the queue of the step before."""
            errors = [by_block(replicas[now, :, each], series["replicas"]) for each in (FREE, run)]
            if "queue" in series:
                errors.append(by_block(trajectory.queue[before, :, run], np.sqrt(series["queue"])))
            if "latency" in series:  # At any percentile, the latency above its usual low is waiting.
                waits = (series["latency"] - np.nanquantile(series["latency"], 0.1)).clip(0)
                errors.append(by_block(trajectory.wait[before, :, run], np.log1p(waits)))
            return errors

        # Ready replicas lag by the unknown cold start, and so cannot guide a run.
        return np.moveaxis(
            np.array([of_reading(trajectory.requested, GUIDED), of_reading(trajectory.ready, FREE)]), 2, 0
        )


def _loss(errors: np.ndarray) -> float:
    """Return the negative log-likelihood of `errors` [series, blocks], taken as normal with unknown variances.

    In the first, the free run, each block has its own, or one pile-up that luck decided would outweigh all the rest.
    """
    return float(np.log(errors[0] + NOISE_FLOOR).mean() + np.log(errors[1:].mean(1) + NOISE_FLOOR).sum())


def _whole(values: np.ndarray, least: int = 0) -> list[int]:
    return np.unique(values.round().clip(least)).astype(int).tolist()
