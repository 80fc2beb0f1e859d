"""`agent=dqn` on `hard` as one jitted JAX program, in the style of purejaxrl: many iterations to a call.

It has the same sizes, features, actions, shaped reward, double duelling update, Adam and target rate. Its arrivals
come from a table, its money is float32, and its buffer is one array that XLA updates in place.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.peers import MAX_STEPS, RATE, arrays
from benchmarks.peers.with_jax import jax_device

FEATURES, LEVELS, SPAN, DISCOUNT, EPSILON = 7, 43, 21.0, 0.95, 0.1
Weights = list[tuple[Any, Any]]


def _outputs(weights: Weights, x: Any) -> Any:
    for matrix, bias in weights[:-1]:
        x = jax.nn.leaky_relu(x @ matrix + bias, 0.1)
    return x @ weights[-1][0] + weights[-1][1]


def _value(outputs: Any, level: Any) -> Any:
    advantages = outputs[:, 1:]
    return outputs[:, 0] + jnp.take_along_axis(advantages, level[:, None], 1)[:, 0] - advantages.mean(1)


def _jobs_allowed(state: dict[str, Any]) -> tuple[Any, Any]:
    left = MAX_STEPS - state["time_step"]
    return jnp.where(left > 0, state["queue_size"] + RATE * left, 0.0), jnp.maximum(state["current_budget"], 0) / 2.5


class JaxDQN:
    def __init__(
        self, device: torch.device, envs: int, capacity: int, batch: int, updates: int, hidden: tuple[int, ...]
    ) -> None:
        self.envs, self.capacity, self.batch, self.updates = envs, capacity, batch, updates
        rng, sizes = np.random.default_rng(0), [FEATURES, *hidden, 1 + LEVELS]
        weights = [
            tuple(rng.uniform(-1, 1, shape).astype("float32") * a**-0.5 * scale for shape in ((a, b), (b,)))
            for a, b, scale in zip(sizes, sizes[1:], [1] * len(hidden) + [0.1], strict=False)
        ]
        zeros, state = jax.tree.map(np.zeros_like, weights), arrays.first_state(envs)
        buffer = np.zeros((capacity * envs, 2 * FEATURES + 3), "float32")
        carry = (jax.random.key(0), 0, state, arrays.features(np, state).T.astype("float32"), buffer)
        self.carry = jax.device_put((*carry, (weights, weights, zeros, zeros, 0)), jax_device(device))
        self.table = arrays.alias_table()
        self._run = jax.jit(partial(jax.lax.scan, self._iteration), static_argnames="length", donate_argnums=0)

    def train(self, iterations: int) -> Any:
        """Train, and return the mean reward of each iteration."""
        self.carry, rewards = self._run(self.carry, length=iterations)
        return rewards

    def _iteration(self, carry: Any, _: None) -> tuple[Any, Any]:
        key, count, state, features, buffer, learner = carry
        key, explore, arrive, sample = jax.random.split(key, 4)
        coin, choice = jax.random.uniform(explore, (2, self.envs))
        level = jnp.where(
            coin < EPSILON, (choice * LEVELS).astype(int), _outputs(learner[0], features)[:, 1:].argmax(1)
        )
        wanted = jnp.maximum(state["queue_size"] + RATE + (level * (2 / (LEVELS - 1)) - 1) * SPAN, 0)
        incoming = arrays.draw(jnp, jnp.asarray(self.table), jax.random.bits(arrive, (self.envs,)))
        after, obs, final = arrays.step(jnp, state, wanted - state["active_gpus"], incoming)

        by_time, by_money = _jobs_allowed(state)
        gain = jnp.minimum(*_jobs_allowed(final)) - jnp.minimum(by_time, by_money)
        reward = (final["reward"] + 2.5 * (gain - (incoming - RATE) * (by_time < by_money))) * (RATE**-0.5 / 10)
        rows = jnp.column_stack([features, final["policy"].T, level, reward, DISCOUNT * ~final["done"]])
        buffer = jax.lax.dynamic_update_slice(buffer, rows, (count % self.capacity * self.envs, 0))
        filled = jnp.minimum(count + 1, self.capacity) * self.envs
        batches = buffer[jax.random.randint(sample, (self.updates, self.batch), 0, filled)]
        learner, _ = jax.lax.scan(self._update, learner, batches)
        return (key, count + 1, after, obs["policy"].T, buffer, learner), final["reward"].mean()

    def _update(self, learner: Any, rows: Any) -> tuple[Any, None]:
        weights, target, means, squares, count = learner
        features, following = rows[:, :FEATURES], rows[:, FEATURES:-3]
        level, reward, discount = rows[:, -3:].T
        best = _outputs(weights, following)[:, 1:].argmax(1)
        goal = reward + discount * _value(_outputs(target, following), best)
        grads = jax.grad(lambda own: jnp.square(_value(_outputs(own, features), level.astype(int)) - goal).mean())(
            weights
        )

        count, each = count + 1, jax.tree.map
        means = each(lambda mean, grad: 0.9 * mean + 0.1 * grad, means, grads)
        squares = each(lambda square, grad: 0.999 * square + 0.001 * grad * grad, squares, grads)
        rate, scale = 2e-3 / (1 - 0.9**count), (1 - 0.999**count) ** -0.5
        weights = each(
            lambda w, mean, square: w - rate * mean / (jnp.sqrt(square) * scale + 1e-8), weights, means, squares
        )
        return (weights, each(lambda old, new: old + 0.05 * (new - old), target, weights), means, squares, count), None
