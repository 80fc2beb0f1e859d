"""An env or an evaluator, from a preset's name and overrides."""

from collections.abc import Sequence
from typing import Any

import torch

from gpusim.config import compose
from gpusim.errors import GpusimError
from gpusim.evaluation.evaluator import Evaluator
from gpusim.evaluation.problem import Problem
from gpusim.sim.env import ClusterEnv
from gpusim.workloads.shapes import Shape


def make_env(
    name: str = "medium",
    num_envs: int | None = None,
    device: str | torch.device | None = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
    *,
    workload: Shape | None = None,
) -> ClusterEnv:
    """Build the env `name`. `overrides` takes the command line's keys; unset arguments take the config's defaults.

    `workload` is a load of your own: a function from an array of seconds to the arrival rate then, in any unit.
    """
    problem = _problem({"env": name, "env.num_envs": num_envs, "device": device, "seed": seed}, overrides, workload)
    return problem.make_env(problem.runtime)


def make_evaluator(
    name: str = "medium",
    device: str | torch.device | None = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
    *,
    workload: Shape | None = None,
) -> Evaluator:
    """Score policies on the held-out arrivals of the env `name`. The arguments are those of `make_env`."""
    problem = _problem({"env": name, "device": device, "seed": seed}, overrides, workload)
    return Evaluator(problem.scored, problem.settings.slo.p95_wait_s)


def _problem(given: dict[str, Any], overrides: Sequence[str], shape: Shape | None) -> Problem:
    if isinstance(overrides, str):
        raise GpusimError(f"overrides must be a list of strings; write overrides=[{overrides!r}]")
    settings = compose([*(f"{key}={value}" for key, value in given.items() if value is not None), *overrides])
    return Problem.of(settings, shape=shape)
