"""This module asks kube-state-metrics about the pods that exported a fleet's metrics."""

import re

import numpy as np

from gpusim.traces.prometheus import queries
from gpusim.traces.prometheus.client import Series
from gpusim.traces.prometheus.source import Source, summed, window_of

MOST_PATTERNS = 50  # With more, the address of a query would be too long, so the whole namespace is asked for.


class Pods:
    """kube-state-metrics lacks a server's labels, such as `model_name`, so pods are selected by their names."""

    def __init__(self, source: Source, servers: list[Series]) -> None:
        self._source, self._names = source, {_name(each) for each in servers if each.labels.get("pod")}
        self.matchers = [queries.matches("namespace", (re.escape(namespace) for namespace, _ in self._names))]
        # The pods of a ReplicaSet or a StatefulSet differ only after the last dash.
        patterns = {re.escape(pod[: pod.rfind("-") + 1]) + "[^-]+" for _, pod in self._names}
        self.matchers += [queries.matches("pod", patterns)] * (len(patterns) <= MOST_PATTERNS)

    def starts_s(self, times: np.ndarray) -> list[Series]:
        """Return a series for each pod that was created in this time, with the seconds that it took to get ready."""
        return self._own(self._ask("start_s", times))

    def gpus(self, times: np.ndarray) -> int | None:
        """Return the GPUs of the pod that ran last."""
        found = self._own(self._ask("gpus", times, queries.matches("resource", [".+_gpu"])))
        return round(max(found, key=lambda each: each.times[-1]).values[-1]) or None if found else None

    def are_absent(self, times: np.ndarray) -> np.ndarray:
        """Return whether Kubernetes was being watched at each time, and had no ready pod of this fleet."""
        ready, _ = summed(self._ask("ready_pods", times, queries.equals("condition", "true")), times)
        return (ready == 0) & (ready > 0).any()

    def _ask(self, name: str, times: np.ndarray, *matchers: str) -> list[Series]:
        query, window_s = queries.KUBERNETES[name], window_of(times)
        return self._source.ask(name, query, times, window_s, [*self.matchers, *matchers]) if self._names else []

    def _own(self, found: list[Series]) -> list[Series]:
        return [each for each in found if _name(each) in self._names]


def _name(series: Series) -> tuple[str, str]:
    return series.labels.get("namespace", ""), series.labels.get("pod", "")
