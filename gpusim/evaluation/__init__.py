"""One evaluator for rules, agents and the optimum, on arrivals that they all share."""

from typing import Any

Metrics = dict[str, Any]  # A policy has these in `summary.json`.


def final_metrics(metrics: Metrics) -> Metrics:
    """Return the event simulation's metrics if there are any, since it has the last word."""
    return metrics.get("replay") or metrics
