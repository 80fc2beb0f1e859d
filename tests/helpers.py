import torch

from gpusim.autoscalers.simple import QueueRule, Static
from gpusim.config import compose
from gpusim.evaluation.problem import Problem
from gpusim.policy.rule import RulePolicy
from gpusim.settings.workload import WorkloadSettings
from gpusim.training.loop import Training
from gpusim.workloads.readers import read_trace


def problem(*overrides):
    """Eager and on the CPU, unless the overrides say otherwise."""
    return Problem.of(compose(["device=cpu", "compile=false", *overrides]))


def trained(*overrides):
    training = Training(problem(*overrides))
    while training.share_done < 1:
        training.advance()
    return training


def static(gpus):
    """`gpus` is a number, or a tensor [candidates, 1]."""
    return RulePolicy(Static(), torch.as_tensor(gpus))


def queue_rule(extra_gpus, slots=1):
    return RulePolicy(QueueRule(), (torch.as_tensor(extra_gpus), torch.tensor(slots).double() if slots > 1 else None))


def read_file(path, **keys):
    return read_trace(WorkloadSettings(kind="trace", path=str(path), **keys))
