"""`gpusim record`"""

from pathlib import Path

from gpusim.agents.demonstrations import Demonstrations
from gpusim.cli.lineup import Lineup
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.runtime.memory import require_memory
from gpusim.settings.run import RunSettings

BYTES_PER_TRANSITION = 600


def run(settings: RunSettings) -> None:
    path = Path(settings.out or "demonstrations.npz").expanduser()
    if path.exists():
        raise GpusimError(f"{path} already exists; choose another out=")
    problem, transitions = Problem.of(settings), settings.record.steps * settings.env.num_envs
    require_memory(transitions * BYTES_PER_TRANSITION, problem.runtime.device, "the recording", "lower record.steps")
    policy = Lineup(problem).policy(settings.record.policy)
    demonstrations = Demonstrations.record(problem.make_env(problem.runtime), policy, settings.record.steps)
    path.parent.mkdir(parents=True, exist_ok=True)
    demonstrations.save(path)
    print(f"Wrote {transitions:,} transitions of {settings.record.policy} to {path}")
