"""The step that NumPy runs on a batch, and JAX on one cluster under `vmap`. It is in float32, which favours them."""

from typing import Any

import numpy as np
from scipy import stats

from benchmarks.peers import BUDGET, FIELDS, MAX_STEPS, RATE

START = dict(zip((*FIELDS, "total_reward"), (0, 1, 0, BUDGET, 0, 0.0), strict=True))
COLUMN_BITS = 6


def first_state(clusters: int) -> dict[str, np.ndarray]:
    return {name: np.full(clusters, x, np.int32 if isinstance(x, int) else np.float32) for name, x in START.items()}


def step(xp: Any, state: dict[str, Any], action: Any, incoming: Any) -> tuple[dict[str, Any], ...]:
    """Return the next state, its features, and the rest of what `ClusterEnv.step` returns."""
    gpus = xp.maximum(state["active_gpus"] + xp.rint(action).astype("int32"), 0)
    served = xp.minimum(gpus, state["queue_size"] + incoming)
    queue, cost = state["queue_size"] + incoming - served, 2.5 * gpus.astype("float32")
    reward = (5 * served - queue).astype("float32") - cost
    values = (state["time_step"] + 1, gpus, queue, state["current_budget"] - cost, incoming)
    final = dict(zip(FIELDS, values, strict=True)) | {"total_reward": state["total_reward"] + reward}
    done = (final["time_step"] >= MAX_STEPS) | (final["current_budget"] <= 0)
    state = {name: xp.where(done, START[name], value) for name, value in final.items()}
    extras = final | {"policy": features(xp, final), "reward": reward, "done": done, "jobs_processed": served}
    return state, {"policy": features(xp, state)}, extras | {"time_outs": xp.zeros_like(done)}


def features(xp: Any, state: dict[str, Any]) -> Any:
    """Return the features, with their own axis first."""
    queue, incoming, time = (state[name].astype("float32") for name in ("queue_size", "incoming_jobs", "time_step"))
    scale, left, affordable = 0.5 / RATE**0.5, MAX_STEPS - time, xp.maximum(state["current_budget"] * 0.4, 0)
    spare = affordable - queue - RATE
    return xp.stack(
        [
            xp.minimum(queue * scale, 8),
            xp.clip((incoming - RATE) * scale, -8, 8),
            left * (1 / MAX_STEPS),
            xp.minimum(left, 4) * 0.25,
            xp.clip(spare * (4 / RATE / MAX_STEPS), -1, 4),
            xp.clip(spare * scale, -4, 4),
            xp.minimum(affordable * scale, 4),
        ]
    )


def alias_table() -> np.ndarray:
    """Return uint32 [columns], each a threshold above an alias. One draw picks a column, and then it or its alias."""
    columns = 2**COLUMN_BITS
    weights, entries = stats.poisson.pmf(np.arange(columns), RATE) * columns, np.arange(columns, dtype=np.uint32)
    open_columns = set(range(columns))
    while len(open_columns) > 1:
        small, large = min(open_columns, key=weights.item), max(open_columns, key=weights.item)
        entries[small] = int(weights[small] * (2**32 - 1)) >> COLUMN_BITS << COLUMN_BITS | large
        weights[large] -= 1 - weights[small]
        open_columns.remove(small)
    return entries


def draw(xp: Any, table: Any, bits: Any) -> Any:
    mask = 2**COLUMN_BITS - 1
    entry = table[bits & mask]
    return (xp.where(bits >> COLUMN_BITS < entry >> COLUMN_BITS, bits, entry) & mask).astype("int32")
