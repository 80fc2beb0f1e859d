"""These warnings say where a rule cannot do what it seems to, or where the simulation departs from the real system."""

import numpy as np

from gpusim.autoscalers.catalogue import autoscaler_of, limits, name_of
from gpusim.autoscalers.descriptor import env_limits_in_words, slots_in_words
from gpusim.settings.rules import RuleSettings
from gpusim.sim.spec import EnvSpec

NEARLY_ALWAYS = 0.95


def caveats(rule: RuleSettings, spec: EnvSpec) -> list[str]:
    """Return the warnings about a resolved rule that need no simulation."""
    name, autoscaler, notes = name_of(rule), autoscaler_of(rule), []
    if autoscaler.slot_limit is not None:
        key, key_in_manifest = autoscaler.slot_limit
        effect = (
            "so a replica runs only that many"
            if spec.model.service.scales_capacity
            else "which this env does not simulate"
        )
        if (limit := getattr(rule, key)) and limit < spec.model.service.slots:
            notes.append(f"{key_in_manifest} is {limit}, below {slots_in_words(spec)}, {effect}")
    if autoscaler.controller is not None:
        if spec.model.step_s > (finest := autoscaler.controller.longest_exact_step_s(rule)):
            notes.append(
                f"{name} reacts faster than a {spec.model.step_s:g} s step shows; "
                f"for its full detail use env.step_s={finest:g}"
            )
        low, high = limits(rule, spec)
        if low < spec.model.supply.min_gpus or high > spec.model.supply.max_gpus:
            notes.append(f"{name} allows {low} to {high} replicas, {env_limits_in_words(spec)}")
    return notes + autoscaler.caveats(rule, spec)


def stuck_at_limit(rule: RuleSettings, requested: np.ndarray, spec: EnvSpec) -> str | None:
    """Return a warning if the fleet nearly always sits at one of its limits. `requested` is its size in each step."""
    low, high = limits(rule, spec)
    low, high = max(low, spec.model.supply.min_gpus), min(high, spec.model.supply.max_gpus)
    if autoscaler_of(rule).controller is None or low >= high:
        return None
    for word, size in (("lower", low), ("upper", high)):
        if (share := float((requested == size).mean())) >= NEARLY_ALWAYS:
            key = spec.model.service.duration_key
            return (
                f"sits at its {word} limit of {size} replicas {share:.0%} of the time. If the real fleet does not, "
                f"a metric is misread or the fleet is misdescribed; check current_signal= and {key}"
            )
    return None
