"""The fleets that the pretrained policy learned on. Its recipe draws from these ranges."""

from gpusim.settings.env import EnvSettings
from gpusim.sim.params import HOUR_S
from gpusim.sim.spec import EnvSpec

STEP_S = 15.0
SLOTS = (1, 256)
DURATION_S = (0.2, 60.0)
COLD_START_S = (30.0, 600.0)
METRIC_DELAY_S = (0.0, 60.0)
MEAN_LOAD = (0.1, 400.0)  # It is in replicas.
BACKLOG_PRICE = (0.005, 50.0)  # This is the price of the requests that a replica serves in a second, over its own.
UNSEEN_KEYS = ("timeout_s", "queue_limit", "replica_mtbf_s", "initial_budget", "job_revenue")


def wait_prices(spec: EnvSpec) -> tuple[float, float]:
    """Return the range of the price of one waiting request, over that of a replica."""
    seconds = spec.nominal.job_work * spec.model.step_s / spec.model.service.slots
    return BACKLOG_PRICE[0] * seconds, BACKLOG_PRICE[1] * seconds


def outside_ranges(spec: EnvSpec) -> list[str]:
    """Return each way in which this fleet differs from all that the policy learned on."""
    numbers, step_s, env = spec.nominal, spec.model.step_s, spec.env
    per_hour, slots = HOUR_S / step_s, spec.model.service.slots
    low, high = (each * numbers.gpu_price * per_hour for each in wait_prices(spec))
    checked = {
        "env.step_s": (step_s, (STEP_S, STEP_S)),
        "env.slots_per_gpu": (slots, SLOTS),
        "the mean duration in seconds": (numbers.job_work * step_s, DURATION_S),
        "env.cold_start_s": (env.longest_cold_start_s, COLD_START_S),
        "env.metric_delay_s": (env.metric_delay_steps * step_s, METRIC_DELAY_S),
        "env.wait_hour_penalty": (numbers.wait_penalty * per_hour, (low, high)),
        "the mean load in replicas": (numbers.arrival_rate * numbers.job_work / slots, (0, MEAN_LOAD[1])),
    }
    found = [
        f"{name} is {value:.4g}, and not {low:.3g}" + f" to {high:.3g}" * (high > low)
        for name, (value, (low, high)) in checked.items()
        if not low * (1 - 1e-6) <= value <= high * (1 + 1e-6)
    ]
    unseen = [key for key in UNSEEN_KEYS if getattr(env, key) != getattr(EnvSettings, key)]
    purchases = [key for key in env.supply_keys if key in ("reserved_gpus", "spot_share", "node_start_s")]
    has_nodes = spec.model.supply.node.replicas > 1
    return found + [f"env.{key} is set" for key in (*unseen, *purchases, *["gpus_per_node"] * has_nodes)]
