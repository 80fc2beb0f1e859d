"""What follows from the prices of reserved and spot GPUs: bounds on any bill, and when a reservation pays."""

import numpy as np

from gpusim.sim.params import Params
from gpusim.sim.supply import Supply


def flat_tariffs(supply: Supply, params: Params[float], within: range, steps: int) -> list[tuple[Params[float], float]]:
    """Return bills of one price and a fixed sum, which no real bill for `steps` `within` the timeline can fall below.

    Each charges some price for every GPU, less what all the cheaper GPUs that are to be had could save on that. A
    hindsight bound under any of them therefore holds.
    """
    highest, spot = params.gpu_price / supply.replica_gpus, 0.0
    reserved = 0.0 if supply.chooses_reservation else params.reserved_gpus * steps
    prices = [params.reserved_price] * supply.has_reservation + [0.0] * (reserved > 0)
    if supply.chooses_reservation:
        highest = min(highest, params.reserved_price)
    if supply.market is not None:
        prices.append(params.spot_price)
        if supply.market.most_gpus is None:
            highest = min(highest, params.spot_price)
        else:
            spot = float(supply.market.most_gpus[within.start : within.stop].sum(dtype=float))
    tariffs = []
    for price in sorted({min(highest, each) for each in (highest, *prices)}):
        fixed = reserved * (params.reserved_price - price) - spot * max(0.0, price - params.spot_price)
        tariffs.append((params._replace(gpu_price=price * supply.replica_gpus), fixed))
    return tariffs


def safe_fall(supply: Supply, params: Params[float], in_use: np.ndarray) -> float | None:
    """Return the share by which the fleet can shrink before its reservation costs more than buying on demand would.

    `in_use` is its GPUs in each step. The result is None if there is no reservation, or if it already costs more.
    """
    if not (reserved := params.reserved_gpus):
        return None
    shares, (sizes, counts) = np.linspace(0, 1, 201), np.unique(in_use.round(1), return_counts=True)
    used = np.minimum(shares[:, None] * sizes, reserved) @ counts / len(in_use)
    pays = used * params.gpu_price / supply.replica_gpus >= reserved * params.reserved_price
    return float(1 - shares[pays.argmax()]) if pays.any() else None
