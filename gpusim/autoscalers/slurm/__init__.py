"""This package simulates, tunes, reads and writes Slurm's power saving."""

import dataclasses
import math

from gpusim.autoscalers.descriptor import Autoscaler, Limits, env_limits_in_words
from gpusim.autoscalers.slurm.manifest import SLURM_CONF, write_slurm_conf
from gpusim.autoscalers.slurm.parallelcluster import find_parallelcluster
from gpusim.autoscalers.slurm.rule import build, why_no_node_wakes
from gpusim.autoscalers.spaces import Point
from gpusim.settings.rules import SlurmSettings
from gpusim.sim.spec import EnvSpec

IDLE_MINUTES = (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 240)


def _caveats(rule: SlurmSettings, spec: EnvSpec) -> list[str]:
    node, notes = spec.model.supply.node, list(filter(None, [why_no_node_wakes(rule, spec)]))
    if (rule.max_nodes or 0) > math.ceil(spec.model.supply.max_gpus / node.replicas):
        notes.append(f"slurm allows {rule.max_nodes} nodes of {node.gpus} GPU(s), {env_limits_in_words(spec)}")
    return notes


def _space(base: SlurmSettings, point: Point) -> SlurmSettings:
    """Keep the upper limit at a third of the points. A lower one makes jobs wait for nodes that are up anyway."""
    assert base.max_nodes is not None
    per_node, share = point.spec.model.supply.node.replicas, point.uniform(0.2, 1.4)
    peak = min(base.max_nodes, math.ceil(point.peak_gpus / per_node))
    most = base.max_nodes if share >= 1 else max(1, round(share * peak))
    least = min(most, math.ceil(point.lower_limit(most=most * per_node) / per_node))
    idle_s = 60 * point.choice(IDLE_MINUTES)
    return dataclasses.replace(base, suspend_time=idle_s, min_nodes=least, max_nodes=most, spare_nodes=0)


SLURM = Autoscaler(
    SlurmSettings,
    build,
    limits=Limits("min_nodes", "max_nodes", counts_nodes=True),
    caveats=_caveats,
    space=_space,
    find=find_parallelcluster,
    text_format=SLURM_CONF,
    write=lambda rule, target, spec: write_slurm_conf(rule, spec.model.supply.node.gpus),
)
