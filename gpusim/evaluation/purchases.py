"""The bill by kind of purchase, as figures. The scan and the replay share this."""

from collections.abc import Mapping
from typing import Any

from gpusim.sim.params import HOUR_S, Params
from gpusim.sim.supply.prices import Purchases


def purchase_figures(
    params: Params, totals: Mapping[str, Any], steps: Any, gpu_hours: Any, cost: Any
) -> dict[str, Any]:
    """`totals` has the fields of `Purchases`, summed over `steps`, unless all GPUs are on demand.

    Each is a number, or a tensor [candidates].
    """
    prices, hours = params.supply.prices, params.step_s / HOUR_S
    own = Purchases(*(totals[name] if prices else cost * 0 for name in Purchases._fields))
    reserved_cost = own.reserved * ((prices and prices.reserved) or 0.0)
    spot_cost = own.spot * ((prices and prices.spot) or 0.0)
    return {
        "reserved_gpus": own.reserved / steps,
        "reserved_use": own.reserved_in_use / (own.reserved + 1e-300),
        "reserved_gpu_hours": own.reserved * hours,
        "spot_gpu_hours": own.spot * hours,
        "on_demand_gpu_hours": own.on_demand * hours if prices else gpu_hours,
        "reserved_cost": reserved_cost,
        "spot_cost": spot_cost,
        "on_demand_cost": abs(cost - reserved_cost - spot_cost) * (own.on_demand > 0 if prices else 1),
        "preemptions": own.preempted,
    }
