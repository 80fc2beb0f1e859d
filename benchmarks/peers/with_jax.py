"""`jit(vmap(step))`, in the style of gymnax. One key serves the whole batch, which is faster than a key a cluster."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.peers import RATE, Unavailable, arrays


def jax_device(device: torch.device) -> Any:
    try:
        return jax.devices(device.type)[device.index or 0]
    except RuntimeError:
        raise Unavailable(f"this JAX has no {device.type} backend") from None


class JaxClusters:
    def __init__(self, clusters: int, device: torch.device, use_table: bool) -> None:
        self.device = jax_device(device)
        table = arrays.alias_table()

        def step(key: Any, state: Any, actions: Any) -> Any:
            key, now = jax.random.split(key)
            if use_table:
                incoming = arrays.draw(jnp, jnp.asarray(table), jax.random.bits(now, (clusters,)))
            else:
                incoming = jax.random.poisson(now, RATE, (clusters,))
            # Without the barrier XLA repeats the draw for every output. Features come out feature-major, as gpusim's.
            incoming = jax.lax.optimization_barrier(incoming)
            return key, *jax.vmap(partial(arrays.step, jnp), out_axes=-1)(state, actions, incoming)

        self._step = jax.jit(step)
        self.key, self.state = jax.device_put((jax.random.key(0), arrays.first_state(clusters)), self.device)

    def hold(self, actions: np.ndarray) -> None:
        self.actions = jax.device_put(actions, self.device)

    def step(self) -> Any:
        self.key, self.state, self.obs, self.extras = self._step(self.key, self.state, self.actions)
        return self.extras["reward"]

    def last(self) -> dict[str, Any]:
        return self.extras | {"policy": self.extras["policy"].T}
