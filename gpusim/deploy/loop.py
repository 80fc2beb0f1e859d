"""The loop makes a decision at every tick of the clock, and withdraws the last one when it cannot."""

import time
from collections.abc import Callable
from typing import NoReturn

from gpusim.autoscalers.gauge_manifest import gauge_labels
from gpusim.common.errors import GpusimError, log
from gpusim.deploy.controller import Controller, Decision
from gpusim.deploy.endpoint import Offer, listening
from gpusim.settings.serve import ServeSettings
from gpusim.traces.prometheus.client import Unavailable
from gpusim.traces.prometheus.source import iso

SETTLE_S = 1.0  # A tick is read this long after its time, or half a step if that is less, so its samples are stored.
LASTS_STEPS = 2  # A decision is withdrawn when the one after the next is due.
COUNTED_PODS = (
    "kube-state-metrics has no Deployment or StatefulSet for these pods, so the policy cannot see replicas that are "
    "starting; before you apply its numbers, add serve.deployment or serve.queries.replicas"
)


def run(controller: Controller, settings: ServeSettings, say: Callable[[str], object], about: str) -> NoReturn:
    """Offer decisions until an interrupt. Only a wrong setting, which the first answer shows, ends it sooner."""
    step_s, fleet, warned = controller.step_s, controller.fleet, set[str]()
    settle_s = min(SETTLE_S, step_s / 2)
    offer = Offer(LASTS_STEPS * step_s + settle_s, gauge_labels(fleet.namespace, fleet.deployment))

    def warn(text: str) -> None:
        if text not in warned:
            warned.add(text)
            log.warning(text)

    def decide(tick: int) -> Decision | None:
        try:
            decision = controller.decide(tick)
        except GpusimError as error:
            if not controller.has_read and not isinstance(error, Unavailable):
                raise
            warn(f"no number is offered, since {error}")
            return None
        warned.intersection_update([COUNTED_PODS])
        if offer.decision is None or offer.decision.desired != decision.desired:
            say(f"{iso(tick)}  desired {decision.desired}, current {decision.replicas}")
        if fleet.has_counted_pods:
            warn(COUNTED_PODS)
        return decision

    with listening(offer, settings.host, settings.port) as address:
        say(f"{about}\nListening at {address}")
        while True:
            if (tick := int((time.time() - settle_s) // step_s) * step_s) != controller.last_tick:
                offer.decision = decide(tick)
            time.sleep(min(max(0.0, tick + step_s + settle_s - time.time()), step_s))
