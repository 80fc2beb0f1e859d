"""Write a run's policy as one ONNX file."""

import dataclasses
from pathlib import Path
from typing import Any

from gpusim.evaluation.problem import Problem
from gpusim.policy.codec import Codec
from gpusim.rl.export import export_onnx, input_names
from gpusim.rl.learners import own_network
from gpusim.rl.policy import policy_from_saved
from gpusim.settings.env import SpotTraceSettings
from gpusim.settings.fields import Range
from gpusim.settings.run import EvalSettings, RunSettings, SloSettings
from gpusim.settings.workload import WorkloadSettings
from gpusim.sim.services import kind_named
from gpusim.storage.checkpoints import load_checkpoint
from gpusim.workloads.shapes import DAY_S

STAND_IN_STEPS = 1000


def export(run: str, trained_with: RunSettings, path: Path) -> list[str]:
    """Write the file, and return the names of its inputs."""
    saved = load_checkpoint(run)
    has_trace = trained_with.workload.kind == "trace"
    problem = without_trace(trained_with, saved["policy"]["codec"]) if has_trace else Problem.of(trained_with)
    policy = policy_from_saved(saved["policy"], actor=own_network(saved["policy"], problem))
    policy.codec = Codec.from_saved(saved["policy"]["codec"])  # No env stands behind the file to keep the limits.
    path.parent.mkdir(parents=True, exist_ok=True)
    export_onnx(policy, problem.make_env(), path, saved["progress"]["steps"])
    return input_names(policy, problem.spec.model)


def without_trace(settings: RunSettings, codec: dict[str, Any]) -> Problem:
    """Return the same fleet under a steady load.

    All that a policy takes from a trace is how much work a request is, and how many fill a replica. The anchor in
    the checkpoint gives both back.
    """
    env = dataclasses.replace(settings.env, sampler="torch", job_arrival_rate=1 / settings.env.step_s)
    env = kind_named(env.kind).stand_in(
        dataclasses.replace(env, spot_trace=SpotTraceSettings()), codec["anchor"]["slots"]
    )
    settings = dataclasses.replace(settings, eval=EvalSettings(), slo=SloSettings())
    load = WorkloadSettings(days=STAND_IN_STEPS * env.step_s / DAY_S)

    def steady(duration_steps: float) -> Problem:
        seconds = duration_steps * env.step_s
        duration = Range(seconds, seconds) if codec["anchor"].get("duration_steps") else seconds
        sizes: dict[str, Any] = {"duration_s": duration, "durations": "fixed", "job_gpus": (1,)}
        sized = load if kind_named(env.kind).service.is_episodic else dataclasses.replace(load, **sizes)
        return Problem.of(dataclasses.replace(settings, env=env, workload=sized))

    unit = steady(1)
    of_one_step = getattr(Codec.of(unit.spec).anchor, "queue_gpus", 0)
    return steady(codec["anchor"]["queue_gpus"] / of_one_step) if of_one_step else unit
