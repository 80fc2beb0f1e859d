import torch

from gpusim.autoscalers.simple import QueueRule, Static
from gpusim.commands.config import compose
from gpusim.commands.inputs import inputs_of
from gpusim.commands.policies import resolve_policy
from gpusim.common.progress import ignore
from gpusim.evaluation.problem import Problem
from gpusim.policy.rule import RulePolicy
from gpusim.rl.training import Training
from gpusim.settings.env import PRESET_VERSIONS
from gpusim.settings.workload import WorkloadSettings
from gpusim.tuning.choice import confirm
from gpusim.tuning.search import search

IDEAL = (
    "eval.routing=shared",
    "workload.arrival_cv=1",
    "env.metric_delay_s=0",
    "env.grace_s=1e9",
    "env.cold_start_sigma=0",
)
PRESETS = [name for name in PRESET_VERSIONS if name != "servegen"]  # These need no files.
FACTS = ("workload.duration_s=2", "env.slots_per_gpu=16", "env.gpus_per_replica=1")  # `tune` and `check` ask for these.


def problem(*overrides):
    """Eager and on the CPU, unless the overrides say otherwise."""
    return Problem.of(compose(("device=cpu", "compile=false", *overrides)))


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
    from gpusim.traces.readers import read_trace  # It needs polars, which `make gpu-check` does without.

    return read_trace(WorkloadSettings(kind="trace", path=str(path), **keys))


def policy_named(built, name):
    return resolve_policy(inputs_of(built), name)(ignore).policy(built.spec)


def tune(built, base):
    return confirm(built, search(built, base))


def without(overrides, *prefixes):
    """Leave out the keys that a command would refuse, since they change nothing there."""
    return [each for each in overrides if not each.startswith(prefixes)]


def for_scoring(overrides):
    return without(overrides, "agent.", "buffer.", "train.")
