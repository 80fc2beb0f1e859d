"""NumPy over the whole batch, with a table sampler, which is faster than `Generator.poisson`."""

from typing import Any

import numpy as np

from benchmarks.peers import arrays


class NumpyClusters:
    def __init__(self, clusters: int, device: object) -> None:
        self.state, self.table = arrays.first_state(clusters), arrays.alias_table()
        self.rng = np.random.default_rng(0)

    def hold(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step(self) -> None:
        incoming = arrays.draw(np, self.table, self.rng.integers(2**32, size=len(self.actions), dtype=np.uint32))
        self.state, self.obs, self.extras = arrays.step(np, self.state, self.actions, incoming)

    def last(self) -> dict[str, Any]:
        return self.extras | {"policy": self.extras["policy"].T}
