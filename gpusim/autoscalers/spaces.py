"""A search space maps a point of the unit cube to settings. This module has the parts that all spaces share.

Tuning keeps the user's signal and cluster-wide flags. It also keeps their upper limit, except in Slurm.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import TypeVar

from gpusim.autoscalers.queries.metrics import OVERLOAD, expression_of, signals_in, steady_level
from gpusim.autoscalers.token_signals import TOKEN_SIGNALS, steady_token_signals
from gpusim.settings.rules import Metric
from gpusim.sim.spec import EnvSpec

T = TypeVar("T")
DIMENSIONS = 10
DEFAULT_UTILISATION = 0.7
MAX_TARGET_LOAD = 1.6  # requests for each of a replica's slots
BUSY_REQUESTS = 2.5
_SATURATING_SIGNALS = ("running", "utilisation", "kv_usage", "token_rate", "tpot_p95")  # They stop at a full replica.


def target_at(utilisation: float, signal: str, spec: EnvSpec) -> float:
    """Return the per-replica target that keeps this share of a replica's slots in use."""
    slots = spec.model.service.slots
    full = {"arrival_rate": slots / (spec.nominal.job_work * spec.model.step_s), "utilisation": 100}.get(signal, slots)
    target = utilisation * full
    if signal in TOKEN_SIGNALS:
        target = steady_token_signals(spec, target, 1)[signal]
    return _rounded_target(target)


def default_target(signal: str, spec: EnvSpec, factor: float = 1.0) -> float:
    """Return the target at which a replica serves 70% of its peak throughput. `factor` scales that load."""
    share = spec.model.service.share_of_slots(spec.nominal, DEFAULT_UTILISATION)
    return target_at(factor * (DEFAULT_UTILISATION if signal == "arrival_rate" else share), signal, spec)


def _rounded_target(target: float) -> float:
    """Round a target to three digits and to the whole thousandths in which Kubernetes counts."""
    return max(0.001, round(float(f"{target:.3g}"), 3))


@dataclasses.dataclass(frozen=True)
class Point:
    """Each method turns the next coordinate into a setting. The values are round, so that a manifest can hold them."""

    coordinates: Iterator[float]
    spec: EnvSpec
    peak_gpus: int  # the replicas of a fleet that never needs to scale
    upper_limit: int  # the most replicas that the base settings allow
    usable_share: float  # the share of a replica's slots that the base settings let it use

    def uniform(self, low: float, high: float) -> float:
        return round(low + (high - low) * next(self.coordinates), 2)

    def log_uniform(self, low: float, high: float, digits: int = 2) -> float:
        return float(f"{low * (high / low) ** next(self.coordinates):.{digits}g}")

    def choice(self, options: Sequence[T]) -> T:
        return options[min(int(next(self.coordinates) * len(options)), len(options) - 1)]

    def lower_limit(self, fewest: int = 0, most: int | None = None) -> int:
        """Return a minimum of replicas. A third of the points keep the lowest, and the rest reach up to the peak."""
        least = max(self.spec.model.supply.min_gpus, fewest)
        most = min(self.upper_limit if most is None else most, self.peak_gpus)
        return least + round(max(0.0, 1.5 * next(self.coordinates) - 0.5) * max(0, most - least))

    def target(self, signal: str) -> float:
        return target_at(self.log_uniform(*self._load_range(signal), 3) * self.usable_share, signal, self.spec)

    def with_targets(self, metrics: Sequence[Metric]) -> tuple[Metric, ...]:
        """Set each metric's target, in its own units, from one coordinate. A metric that ignores the load stays."""
        place, spec, tuned = next(self.coordinates), self.spec, []
        for metric in metrics:
            low, high = self._load_range(metric.signal)
            if "gpu_busy" in signals_in(expression_of(metric)):  # A few requests keep a GPU busy all the time.
                low, high = low / spec.model.service.slots, min(high, BUSY_REQUESTS / spec.model.service.slots)
            load = float(f"{low * (high / low) ** place:.3g}")
            target: float | None = target_at(load, metric.signal, spec)
            if not metric.is_plain or (metric.aggregate == "sum") == (metric.type == "Value"):
                replicas, waits = max(1, self.peak_gpus // 2), metric.signal == "waiting"
                level, least, most = (
                    steady_level(metric, each + waits, replicas, spec) for each in (load, low, OVERLOAD)
                )
                target = _rounded_target(level) if least < most else metric.target
            tuned.append(dataclasses.replace(metric, target=target))
        return tuple(tuned)

    def _load_range(self, signal: str) -> tuple[float, float]:
        """Return the range of a target, in requests for each of a replica's slots."""
        if signal == "waiting":
            return (0.001 if self.spec.model.service.slows_under_load else 0.02), 20.0
        return self.spec.model.service.lightest_target(
            self.spec.nominal
        ), 1.0 if signal in _SATURATING_SIGNALS else MAX_TARGET_LOAD
