"""From the settings to the supply of a fleet."""

import math
from typing import Any

import numpy as np
import torch

from gpusim.settings.env import EnvSettings
from gpusim.sim.params import HOUR_S
from gpusim.sim.supply import Node, Supply
from gpusim.sim.supply.on_demand import OnDemand
from gpusim.sim.supply.pools import Market, Pools
from gpusim.sim.supply.prices import Prices
from gpusim.traces.spot import SpotTrace


def fleet_supply(env: EnvSettings, steps: int, holds_work: bool, device: torch.device) -> tuple[Supply, list[str]]:
    """For a timeline of `steps` -> the supply, and what a reader of the results should know of it."""
    node, notes, hours = _node(env), [], env.step_s / HOUR_S
    common: dict[str, Any] = dict(zip(("min_gpus", "max_gpus"), env.replica_limits, strict=True))
    common["initial_gpus"] = None if env.initial_gpus is None else env.replicas_for(env.initial_gpus)
    common |= {"stops_when_broke": env.initial_budget is not None, "node": node}
    if unused := node.gpus - node.replicas * env.replica_gpus:
        notes.append(f"replicas of {env.replica_gpus} GPUs leave {unused} of every {node.gpus} unused, and billed")
    if env.spot_trace.path is not None and not env.spot_share:
        notes.append("there is a spot trace, but no spot is bought; set env.spot_share")

    reserved_price = (
        env.reserved_hour_price * hours if env.reserved_gpus and env.reserved_hour_price is not None else None
    )
    prices, market = Prices(reserved_price, None, None, env.reserved_gpus == "auto"), None
    if env.spot_share and env.spot_hour_price is not None:
        most_nodes = -(-common["max_gpus"] // node.replicas)
        if env.spot_trace.path is None:
            notes.append("spot GPUs are never lost here, which flatters them; add env.spot_trace.path")
            tables = np.full((2, 1), most_nodes)
        else:
            trace = _read(env)
            notes += trace.warnings
            ahead = math.floor(env.spot_notice_s / env.step_s + 1e-9)
            if env.spot_notice_s and not ahead:
                notes.append("the spot notice is shorter than a step, and counts as none; lower env.step_s")
            tables = np.minimum(np.stack(trace.by_step(env.step_s, steps, ahead)) // node.gpus, most_nodes)
            prices = prices._replace(most_spot=tables[0] * node.gpus)
        market = Market(*(torch.as_tensor(table, dtype=torch.int32, device=device) for table in tables))
        prices = prices._replace(spot=env.spot_hour_price * hours)

    if market is None and node == Node(env.replica_gpus) and not env.node_idle_s:
        return OnDemand(cold_start=env.cold_start_steps, prices=prices if env.reserved_gpus else None, **common), notes
    return Pools(
        replica_start=env.cold_start_steps,
        node_start=env.steps_of(env.node_start_s),
        node_idle=env.steps_of(env.node_idle_s),
        market=market,
        has_fallback=env.spot_fallback,
        holds_work=holds_work,
        prices=prices,
        **common,
    ), notes


def _node(env: EnvSettings) -> Node:
    machine = env.gpus_per_node or env.replica_gpus
    gpus = -(-env.replica_gpus // machine) * machine
    return Node(gpus, gpus // env.replica_gpus, env.node_start_s)


def _read(env: EnvSettings) -> SpotTrace:
    from gpusim.traces.readers.spot import read_spot_trace  # polars is slow to import

    return read_spot_trace(env.spot_trace)
