"""What tuning may change in each autoscaler, as a map from a point of the unit cube to settings.

The signal, the upper limit on replicas and cluster-wide flags stay as the user has them.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from gpusim.autoscalers.catalogue import limits, target_at
from gpusim.settings import rules
from gpusim.settings.rules import Behavior, Metric, RuleSettings, ScalingPolicy, ScalingRules
from gpusim.sim.params import Params

T = TypeVar("T")
DIMENSIONS = 10


class _Point:
    """Hands out its coordinates one setting at a time. Values are round, so that they survive a manifest."""

    def __init__(self, coordinates: Iterable[float], params: Params, peak_gpus: int) -> None:
        self._next, self.params, self.peak_gpus = iter(coordinates).__next__, params, peak_gpus

    def linear(self, low: float, high: float) -> float:
        return round(low + (high - low) * self._next(), 2)

    def logarithmic(self, low: float, high: float, digits: int = 2) -> float:
        return float(f"{low * (high / low) ** self._next():.{digits}g}")

    def among(self, options: Sequence[T]) -> T:
        return options[min(int(self._next() * len(options)), len(options) - 1)]

    def floor(self, least: int, most: int) -> int:
        """A third of the points keep the lowest floor. The rest reach up to a fleet that never needs to scale."""
        return least + round(max(0.0, 1.5 * self._next() - 0.5) * max(0, min(most, self.peak_gpus) - least))

    def target(self, signal: str) -> float:
        low, high = (
            (0.02, 20.0) if signal == "waiting" else (0.15, 1.0 if signal in ("running", "utilisation") else 1.6)
        )
        return target_at(self.logarithmic(low, high, 3), signal, self.params)


def settings_at(base: RuleSettings, coordinates: Iterable[float], params: Params, peak_gpus: int) -> RuleSettings:
    point = _Point(coordinates, params, peak_gpus)
    floor = point.floor(max(params.supply.min_gpus, isinstance(base, rules.HpaSettings)), limits(base, params)[1])
    changes: dict[str, Any]
    match base:
        case rules.HpaSettings():
            changes = {"min_replicas": floor, **_kubernetes(point, base.metric)}
        case rules.KedaSettings():
            changes = {"min_replica_count": floor, **_kubernetes(point, base.metric)}
            changes |= {
                "polling_interval": point.among((15, 30)),
                "cooldown_period": point.among((30, 60, 300, 900, 1800)),
            }
        case rules.KpaSettings():
            changes = {
                "min_scale": floor,
                "target": point.target("arrival_rate" if base.metric == "rps" else "concurrency"),
                "target_utilization_percentage": 100,
                "window": round(point.logarithmic(15, 600)),
                "panic_window_percentage": round(point.logarithmic(5, 100)),
                "panic_threshold_percentage": round(point.logarithmic(110, 1000)),
                "scale_down_delay": point.among((0, 30, 60, 120, 180, 300, 600)),
            }
        case rules.RayServeSettings():
            changes = {
                "min_replicas": floor,
                "target_ongoing_requests": point.target("concurrency"),
                "upscale_delay_s": point.among((0, 15, 30, 60)),
                "downscale_delay_s": point.among((0, 30, 60, 120, 300, 600, 1200)),
                "look_back_period_s": point.among((15, 30, 60, 120, 300)),
                "upscaling_factor": point.logarithmic(0.02, 1.5),
                "downscaling_factor": point.logarithmic(0.05, 1.0),
            }
        case _:
            changes = {
                "min_gpus": floor,
                "smoothing_s": point.logarithmic(5, 600),
                "trend_s": point.logarithmic(120, 7200),
                "trend_share": point.linear(0, 1),
                "headroom": round(point.logarithmic(0.1, 2.0, 3) - 0.15, 3),
                "spare_gpus": round(point.logarithmic(0.5, 2 + peak_gpus / 4) - 0.5, 2),
                "backlog_s": point.logarithmic(30, 20_000),
                "release_s": point.logarithmic(15, 3600),
            }
    return dataclasses.replace(base, **changes)


def _kubernetes(point: _Point, metric: Metric) -> dict[str, Any]:
    def percent(low: float, high: float) -> ScalingPolicy:
        return ScalingPolicy(type="Percent", value=round(point.logarithmic(low, high)), period_seconds=60)

    target = point.target(metric.signal)
    pods = ScalingPolicy(type="Pods", value=round(point.logarithmic(1, 4 + point.peak_gpus / 2)), period_seconds=60)
    up = ScalingRules(stabilization_window_seconds=point.among((0, 0, 30, 60)), policies=(pods, percent(2, 400)))
    down = ScalingRules(
        stabilization_window_seconds=point.among((0, 30, 60, 120, 180, 300, 600)), policies=(percent(1, 100),)
    )
    return {"metric": dataclasses.replace(metric, target=target), "behavior": Behavior(scale_up=up, scale_down=down)}
