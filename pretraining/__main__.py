"""Train the `pretrained` policy on the first ten days of ServeGen's services, apart from those that are held out."""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import gpusim
from gpusim.autoscalers.pretrained import WEIGHTS
from gpusim.autoscalers.pretrained.features import FEATURES
from gpusim.commands.config import compose
from gpusim.rl.agents.learner import seeded_weights
from gpusim.rl.networks import mlp
from gpusim.settings.env import Routing
from gpusim.traces.trace import Bins
from gpusim.workloads.shapes import DAY_S
from gpusim.workloads.workload import Workload
from pretraining.fleets import ROUTED, Library, draw_fleet, stacked, widest_model
from pretraining.learner import Group, train
from pretraining.loads import DAYS, draw_load

HIDDEN = (64, 64)
LOADS, POOL_FACTOR = 768, 8  # A group draws its fleets from a pool that is this many times its size.
GROUPS: tuple[tuple[Sequence[Routing], int], ...] = ((ROUTED, 448), (("shared",), 64))  # They need separate models.
LINES = 20


def training_services(folder: Path) -> list[Bins]:
    """Return the fit days of the services that the task `servegen` trains on."""
    members = Workload.open(compose(["env=servegen", f"workload.paths='{folder}'"]).workload).members
    services = []
    for trace, is_held_out in members.values():
        if not is_held_out:
            bins = trace.bins
            assert bins.cvs is not None
            count = int(np.searchsorted(bins.edges, DAYS * DAY_S))
            services.append(Bins(bins.edges[: count + 1], bins.counts[:count], cvs=bins.cvs[:count]))
    return services


def pretrain(services: Sequence[Bins], updates: int, seed: int) -> dict[str, np.ndarray]:
    rng, started = np.random.default_rng(seed), time.process_time()
    library = Library([draw_load(services, rng) for _ in range(LOADS)], torch.Generator().manual_seed(seed))
    with seeded_weights(seed):
        network = mlp(FEATURES, 2, HIDDEN)
    groups = []
    for routings, count in GROUPS:
        pool = stacked([draw_fleet(routings, rng) for _ in range(POOL_FACTOR * count)])
        groups.append(Group(widest_model(routings[0]), pool, count, library, network))
    costs = []
    for update, cost in enumerate(train(network, groups, updates), 1):
        costs.append(cost)
        if update % max(1, updates // LINES) == 0:
            seconds = time.process_time() - started
            print(
                f"update {update:>6}  cost {statistics.geometric_mean(costs):6.2f} replicas  {seconds:5.0f} s",
                flush=True,
            )
            costs.clear()
    return {name: weight.numpy() for name, weight in network.state_dict().items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pretraining", description=__doc__)
    parser.add_argument("traces", type=Path, help="the folder of ServeGen's traces")
    parser.add_argument("--updates", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=WEIGHTS, help="the file to write; by default the shipped one")
    options = parser.parse_args()
    gpusim.keep_freed_memory()
    torch.set_num_threads(1)  # The sums of a gradient then have one order.
    np.savez(
        options.out, allow_pickle=False, **pretrain(training_services(options.traces), options.updates, options.seed)
    )


if __name__ == "__main__":
    main()
