"""What GPUs cost by kind of purchase. Here a GPU is a real one, and not a replica."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.sim.params import Params, full_like


class Prices(NamedTuple):
    """For a GPU-step. None: that kind is not bought. The price on demand is in `Params`."""

    reserved: float | None
    spot: float | None
    most_spot: np.ndarray | None = None  # [steps of the timeline] GPUs that are to be had; None: any number
    chooses_reservation: bool = False  # each policy has its own


class Purchases(NamedTuple):
    """GPUs in one step. Each is float64 [*B]."""

    reserved: Tensor  # paid for
    reserved_in_use: Tensor
    on_demand: Tensor
    spot: Tensor
    preempted: Tensor

    @property
    def in_use(self) -> Tensor:
        return self.reserved_in_use + self.on_demand + self.spot


class Bill(NamedTuple):
    gpus: Tensor  # [*B] all that are paid for, in replicas
    cost: Tensor  # float64 [*B] for this step
    purchases: Purchases | None = None  # None: all are on demand


def priced(
    params: Params, prices: Prices, firm: Tensor, spot: Tensor | None = None, preempted: Tensor | None = None
) -> Bill:
    """`firm` GPUs are those that cannot be lost. They use the reservation first, which is paid for in any case."""
    none = torch.zeros_like(firm)
    spot, preempted = none if spot is None else spot, none if preempted is None else preempted
    reserved = full_like(firm, params.reserved_gpus)
    on_demand = firm - (reserved_in_use := torch.minimum(firm, reserved))
    cost = on_demand * (params.gpu_price / params.replica_gpus) + reserved * (prices.reserved or 0.0)
    paid = (reserved + on_demand + spot) * (1 / params.replica_gpus)
    purchases = Purchases(reserved, reserved_in_use, on_demand, spot, preempted)
    return Bill(paid, cost + spot * (prices.spot or 0.0), purchases)


def flat_tariffs(params: Params, within: range, steps: int) -> list[tuple[Params, float]]:
    """Bills of one price and a fixed sum, which no real bill for `steps` `within` the timeline can fall below.

    Each charges some price for every GPU, less what all the cheaper GPUs that are to be had could save on that. A
    hindsight bound under any of them therefore holds.
    """
    if (prices := params.supply.prices) is None:
        return [(params, 0.0)]
    highest = float(params.gpu_price) / params.replica_gpus
    if prices.chooses_reservation and prices.reserved is not None:
        highest = min(highest, prices.reserved)
    if prices.spot is not None and prices.most_spot is None:
        highest = min(highest, prices.spot)
    reserved = 0.0 if prices.chooses_reservation else float(params.reserved_gpus) * steps
    spot = 0.0 if prices.most_spot is None else float(prices.most_spot[within.start : within.stop].sum(dtype=float))
    tariffs = []
    candidates = (highest, prices.reserved, prices.spot, 0.0 if reserved else None)
    for price in sorted({min(highest, each) for each in candidates if each is not None}):
        fixed = reserved * ((prices.reserved or 0.0) - price) - spot * max(0.0, price - (prices.spot or 0.0))
        tariffs.append((params._replace(gpu_price=price * params.replica_gpus), fixed))
    return tariffs


def can_lose_gpus(params: Params) -> bool:
    return params.supply.prices is not None and params.supply.prices.spot is not None


def safe_fall(params: Params, in_use: np.ndarray) -> float | None:
    """The share by which the fleet can shrink before its reservation costs more than buying on demand would.

    `in_use` is its GPUs in each step. None: there is no reservation, or it already costs more.
    """
    prices, reserved = params.supply.prices, float(params.reserved_gpus)
    if prices is None or prices.reserved is None or not reserved:
        return None
    shares, (sizes, counts) = np.linspace(0, 1, 201), np.unique(in_use.round(1), return_counts=True)
    used = np.minimum(shares[:, None] * sizes, reserved) @ counts / len(in_use)
    pays = used * float(params.gpu_price) / params.replica_gpus >= reserved * prices.reserved
    return float(1 - shares[pays.argmax()]) if pays.any() else None
