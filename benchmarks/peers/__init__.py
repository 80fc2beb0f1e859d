"""The `hard` preset written four other ways. Each resets finished clusters, and draws its own arrivals."""

import importlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

import gpusim

MAX_STEPS, BUDGET, RATE = 200, 500.0, 12.0
FIELDS = ("time_step", "active_gpus", "queue_size", "current_budget", "incoming_jobs")


class Peer(Protocol):
    def hold(self, actions: np.ndarray) -> None:
        """Take the actions for the steps to come, in the peer's own form."""

    def step(self) -> Any: ...

    def last(self) -> dict[str, Any]:
        """Return the last step's `FIELDS` before any reset, and its reward, done, jobs_processed and total_reward."""


def _lazy(module: str, name: str, *settings: Any) -> Callable[[int, torch.device], Peer]:
    return lambda clusters, device: getattr(importlib.import_module(f"{__name__}.{module}"), name)(
        clusters, device, *settings
    )


PEERS = {
    "Python loop": _lazy("python_loop", "PythonLoop"),
    "NumPy": _lazy("with_numpy", "NumpyClusters"),
    "JAX, its Poisson": _lazy("with_jax", "JaxClusters", False),
    "JAX, table": _lazy("with_jax", "JaxClusters", True),
    "C thread": _lazy("c_thread", "CThread"),
}


class Unavailable(Exception):
    """A peer cannot run here, or not at this size."""


def check(peer: Peer, clusters: int, steps: int = 40) -> None:
    """Give gpusim the peer's arrivals and the same actions. All that `last` gives must be equal, through resets."""
    env, rng, resets = (
        gpusim.make_env("hard", clusters, "cpu", overrides=["compile=false"]),
        np.random.default_rng(0),
        0,
    )
    arrivals = []
    for _ in range(steps):
        actions = rng.integers(-2, 5, clusters).astype(np.float32)
        peer.hold(actions)
        peer.step()
        theirs = {name: np.array(values) for name, values in peer.last().items()}
        _, reward, done, extras = env.step(torch.as_tensor(actions), arrivals=torch.as_tensor(theirs["incoming_jobs"]))
        ours = {**extras["final_obs"], **extras, "reward": reward, "done": done}
        for name, values in theirs.items():
            np.testing.assert_allclose(values, ours[name], atol=1e-5, err_msg=name)
        arrivals.append(theirs["incoming_jobs"])
        resets += int(done.sum())
    np.testing.assert_array_less(0, resets)
    np.testing.assert_allclose([np.mean(arrivals), np.var(arrivals)], RATE, rtol=7 / np.sqrt(steps * clusters))
