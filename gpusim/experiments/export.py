"""Write a run's policy as one ONNX file."""

from pathlib import Path

from gpusim.evaluation.problem import Problem
from gpusim.experiments.folders import read_config
from gpusim.export import export_onnx, input_names
from gpusim.files import load_checkpoint
from gpusim.policy.learned import policy_from_saved
from gpusim.settings.run import RunSettings
from gpusim.training.learners import own_network


def export(run: str, trained_with: RunSettings, path: Path) -> list[str]:
    """-> the names of the file's inputs."""
    saved, problem = load_checkpoint(run), Problem.of(trained_with)
    if not read_config(run).get("python_workload"):  # a function's load is not stored, and no feature depends on it
        problem.spec.require_same_load(saved["load"])
    policy = policy_from_saved(saved["policy"], actor=own_network(saved["policy"], problem))
    path.parent.mkdir(parents=True, exist_ok=True)
    export_onnx(policy, problem.make_env(), path)
    return input_names(policy, problem.spec.params)
