"""Build the supply of a fleet from its settings."""

import math
from typing import Any

import numpy as np
import torch

from gpusim.settings.env import EnvSettings
from gpusim.sim.supply import Market, Node, Supply
from gpusim.sim.supply.on_demand import OnDemand
from gpusim.sim.supply.pools import Pools


def fleet_supply(env: EnvSettings, steps: int, holds_work: bool, device: torch.device) -> tuple[Supply, list[str]]:
    """Return the supply for a timeline of `steps`, and what a reader of the results should know of it."""
    machine = env.gpus_per_node or env.replica_gpus
    gpus = math.ceil(env.replica_gpus / machine) * machine
    node, notes, market = Node(gpus, gpus // env.replica_gpus, env.node_start_s), [], None
    if unused := node.gpus - node.replicas * env.replica_gpus:
        notes.append(f"replicas of {env.replica_gpus} GPUs leave {unused} of every {node.gpus} unused, and billed")
    if env.spot_share:
        market, about_market = _market(env, node, steps, device)
        notes += about_market
    elif env.spot_trace.path is not None:
        notes.append("there is a spot trace, but no spot is bought; set env.spot_share")
    common: dict[str, Any] = {
        "min_gpus": env.replica_limits[0],
        "max_gpus": env.replica_limits[1],
        "initial_gpus": None if env.initial_gpus is None else env.replicas_for(env.initial_gpus),
        "replica_start": env.cold_start_steps,
        "start_sigma": env.cold_start_sigma if env.cold_start_steps else 0.0,
        "can_fail": env.replica_mtbf_s is not None,
        "replica_gpus": env.replica_gpus,
        "node": node,
        "stops_when_broke": env.initial_budget is not None,
        "has_reservation": bool(env.reserved_gpus),
        "chooses_reservation": env.reserved_gpus == "auto",
    }
    if market is None and node == Node(env.replica_gpus) and not env.node_idle_s:
        return OnDemand(**common), notes
    return Pools(
        node_start=env.steps_of(env.node_start_s),
        node_idle=env.steps_of(env.node_idle_s),
        market=market,
        has_fallback=env.spot_fallback,
        holds_work=holds_work,
        **common,
    ), notes


def _market(env: EnvSettings, node: Node, steps: int, device: torch.device) -> tuple[Market, list[str]]:
    most_nodes = -(-env.replica_limits[1] // node.replicas)
    if env.spot_trace.path is None:
        always = torch.full((1,), most_nodes, dtype=torch.int32, device=device)
        return Market(always, always, None), [
            "spot GPUs are never lost here, which flatters them; add env.spot_trace.path"
        ]
    from gpusim.traces.readers.spot import read_spot_trace  # Polars is slow to import.

    trace, ahead = read_spot_trace(env.spot_trace), math.floor(env.spot_notice_s / env.step_s + 1e-9)
    notes = list(trace.warnings)
    if env.spot_notice_s and not ahead:
        notes.append("the spot notice is shorter than a step, and counts as none; lower env.step_s")
    tables = np.minimum(np.stack(trace.by_step(env.step_s, steps, ahead)) // node.gpus, most_nodes)
    available, unwarned = (torch.as_tensor(table, dtype=torch.int32, device=device) for table in tables)
    return Market(available, unwarned, tables[0] * node.gpus), notes
