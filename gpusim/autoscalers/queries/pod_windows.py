"""Prometheus takes a window of each pod's own series. A new pod has few samples, and a pod that has gone stays in it.

Pods are alike at any moment, and the newest go first. The ready pods therefore form cohorts by their age.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.windows import push

COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean_over": torch.add,
    "max_over": torch.maximum,
    "min_over": torch.minimum,
    "last_over": lambda earlier, new: torch.zeros_like(earlier) + new,
    "before": lambda earlier, new: earlier,
}


class PodWindow(NamedTuple):
    """Each field is float64 [rows, *B], with at least two rows, and starts as zeros."""

    stayed: Tensor  # Row k counts the pods that were ready in each of the last k + 1 steps.
    values: Tensor  # This is the window of one such pod.
    at_leaving: Tensor  # Row k sums the windows of the pods that went k steps ago, as they were then.
    last_samples: Tensor  # Row k sums the last samples of the same pods.


def push_pods(op: str, old: PodWindow, total: Tensor, ready: Tensor) -> tuple[PodWindow, Tensor]:
    """Add a step in which `ready` pods share `total`. Return the new window, and the sum of every pod's `op`.

    The sum is exact for ready pods. A pod that has gone moves linearly from its last window to its last sample.
    """
    rows, samples = len(old.stayed), torch.ones_like(old.stayed).cumsum(0)

    def summed(pods: Tensor, values: Tensor) -> Tensor:
        cohorts = pods - torch.cat([pods[1:], torch.zeros_like(pods[:1])])
        return (cohorts * (values / samples if op == "mean_over" else values)).sum(0)

    leaving = (old.stayed - ready).clamp_min(0)
    new = PodWindow(
        stayed=push(old.stayed, ready, torch.minimum),
        values=push(old.values, total / ready.clamp_min(1), COMBINE[op]),
        at_leaving=push(old.at_leaving, summed(leaving, old.values), COMBINE["before"]),
        last_samples=push(old.last_samples, leaving[0] * old.values[0], COMBINE["before"]),
    )
    left = rows - samples  # the samples of those pods that are still in the window
    gone = torch.lerp(new.last_samples, new.at_leaving, (left - 1) * (1 / (rows - 1))) * (left > 0)
    return new, summed(new.stayed, new.values) + gone.sum(0)
