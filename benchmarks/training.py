"""Time whole DQN training (collect, store, sample and update), beside a jitted JAX program of the same sizes."""

from functools import partial
from typing import Any

from benchmarks.peers import Unavailable
from benchmarks.timing import Clock, Rates
from gpusim.commands.config import compose
from gpusim.evaluation.problem import Problem
from gpusim.rl.training import Training
from gpusim.runtime.threads import threads_for

ITERATIONS = 16  # One call runs this many iterations.
CAPACITY, UPDATES, HIDDEN = 512, 4, (64, 64)
Modes = dict[str, str]  # Each contender has its value of `compile=`.
MODES = {"gpusim": "true", "gpusim, eager": "false"}


def transitions(clock: Clock, clusters: int, batch: int, skipped: dict[str, str], modes: Modes = MODES) -> Rates:
    capacity = min(CAPACITY, max(4, 2**24 // clusters))
    overrides = ["env=hard", "env.sampler=table", f"device={clock.device}", f"env.num_envs={clusters}"]
    overrides += [f"agent.batch_size={batch}", f"buffer.capacity={capacity}", f"agent.updates_per_step={UPDATES}"]
    overrides += [f"train.total_steps={3000 * clusters}"]  # `auto` decides as in a run of the default length.
    contenders: dict[str, Any] = {}
    for name, mode in modes.items():
        training = Training(Problem.of(compose([*overrides, f"compile={mode}"])))
        contenders[name] = (partial(_iterate, training), ITERATIONS * clusters)
    try:
        from benchmarks.peers.jax_dqn import JaxDQN

        peer = JaxDQN(clock.device, clusters, capacity, batch, UPDATES, HIDDEN)
        contenders["JAX"] = (partial(peer.train, ITERATIONS), ITERATIONS * clusters)
    except (ImportError, Unavailable) as reason:
        skipped["JAX's DQN"] = str(reason)
    return clock.rates(contenders)


def _iterate(training: Training) -> None:
    with threads_for(training.layer_elements):  # A real run chooses its threads in this way.
        for _ in range(ITERATIONS):
            training.learner.advance(0.5)
