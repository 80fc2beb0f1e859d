"""The endpoint offers the last decision at `/metrics`, for as long as it is fresh."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpusim.autoscalers.gauge_manifest import GAUGE
from gpusim.common.errors import GpusimError
from gpusim.deploy.controller import Decision


class Offer(Collector):
    """A scrape checks the decision's age, so a loop that is stuck offers nothing."""

    def __init__(self, lasts_s: float, labels: dict[str, str]) -> None:
        self.decision: Decision | None = None
        self._lasts_s, self._labels = lasts_s, labels

    def collect(self) -> Iterator[GaugeMetricFamily]:
        decision = self.decision
        if decision is None or not 0 <= time.time() - decision.tick <= self._lasts_s:
            return
        for name, meaning, value in (
            (GAUGE, "Replicas that the policy asks for.", decision.desired),
            ("gpusim_current_replicas", "Replicas that were ready or starting at the decision.", decision.replicas),
            ("gpusim_decision_timestamp_seconds", "Unix time of the decision's tick.", decision.tick),
        ):
            gauge = GaugeMetricFamily(name, meaning, labels=list(self._labels))
            gauge.add_metric(list(self._labels.values()), value)
            yield gauge


@contextmanager
def listening(offer: Offer, host: str, port: int) -> Iterator[str]:
    """Answer scrapes in a thread, and yield the address."""
    (registry := CollectorRegistry()).register(offer)
    try:
        server, _ = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "that is no address"
        raise GpusimError(
            f"cannot listen on {host!r}, port {port} ({cause}); change serve.host or serve.port"
        ) from None
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}/metrics"
    finally:
        server.shutdown()
        server.server_close()
