"""Replicas on whole nodes, in two pools: firm ones, which are reserved or on demand, and spot.

Packing is perfect, so a pool is a stack: the replicas fill its lowest nodes, and the highest node is the first to be
released or lost. Counts are integers, or floats where gradients are taken.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params, Value
from gpusim.sim.supply import Fleet, Supply
from gpusim.sim.supply.prices import Bill, itemised_bill
from gpusim.sim.supply.starts import advance_starts
from gpusim.sim.tensors import as_count, clamp, delay_line, full_like
from gpusim.workloads.demand import EpisodeStart


class Pool(NamedTuple):
    replicas: Tensor  # [*B] replicas that are starting or ready, or that wait for their node
    ready_within: Tensor  # [rows, *B] replicas that are ready within 0, 1, ... steps
    nodes_within: Tensor  # [rows, *B] nodes that are ready within 0, 1, ... steps; the last row is billed
    needed: Tensor | None  # [rows, *B] the most nodes needed in the last 1, 2, ... steps, or None with no idle time
    failed: Tensor | None  # [*B] as in `Fleet`

    @property
    def ready(self) -> Tensor:
        return self.ready_in(0)

    def ready_in(self, steps: int) -> Tensor:
        return self.ready_within[steps].to(self.replicas.dtype)


class Spot(NamedTuple):
    """What the spot market did in the last step. Each field is [*B]."""

    market_step: Tensor  # the place of the next step on the timeline
    fallback: Tensor  # firm replicas that stand in for spot
    to_be_had: Tensor  # spot replicas that the market offers beyond those in the pool
    warned: Tensor  # replicas that have had their notice
    preempted: Tensor  # replicas that were taken away in this step
    lost: Tensor  # preempted replicas that were ready


class PoolsState(NamedTuple):
    active_gpus: Tensor  # [*B] replicas that the policy asks for
    pools: dict[str, Pool]  # the firm pool, and perhaps the spot pool
    spot: Spot | None


@dataclass(frozen=True, kw_only=True)
class Pools(Supply):
    node_start: int  # A node takes this many steps to start.
    node_idle: int  # An idle node stays for this many steps.
    has_fallback: bool
    holds_work: bool  # `provision` is told of the GPUs that still run work, and keeps them in the pools.

    @property
    def rows(self) -> int:
        return (self.node_start + self.longest_start + self.node_idle + 8) * (1 if self.market is None else 2)

    @property
    def itemises(self) -> bool:
        return True

    @property
    def observed(self) -> tuple[str, ...]:
        of_spot = ("spot_gpus", "warned_gpus", "unfilled_gpus") * (self.market is not None)
        return (*super().observed, "spare_gpus", *of_spot)

    def init(self, params: Params, load: Value, clusters: Tensor, start: EpisodeStart) -> PoolsState:
        active = self._initial(load, clusters)
        if self.market is None:
            return PoolsState(active, {"firm": self._ready_pool(active)}, None)
        assert start.position is not None
        step = full_like(active, start.position % len(self.market.available), torch.int32)
        asked = self._spot_of(params, active)
        spot = torch.minimum(asked, self.market.unwarned[step] * self.node.replicas)
        fallback = (asked - spot) * int(self.has_fallback)
        pools = {"firm": self._ready_pool(active - asked + fallback), "spot": self._ready_pool(spot)}
        return PoolsState(active, pools, Spot(step, fallback, *(torch.zeros_like(active) for _ in range(4))))

    def provision(
        self,
        params: Params,
        state: PoolsState,
        delta: Tensor,
        held: Tensor | None,
        budget: Tensor,
        shock: Tensor | None = None,
    ) -> PoolsState:
        active, firm = self._requested(params, state.active_gpus + delta, budget), state.pools["firm"]
        wanted = active if held is None else torch.maximum(active, held)
        if self.market is None or state.spot is None:
            return PoolsState(active, {"firm": self._resized(params, firm, wanted, shock)}, None)

        old, step = state.pools["spot"], state.spot.market_step
        nodes, unwarned_nodes = (
            table[step.int()].to(active.dtype) for table in (self.market.available, self.market.unwarned)
        )
        available, unwarned = nodes * self.node.replicas, unwarned_nodes * self.node.replicas
        asked = kept = self._spot_of(params, wanted)
        if held is not None:  # A running job keeps its GPU, whichever pool that is in.
            kept = torch.maximum(asked, torch.minimum(old.ready, held - firm.ready))
        before = torch.minimum(old.replicas, kept)
        # Warned replicas serve until they are lost, and no new one starts on a node that is about to go.
        granted = torch.minimum(kept, torch.maximum(torch.minimum(before, available), unwarned))
        spot = self._resized(params, old, granted, None if shock is None else ~shock, nodes)

        fallback = state.spot.fallback
        if self.has_fallback:  # Fallback starts at the warning, and stays until spot replicas are ready again.
            not_ready = clamp(asked - torch.minimum(spot.ready, unwarned), low=0)
            fallback = torch.maximum(clamp(asked - unwarned, low=0), torch.minimum(fallback, not_ready))
        firm_wanted = wanted - asked + fallback
        if held is not None:
            firm_wanted = torch.maximum(firm_wanted, torch.minimum(firm.ready, held - spot.ready))
        events = Spot(
            market_step=torch.where(step + 1 < len(self.market.available), step + 1, 0),
            fallback=fallback,
            to_be_had=available - granted,
            warned=clamp(granted - unwarned, low=0),
            preempted=clamp(before - available, low=0),
            lost=clamp(torch.minimum(old.ready, kept) - available, low=0),
        )
        return PoolsState(active, {"firm": self._resized(params, firm, firm_wanted, shock), "spot": spot}, events)

    def measure(self, state: PoolsState) -> Fleet:
        active, next_row = state.active_gpus, min(1, self.replica_start)
        usable, coming = (_total([pool.ready_in(row) for pool in state.pools.values()]) for row in (0, next_row))
        failed = [pool.failed for pool in state.pools.values() if pool.failed is not None]
        fleet = Fleet(active, torch.minimum(usable, active), torch.minimum(coming, active))
        fleet = fleet._replace(failed=_total(failed)) if failed else fleet
        return fleet if state.spot is None else fleet._replace(lost=state.spot.lost, usable=usable)

    def observe(self, params: Params, state: PoolsState) -> dict[str, Tensor]:
        replicas = _total([pool.replicas for pool in state.pools.values()])
        room = _total([pool.nodes_within[-1].to(replicas.dtype) for pool in state.pools.values()]) * self.node.replicas
        obs = super().observe(params, state) | {"spare_gpus": room - replicas}
        if state.spot is not None:
            obs |= {"spot_gpus": state.pools["spot"].replicas, "warned_gpus": state.spot.warned}
            obs["unfilled_gpus"] = clamp(state.active_gpus - replicas, low=0)
        return obs

    def bill(self, params: Params, state: PoolsState, draining: Tensor | None) -> Bill:
        draining = torch.zeros_like(state.active_gpus) if draining is None or self.holds_work else draining
        if state.spot is None:
            return itemised_bill(params, self.replica_gpus, self._billed(state.pools["firm"], draining.double()))
        is_above = (state.active_gpus + draining) * self.replica_gpus > params.reserved_gpus
        of_spot = torch.minimum(draining.double() * params.spot_share, state.spot.to_be_had * is_above)
        firm, spot = self._billed(state.pools["firm"], draining - of_spot), self._billed(state.pools["spot"], of_spot)
        return itemised_bill(params, self.replica_gpus, firm, spot, state.spot.preempted.double() * self.replica_gpus)

    def _billed(self, pool: Pool, draining: Tensor) -> Tensor:
        """Return the billed GPUs. `draining` is a mean over the step, so a fraction holds a node for part of it."""
        nodes, each = pool.nodes_within[-1].double(), self.node.replicas
        extra = clamp(pool.replicas + draining - nodes * each, low=0)
        if each > 1:
            extra = torch.maximum(clamp(extra, high=1), extra * (1 / each))
        return (nodes + extra) * self.node.gpus

    def _ready_pool(self, replicas: Tensor) -> Pool:
        dtype = torch.int16 if self.max_gpus < 2**15 else torch.int32  # Narrow rows take half the time.
        nodes, ready = self._nodes_for(replicas).to(dtype), replicas.to(dtype)
        needed = delay_line(nodes, self.node_idle) if self.node_idle else None
        lines = delay_line(ready, self.longest_start), delay_line(nodes, self.node_start)
        return Pool(replicas.clone(), *lines, needed, torch.zeros_like(replicas) if self.can_fail else None)

    def _resized(
        self, params: Params, pool: Pool, replicas: Tensor, shock: Tensor | None, most_nodes: Tensor | None = None
    ) -> Pool:
        """Resize a pool. A replica starts once its node is ready, and a node stays for the idle time after its use."""
        nodes, needed = self._nodes_for(replicas).to(pool.nodes_within.dtype), None
        if pool.needed is not None:
            earlier = (
                pool.needed[:-1] if most_nodes is None else torch.minimum(pool.needed[:-1], most_nodes.to(nodes.dtype))
            )
            needed = torch.cat([nodes[None], torch.maximum(earlier, nodes)])
        nodes_within = advance_starts(pool.nodes_within, nodes if needed is None else needed[-1])
        placed = (
            torch.minimum(replicas, nodes_within[0].to(replicas.dtype) * self.node.replicas)
            if self.node_start
            else replicas
        )
        failed = self._failed(params, torch.minimum(pool.ready, placed), shock) if self.can_fail else None
        ready_within = self._advanced(params, pool.ready_within, placed.to(nodes.dtype), failed, shock)
        return Pool(replicas, ready_within, nodes_within, needed, failed)

    def _spot_of(self, params: Params, replicas: Tensor) -> Tensor:
        """Return the spot replicas. Nodes above the reservation take turns to be spot, so no resizing moves one."""
        each, nodes = self.node.replicas, self._nodes_for(replicas)
        reserved = (full_like(nodes, params.reserved_gpus) * (1 / self.node.gpus) - 1e-9).ceil()

        def spot_among(count: Tensor) -> Tensor:
            exact = clamp(count - reserved, low=0) * params.spot_share
            return as_count(exact, (exact + 1e-9).floor(), replicas)

        if each == 1:
            return spot_among(nodes)
        below = spot_among(nodes - 1)
        return below * each + (spot_among(nodes) - below) * (replicas - (nodes - 1) * each)

    def _nodes_for(self, replicas: Tensor) -> Tensor:
        if self.node.replicas == 1:
            return replicas
        exact = replicas.double() * (1 / self.node.replicas)
        return as_count(exact, (exact - 1e-7).ceil(), replicas)


def _total(counts: list[Tensor]) -> Tensor:
    return sum(counts[1:], counts[0])
