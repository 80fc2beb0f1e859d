"""What tuning may change in each autoscaler, as a map from a point of the unit cube to settings.

The signal and cluster-wide flags stay as the user has them, and so does the upper limit, except in Slurm.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from gpusim.autoscalers.catalogue import limits, target_at, usable_share
from gpusim.autoscalers.queries.metrics import OVERLOAD, steady_level
from gpusim.autoscalers.token_signals import has_tokens
from gpusim.settings import rules
from gpusim.settings.rules import Behavior, Metric, RuleSettings, ScalingPolicy, ScalingRules
from gpusim.sim.params import Params

T = TypeVar("T")
DIMENSIONS = 10
IDLE_MINUTES = (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 240)
OVERFULL = 1.6  # requests for each of a replica's slots
_STOP_WHEN_FULL = ("running", "utilisation", "kv_usage", "token_rate", "tpot_p95")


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

    def target(self, signal: str, usable: float = 1.0) -> float:
        return target_at(self.logarithmic(*self._loads(signal), 3) * usable, signal, self.params)

    def retargeted(self, metrics: Sequence[Metric]) -> list[Metric]:
        """They share one coordinate. Targets are in each metric's units. One that ignores the load stays."""
        place, params, tuned = self._next(), self.params, []
        for metric in metrics:
            low, high = self._loads(metric.signal)
            load = float(f"{low * (high / low) ** place:.3g}")
            target: float | None = target_at(load, metric.signal, params)
            if not metric.is_plain or (metric.aggregate == "sum") == (metric.type == "Value"):
                replicas, waits = max(1, self.peak_gpus // 2), metric.signal == "waiting"
                level, least, most = (
                    steady_level(metric, each + waits, replicas, params) for each in (load, low, OVERLOAD)
                )
                target = max(0.001, round(float(f"{level:.3g}"), 3)) if least < most else metric.target
            tuned.append(dataclasses.replace(metric, target=target))
        return tuned

    def _loads(self, signal: str) -> tuple[float, float]:
        """The range of a target, as requests for each of a replica's slots."""
        lightest = self.params.service.lightest_target
        if signal == "waiting":
            return (0.001 if has_tokens(self.params.service) else 0.02), 20.0
        return lightest, 1.0 if signal in _STOP_WHEN_FULL else OVERFULL


def settings_at(base: RuleSettings, coordinates: Iterable[float], params: Params, peak_gpus: int) -> RuleSettings:
    point = _Point(coordinates, params, peak_gpus)
    if isinstance(base, rules.SlurmSettings):
        return _slurm(point, base)
    # KEDA's idle count must lie below its minimum.
    needs_one = isinstance(base, rules.HpaSettings) or getattr(base, "idle_replica_count", None) is not None
    floor = point.floor(max(params.supply.min_gpus, needs_one), limits(base, params)[1])
    changes: dict[str, Any]
    match base:
        case rules.HpaSettings():
            changes = {"min_replicas": floor, **_kubernetes(point, base)}
            changes["other_metrics"] = tuple(point.retargeted(base.other_metrics))
        case rules.KedaSettings():
            changes = {"min_replica_count": floor, **_kubernetes(point, base)}
            own_loop = {
                "polling_interval": point.among((15, 30)),
                "cooldown_period": point.among((30, 60, 300, 900, 1800)),
            }
            changes |= own_loop if floor == 0 or needs_one else {}  # they matter only to a fleet that can sleep
            changes["other_metrics"] = tuple(point.retargeted(base.other_metrics))
        case rules.KpaSettings():
            changes = {
                "min_scale": floor,
                "target": point.target(
                    "arrival_rate" if base.metric == "rps" else "concurrency", usable_share(base, params)
                ),
                "activation_scale": max(floor, base.activation_scale) if base.activation_scale > 1 else 1,
                "target_utilization_percentage": 100,
                "window": round(point.logarithmic(15, 600)),
                "panic_window_percentage": round(point.logarithmic(5, 100)),
                "panic_threshold_percentage": round(point.logarithmic(110, 1000)),
                "scale_down_delay": point.among((0, 30, 60, 120, 180, 300, 600)),
            }
        case rules.RayServeSettings():
            changes = {
                "min_replicas": floor,
                "target_ongoing_requests": point.target("concurrency", usable_share(base, params)),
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


def _slurm(point: _Point, base: rules.SlurmSettings) -> rules.SlurmSettings:
    """A third of the points keep the most nodes. Fewer make jobs wait for nodes that are up anyway."""
    assert base.max_nodes is not None
    each, share = point.params.supply.node.replicas, point.linear(0.2, 1.4)
    peak = min(base.max_nodes, -(-point.peak_gpus // each))
    most = base.max_nodes if share >= 1 else max(1, round(share * peak))
    least = min(most, -(-point.floor(point.params.supply.min_gpus, most * each) // each))
    idle_s = 60 * point.among(IDLE_MINUTES)
    return dataclasses.replace(base, suspend_time=idle_s, min_nodes=least, max_nodes=most, spare_nodes=0)


def _kubernetes(point: _Point, base: rules.HpaSettings | rules.KedaSettings) -> dict[str, Any]:
    def percent(low: float, high: float) -> ScalingPolicy:
        return ScalingPolicy(type="Percent", value=round(point.logarithmic(low, high)), period_seconds=60)

    (metric,), own = point.retargeted([base.metric]), base.behavior or Behavior()
    pods = ScalingPolicy(type="Pods", value=round(point.logarithmic(1, 4 + point.peak_gpus / 2)), period_seconds=60)
    up = ScalingRules(
        stabilization_window_seconds=point.among((0, 0, 30, 60)),
        policies=(pods, percent(2, 400)),
        tolerance=own.scale_up.tolerance,
    )
    down = ScalingRules(
        stabilization_window_seconds=point.among((0, 30, 60, 120, 180, 300, 600)),
        policies=(percent(1, 100),),
        tolerance=own.scale_down.tolerance,
    )
    return {"metric": metric, "behavior": Behavior(scale_up=up, scale_down=down)}
