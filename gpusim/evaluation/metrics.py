"""The metrics of a policy."""

from typing import Any

Metrics = dict[str, Any]


def final_metrics(figures: Metrics) -> Metrics:
    """Return the event simulation's metrics if there are any, since it has the last word."""
    return figures.get("replay") or figures
