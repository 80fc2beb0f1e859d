"""The bill, by kind of purchase. Here a GPU is a real one, and not a replica."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Params
from gpusim.sim.tensors import full_like


class Purchases(NamedTuple):
    """GPU-steps, in one step or summed over many. Each is float64 [*B]."""

    reserved: Tensor  # The whole reservation is paid for, in use or not.
    reserved_in_use: Tensor
    on_demand: Tensor
    spot: Tensor
    preempted: Tensor

    @property
    def in_use(self) -> Tensor:
        return self.reserved_in_use + self.on_demand + self.spot


class Bill(NamedTuple):
    gpus: Tensor  # [*B] replicas that are paid for
    cost: Tensor  # float64 [*B]
    purchases: Purchases | None = None  # None means that all GPUs are on demand.


def costs(params: Params, replica_gpus: int, purchases: Purchases) -> dict[str, Tensor]:
    """Return what each kind of purchase costs."""
    return {
        "on_demand": purchases.on_demand * (params.gpu_price / replica_gpus),
        "reserved": purchases.reserved * params.reserved_price,
        "spot": purchases.spot * params.spot_price,
    }


def bill_for(params: Params, replica_gpus: int, purchases: Purchases) -> Bill:
    on_demand, reserved, spot = costs(params, replica_gpus, purchases).values()
    replicas = (purchases.reserved + purchases.on_demand + purchases.spot) * (1 / replica_gpus)
    return Bill(replicas, on_demand + reserved + spot, purchases)


def itemised_bill(
    params: Params, replica_gpus: int, firm: Tensor, spot: Tensor | None = None, preempted: Tensor | None = None
) -> Bill:
    """Return the bill of one step. `firm` GPUs are those that cannot be lost, and they use the reservation first."""
    none, reserved = torch.zeros_like(firm), full_like(firm, params.reserved_gpus)
    spot, preempted = none if spot is None else spot, none if preempted is None else preempted
    in_use = torch.minimum(firm, reserved)
    return bill_for(params, replica_gpus, Purchases(reserved, in_use, firm - in_use, spot, preempted))
