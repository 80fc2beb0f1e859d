"""This module writes a new manifest for a system of which the user has no file."""

import dataclasses

from gpusim.autoscalers.catalogue import autoscaler_of, name_of
from gpusim.autoscalers.manifests.new_yaml import as_yaml
from gpusim.autoscalers.manifests.target import Target
from gpusim.settings.env import FOREVER_S
from gpusim.settings.platform import SERVING
from gpusim.settings.rules import RuleSettings
from gpusim.sim.spec import EnvSpec


def write_manifest(rule: RuleSettings, spec: EnvSpec, target: Target | None = None) -> str:
    """Return the text of a new file that runs `rule` on the workload `target`."""
    target, write = target or Target(), autoscaler_of(rule).write
    if write is None:
        header = ["No production system runs this rule. These are its gpusim settings."]
        return as_yaml(header, {"rules": {name_of(rule): dataclasses.asdict(rule)}})
    draft = write(rule, target, spec)
    if isinstance(draft, str):
        return draft
    header = [draft.instruction, *filter(None, [target.first_step]), *draft.notes]
    if spec.env.kind in SERVING:
        grace = "without end" if (spec.env.grace_s or 0) >= FOREVER_S else f"of {spec.env.grace_s:g} s"
        header.append(f"It was scored with {spec.routing} routing, and a grace period {grace} ({draft.grace_key}).")
    return as_yaml(header, draft.document)
