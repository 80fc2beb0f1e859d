"""The functions of the public interface: a preset's name and overrides in, an env, a policy or a result out."""

import dataclasses
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from gpusim.commands import config
from gpusim.commands.config.earlier import names_earlier_run, settings_from_earlier
from gpusim.commands.config.effects import require_effect
from gpusim.commands.config.resume import is_resume, resumed_settings
from gpusim.commands.evaluator import Evaluator
from gpusim.commands.platform import fill_settings
from gpusim.commands.questions import problem_of
from gpusim.common.errors import GpusimError, log
from gpusim.common.progress import ignore
from gpusim.evaluation.problem import Problem
from gpusim.policy import Policy
from gpusim.settings.run import RunSettings
from gpusim.settings.workload import READING_KEYS
from gpusim.sim.env import ClusterEnv
from gpusim.traces.trace import Trace
from gpusim.workloads.workload import OwnWorkload

# Commands and readers are imported where they are used, since `make_env` needs none of their libraries.
if TYPE_CHECKING:
    from gpusim.commands.pull import PullResult
    from gpusim.commands.result import Result, TrainResult

PathLike = str | os.PathLike[str]


def make_env(
    name: str = "medium",
    num_envs: int | None = None,
    device: str | torch.device | None = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
    *,
    workload: OwnWorkload = None,
) -> ClusterEnv:
    """Build the env `name`. `overrides` takes the command line's keys; unset arguments take the config's defaults.

    `workload` is a load of your own: what `read_trace` returned, or a function from an array of seconds to the
    arrival rate then, in any unit.
    """
    given = {"env": name, "env.num_envs": num_envs, "device": device, "seed": seed}
    env = _problem("make_env", given, overrides, workload).make_env(for_user=True)
    env.is_seeded = seed is not None or any(override.startswith("seed=") for override in overrides)
    env.overrides = config.parse_overrides(overrides)
    return env


def make_evaluator(
    name: str = "medium",
    device: str | torch.device | None = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
    *,
    workload: OwnWorkload = None,
) -> Evaluator:
    """Score policies on the held-out arrivals of the env `name`. The arguments are those of `make_env`."""
    return Evaluator(
        _problem("make_evaluator", {"env": name, "device": device, "seed": seed}, overrides, workload).scored
    )


def make_policy(name: PathLike, env: ClusterEnv) -> Policy:
    """Return a policy for `env`: a rule, a rule with `_tuned` added, a manifest, a run folder, or another name.

    The others are `optimal`, `random` and `constant`. A rule takes its settings from the `rules.` overrides that
    the env was made with.
    """
    from gpusim.commands.inputs import inputs_of
    from gpusim.commands.policies import resolve_policy

    if not isinstance(env, ClusterEnv) or env.settings is None:
        raise GpusimError("make_policy needs the env that the policy will act in; pass one from gpusim.make_env")
    inputs = inputs_of(Problem.of_spec(env.settings, env.runtime, env.spec))
    return resolve_policy(inputs, os.fspath(name))(ignore).policy(env.spec)


def read_trace(path: PathLike, **keys: Any) -> Trace:
    """Read a traffic file. The keywords are the `workload.` keys, such as `values="rate"`."""
    from gpusim.traces import readers

    trace = readers.read_trace(
        config.validate({"workload": {**keys, "kind": "trace", "path": os.fspath(path)}}).workload
    )
    for warning in trace.warnings:
        log.warning(warning)
    return trace


def compare(
    name: str = "medium", overrides: Sequence[str] = (), *, workload: OwnWorkload = None, out: PathLike | None = None
) -> "Result":
    """Run `gpusim compare` on the env `name`. Nothing is written without `out`, or until `result.save(folder)`."""
    from gpusim.commands.compare import compare

    return compare(_settings("compare", {"env": name, "out": out}, overrides, workload), workload)


def score(
    policy: Policy,
    env: str,
    overrides: Sequence[str] = (),
    *,
    label: str = "policy",
    workload: OwnWorkload = None,
    out: PathLike | None = None,
) -> "Result":
    """Score `policy(obs)` under the benchmark's protocol, as `compare` would. The result names it `policy`.

    For `aggregate`, `label` names the algorithm, and the override `seed=` says which training run this is.
    """
    from gpusim.commands.score import PROTOCOL_SEED, score

    if not isinstance(env, str):
        raise GpusimError("score takes the name of an env, such as 'surge'; give its other keys as overrides")
    given = {"env": env, "out": out, "eval.seed": PROTOCOL_SEED}
    return score(policy, label, _settings("compare", given, overrides, workload), workload)


def tune(
    name: str = "inference", overrides: Sequence[str] = (), *, workload: OwnWorkload = None, out: PathLike | None = None
) -> "Result":
    """Run `gpusim tune`, with the arguments of `compare`."""
    from gpusim.commands.tune import tune

    return tune(_settings("tune", {"env": name, "out": out}, overrides, workload), workload)


def check(
    name: str = "inference", overrides: Sequence[str] = (), *, workload: OwnWorkload = None, out: PathLike | None = None
) -> "Result":
    """Run `gpusim check`, with the arguments of `compare`. `overrides` must give `current` and `observed`."""
    from gpusim.commands.check import check

    return check(_settings("check", {"env": name, "out": out}, overrides, workload), workload)


def train(
    name: str | None = None, overrides: Sequence[str] = (), *, workload: OwnWorkload = None, out: PathLike | None = None
) -> "TrainResult":
    """Run `gpusim train`, with the arguments of `compare`. Checkpoints and logs during the run need `out`.

    With no `name` the env is `medium`, or that of the run in `resume=`. Under `torchrun` only rank 0 has a result,
    and the other ranks exit when training ends.
    """
    from gpusim.commands.train import train

    result = train(_settings("train", {"env": name, "out": out}, overrides, workload), workload)
    if result is None:
        raise SystemExit(0)
    return result


def pull(url: str, selector: str = "", overrides: Sequence[str] = (), *, out: PathLike | None = None) -> "PullResult":
    """Run `gpusim pull`. `overrides` takes the other `pull.` keys, and `env`. Nothing is written without `out`."""
    from gpusim.commands.pull import pull

    return pull(_settings("pull", {"pull.url": url, "pull.selector": selector or None, "out": out}, overrides, None))


def aggregate(runs: PathLike) -> dict[str, Any]:
    """Return the dict that `gpusim aggregate` writes to `aggregate.json`. Nothing is written."""
    from gpusim.commands.aggregate import aggregate

    return aggregate(os.fspath(runs))


def _problem(caller: str, given: dict[str, Any], overrides: Sequence[str], workload: OwnWorkload) -> Problem:
    filled = fill_settings(_settings(caller, given, overrides, workload), workload)
    problem = problem_of(filled, workload)
    for note in filter(None, (filled.note, *problem.spec.notes)):
        log.warning(note)
    return problem


def _settings(caller: str, given: dict[str, Any], overrides: Sequence[str], workload: OwnWorkload) -> RunSettings:
    if isinstance(overrides, str):
        raise GpusimError(f"overrides must be a list of strings; write overrides=[{overrides!r}]")
    if not (workload is None or isinstance(workload, Trace) or callable(workload)):
        raise GpusimError("workload= takes a function of time, or a file as gpusim.read_trace(path) returns it")
    overrides = [*(f"{key}={value}" for key, value in given.items() if value is not None), *overrides]
    settings = as_run = _compose(overrides, workload, may_resume=caller == "train")
    if callable(workload):  # A function takes the place of a shape, as a plug-in does.
        shape = dataclasses.replace(
            settings.workload, kind="poisson", path=None, paths=None, plugin={"_target_": "workload"}
        )
        as_run = dataclasses.replace(settings, workload=shape)
    if settings.fail_on_miss and caller in ("compare", "tune"):
        raise GpusimError("fail_on_miss sets the exit status of a command; remove it, and read the result's `misses`")
    require_effect(caller, config.parse_overrides(overrides), [as_run])
    return settings


def _compose(overrides: list[str], workload: OwnWorkload, may_resume: bool) -> RunSettings:
    if is_resume(overrides):
        if not may_resume:
            raise GpusimError("only gpusim.train can resume; remove resume=")
        return resumed_settings(overrides, has_workload=workload is not None)
    if names_earlier_run(overrides) and not may_resume:
        if isinstance(workload, Trace):
            raise GpusimError("with run=, name other traffic by workload.path= in the overrides, and not by workload=")
        overrides = [each for each in overrides if each not in ("env=medium", "env=inference")]  # the defaults
        return settings_from_earlier(overrides, has_workload=workload is not None)
    if isinstance(workload, Trace):
        return _with_trace(overrides, workload)
    return config.compose(overrides)


def _with_trace(overrides: list[str], trace: Trace) -> RunSettings:
    """Return settings that keep the keys that the trace was read with, so that a run folder can read it again."""
    changed = {
        key.removeprefix("workload.") for key in config.parse_overrides(overrides) if key.startswith("workload.")
    }
    settings = config.compose([f"workload.path={trace.settings.path}", *overrides])
    values = {key: getattr(settings.workload, key) for key in changed}
    for key in changed & READING_KEYS:
        if values[key] != getattr(trace.settings, key):
            raise GpusimError(f"workload.{key} says how a file is read, and this one has been; give it to read_trace")
    return dataclasses.replace(settings, workload=dataclasses.replace(trace.settings, **values))
