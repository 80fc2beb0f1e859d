"""Train an agent, and score it beside the rules."""

import copy
import dataclasses
from pathlib import Path

from gpusim.commands.inputs import inputs_of
from gpusim.commands.platform import fill_settings
from gpusim.commands.policies import beside_agent
from gpusim.commands.questions import problem_of
from gpusim.commands.result import TrainResult, in_run_folder
from gpusim.commands.services import plan_scoring
from gpusim.common.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.report.verdict import with_verdict
from gpusim.rl.policy import policy_from_saved
from gpusim.rl.training import Training
from gpusim.runtime.ranks import joined
from gpusim.settings.agent import OwnAgentSettings
from gpusim.settings.run import RunSettings
from gpusim.storage.checkpoints import load_checkpoint
from gpusim.storage.folder_lock import RunFolderLock, continued
from gpusim.workloads.workload import OwnWorkload

RESULTS = ("summary.json", "report.html", "timeline.csv")  # The summary is moved first, as it marks a finished run.


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended training early. If the run has a folder, its checkpoint is up to date."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__("Stopped." if folder is None else f"Stopped and saved in {folder}.")
        self.folder = folder


def train(settings: RunSettings, workload: OwnWorkload = None, always_save: bool = False) -> TrainResult | None:
    """Train and score the agent. Under `torchrun`, only rank 0 scores and gets a result."""
    settings = settings if callable(workload) else continued(settings)
    return in_run_folder(settings, "train", always_save, lambda lock: _train(settings, workload, lock))


def _train(settings: RunSettings, workload: OwnWorkload, lock: RunFolderLock) -> TrainResult | None:
    saved = load_checkpoint(settings.resume) if settings.resume and _has_results(settings.resume) else None
    with joined(settings.device) as ranks:
        filled = fill_settings(settings, workload)
        problem = problem_of(filled, workload)
        if ranks.rank > 0:
            Training(problem, None, saved, ranks).run(None)
            return None
        inputs, agent = inputs_of(problem, filled.current, filled.note), settings.agent.name
        others = beside_agent(inputs)
        if agent in others:
            raise GpusimError(f"the agent has the name of the policy {agent}; give it another agent.name")
        inputs.warn(*problem.spec.notes)
        scoring = plan_scoring(inputs, others)
        if settings.split == "all" and problem.spec.timeline is not None:
            inputs.warn(f"with split=all, {agent} is scored on the days that it trains on too, which flatters it")
        inputs.warn(_why_slo_is_ignored(problem))
        training = Training(problem, inputs.optimum, saved, ranks)
        lock.set_aside(RESULTS + ("policy.onnx",) * (training.share_done < 1))
        folder = lock.open(agent, problem.has_python_workload, filled.settings)
        if not training.run(folder):
            raise Stopped(folder)

    summary, contents = scoring({agent: training.learner.policy.eval()})
    summary, curve = summary | {"agent": agent, "steps": training.progress.steps}, training.progress.curve
    contents = dataclasses.replace(contents, curves={agent: curve}, checkpoint=training.last_checkpoint)
    saved_policy, actor = copy.deepcopy((training.last_checkpoint["policy"], training.learner.policy.actor))
    policy = policy_from_saved(saved_policy, problem.runtime.device, actor)
    return TrainResult(with_verdict(summary), contents, policy, curve)


def _why_slo_is_ignored(problem: Problem) -> str | None:
    """Return a warning if the agent does not train for the SLO. A user's own agent is given its cost."""
    agent = problem.settings.agent
    if not problem.slo or problem.settings.learns_slo or isinstance(agent, OwnAgentSettings):
        return None
    fix = "a new run of agent=bptt, with agent.constrained=true, learns to meet it"
    if problem.settings.workload.paths:
        fix = "agent=bptt learns to meet one on a single service, which workload.path names"
    elif not problem.spec.model.service.is_differentiable:
        fix = "no built-in agent learns to meet one on this env, but `gpusim tune` finds a rule that does"
    return f"{agent.name} trains for the return, and the SLO only judges it afterwards; {fix}"


def _has_results(run: str) -> bool:
    """Return whether the run has more than its settings. One that was killed before a checkpoint starts again."""
    return any(path.suffix in (".pt", ".json") for path in Path(run).expanduser().iterdir())
