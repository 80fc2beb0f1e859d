"""Record a policy's steps as a demonstration file."""

from pathlib import Path

from gpusim.commands.inputs import read_inputs
from gpusim.commands.policies import resolve_policy
from gpusim.common.files import new_file
from gpusim.common.progress import ignore
from gpusim.rl.agents.demonstrations import Demonstrations
from gpusim.runtime.memory import require_memory
from gpusim.settings.run import RunSettings

BYTES_PER_TRANSITION = 600


def record(settings: RunSettings) -> tuple[Path, int]:
    """Record the policy, and return the file and the number of transitions in it."""
    path, inputs = new_file(settings.out or "demonstrations.npz"), read_inputs(settings, None)
    problem, transitions = inputs.problem, settings.record.steps * settings.env.num_envs
    inputs.warn(*problem.spec.notes)
    require_memory(transitions * BYTES_PER_TRANSITION, problem.runtime.device, "the recording", "lower record.steps")
    policy = resolve_policy(inputs, settings.record.policy)(ignore).policy(problem.spec)
    demonstrations = Demonstrations.record(problem.make_env(for_user=True), policy, settings.record.steps)
    path.parent.mkdir(parents=True, exist_ok=True)
    demonstrations.save(path, is_new=True)
    return path, transitions
