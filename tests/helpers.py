import dataclasses
import functools
import re

import torch
import yaml

from gpusim.autoscalers.simple import QueueRule, Static
from gpusim.commands.config import compose, validate
from gpusim.commands.inputs import inputs_of
from gpusim.commands.policies import resolve_policy
from gpusim.common.errors import GpusimError
from gpusim.common.progress import ignore
from gpusim.evaluation.problem import Problem
from gpusim.policy.rule import RulePolicy
from gpusim.rl.training import Training
from gpusim.settings.workload import WorkloadSettings
from gpusim.tuning.choice import confirm
from gpusim.tuning.search import search


def problem(*overrides):
    """Eager and on the CPU, unless the overrides say otherwise."""
    overrides = ("device=cpu", "compile=false", *overrides)
    try:
        settings = _quickly(overrides)
    except GpusimError:  # some keys are valid only together
        settings = compose(overrides)
    return Problem.of(settings)


def _quickly(overrides):
    """Composing takes a tenth of a second, so plain values are set here, on what the others composed before."""
    last = {each.partition("=")[0]: each for each in overrides}
    plain = [each for each in last.values() if re.fullmatch(r"(\w+\.\w+|seed)=(-?\d+(\.\d+)?|true|false)", each)]
    stored = dataclasses.asdict(_composed(*(each for each in last.values() if each not in plain)))
    for each in plain:
        *group, key = each.partition("=")[0].split(".")
        (stored[group[0]] if group else stored)[key] = yaml.safe_load(each.partition("=")[2])
    return validate(stored)


@functools.cache
def _composed(*overrides):
    return compose(overrides)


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
