"""From Hydra overrides to checked settings, and from settings to an env."""

import dataclasses
import difflib
import re
import sys
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hydra
import pydantic
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gpusim.errors import GpusimError
from gpusim.settings.agent import AgentSettings
from gpusim.settings.run import RunSettings

if TYPE_CHECKING:
    import torch

    from gpusim.evaluation.evaluator import Evaluator
    from gpusim.evaluation.problem import Problem
    from gpusim.sim.env import ClusterEnv
    from gpusim.workloads.shapes import Shape

_PACKAGE = Path(__file__).resolve().parent
CONF_DIR = next(path for path in (_PACKAGE / "conf", _PACKAGE.parent / "conf") if path.is_dir())
GROUPS = ("env", "workload", "buffer", "agent")
# Values of these keys are the user's own text, such as "load (1).csv", and never Hydra syntax.
_TEXT_KEY = re.compile(
    r"out|resume|run|current|record\.policy|train\.demonstrations|workload\.(path|series|\w+_column)"
)


def make_env(
    name: str = "medium",
    num_envs: int | None = None,
    device: "str | torch.device | None" = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
    *,
    workload: "Shape | None" = None,
) -> "ClusterEnv":
    """Build the env `name`. `overrides` takes the command line's keys; unset arguments take the config's defaults.

    `workload` is a load of your own: a function from an array of seconds to the arrival rate then, in any unit.
    """
    problem = _problem({"env": name, "env.num_envs": num_envs, "device": device, "seed": seed}, overrides, workload)
    return problem.make_env(problem.runtime)


def make_evaluator(
    name: str = "medium",
    device: "str | torch.device | None" = None,
    seed: int | None = None,
    overrides: Sequence[str] = (),
    *,
    workload: "Shape | None" = None,
) -> "Evaluator":
    """Score policies on the held-out arrivals of the env `name`. The arguments are those of `make_env`."""
    from gpusim.evaluation.evaluator import Evaluator

    problem = _problem({"env": name, "device": device, "seed": seed}, overrides, workload)
    return Evaluator(problem.scored, problem.settings.slo.p95_wait_s)


def _problem(given: dict[str, Any], overrides: Sequence[str], shape: "Shape | None") -> "Problem":
    from gpusim.evaluation.problem import Problem

    if isinstance(overrides, str):
        raise GpusimError(f"overrides must be a list of strings; write overrides=[{overrides!r}]")
    settings = compose([*(f"{key}={value}" for key, value in given.items() if value is not None), *overrides])
    return Problem.of(settings, shape=shape)


def compose(overrides: Sequence[str] = (), config_dir: str | None = None) -> RunSettings:
    """`config_dir` is a folder of the user's own group files, searched after the shipped ones."""
    with _own_hydra():
        return validate(hydra.compose("config", [*prepare(overrides), *_search_path(config_dir)]))


def expand_sweep(overrides: list[str], config_dir: str | None = None) -> list[RunSettings]:
    """The settings of every job in a sweep."""
    with _own_hydra():
        (jobs,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)
        return [validate(hydra.compose("config", [*job, *_search_path(config_dir)])) for job in jobs]


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    with _own_hydra():
        return {
            each.key_or_group: each.value() for each in OverridesParser.create().parse_overrides(prepare(overrides))
        }


def prepare(overrides: Sequence[str], sweep: bool = False) -> list[str]:
    """Quote free text, and let a file imply `workload=trace`."""
    prepared = []
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise GpusimError(f"cannot read '{override}'; write settings as key=value, such as env=medium")
        is_plain = value == "null" or value[:1] in "'\"" or (value.isdigit() and key.endswith("_column"))
        if _TEXT_KEY.fullmatch(key) and not is_plain and not (sweep and ("," in value or "${" in value)):
            override = f"{key}={_quoted(value.replace('${', chr(92) + '${'))}"
        prepared.append(override)
    keys = {override.partition("=")[0] for override in overrides}
    return ["workload=trace", *prepared] if "workload.path" in keys and "workload" not in keys else prepared


def validate(config: DictConfig | dict[str, Any]) -> RunSettings:
    plain = OmegaConf.to_container(config, resolve=True) if isinstance(config, DictConfig) else config
    try:
        return pydantic.TypeAdapter(RunSettings).validate_python(plain)
    except pydantic.ValidationError as error:
        raise GpusimError(_explain_invalid(error)) from None


def _register_defaults() -> None:
    """Give Hydra the dataclasses' defaults as plain nodes, so that each default is written once."""
    store, defaults = ConfigStore.instance(), dataclasses.asdict(RunSettings())
    # The env's defaults come first of all, so that an agent's file can change them.
    store.store("base", {key: value for key, value in defaults.items() if key == "env" or key not in GROUPS})
    for group in ("workload", "buffer"):
        store.store("base", defaults[group], group=group, package=group)
    for agent in typing.get_args(typing.get_args(AgentSettings)[0]):
        store.store(f"base_{agent().name}", dataclasses.asdict(agent()), group="agent", package="agent")
    OmegaConf.register_new_resolver("sweep_folder", lambda out, default: out or default, replace=True)


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Compose from gpusim's folder, even inside somebody else's Hydra application."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            yield
    except (HydraException, OmegaConfBaseException) as error:
        raise GpusimError(explain(error)) from None
    except yaml.YAMLError as error:
        raise GpusimError(f"a config file is not valid YAML: {' '.join(str(error).split())}") from None
    finally:
        GlobalHydra.instance().hydra = theirs


def _search_path(config_dir: str | None) -> list[str]:
    if config_dir is None:
        return []
    if not Path(config_dir).is_dir():
        raise GpusimError(f"there is no folder {config_dir}; check --config-dir")
    if (folder := str(Path(config_dir).resolve())) not in sys.path:
        sys.path.append(folder)  # so that a `_target_` can name a module that lies there
    return [f"hydra.searchpath=[{_quoted(f'file://{folder}')}]"]


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def explain(error: Exception) -> str:
    first_line = str(error).strip().splitlines()[0]
    if isinstance(error, OverrideParseException):
        return f"cannot read '{error.override}'; write key=value, with quotes around a value that has symbols in it"
    if match := re.search(r"Could not find 'hydra/launcher/(joblib|submitit)", first_line):
        return f"that launcher is not installed; run: pip install 'gpusim[{match[1]}]'"
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.partition("/")
        return (
            f"there is no {group}={name}; choose from {', '.join(o for o in error.options if not o.startswith('base'))}"
        )
    if match := re.match(r"Could not override '(.+?)'", first_line):
        return _unknown_key(match[1])
    if first_line.startswith("Ambiguous value"):
        return f"{first_line}; add --multirun to sweep, or write a list as [a,b]"
    return first_line


def _explain_invalid(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    known = set(_all_keys())
    path = [str(part) for part in problem["loc"]]
    if path[:1] == ["agent"]:
        del path[1:2]  # the tag of the union
    if problem["type"] == "unexpected_keyword_argument":
        return _unknown_key(".".join(path))
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = "write a list, as in [a,b]" if problem["type"] == "tuple_type" else message
    key = next((key for end in range(len(path), 0, -1) if (key := ".".join(path[:end])) in known), None)
    if key is None:
        return message if problem["type"] == "value_error" else f"{'.'.join(path)} is not valid: {message}"
    return f"{key}={problem['input']} is not valid: {message}"


def _unknown_key(key: str) -> str:
    if key.startswith("agent.") and key in _all_keys():
        return f"the chosen agent has no setting {key}; remove it, or choose another agent="
    close = difflib.get_close_matches(key, [*_all_keys(), *GROUPS], n=1, cutoff=0.7)
    return f"unknown setting {key}; " + (f"did you mean {close[0]}?" if close else "list the settings with --cfg job")


def _all_keys() -> list[str]:
    def keys(node: dict[str, Any], prefix: str) -> Iterator[str]:
        for name, value in node.items():
            yield from keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]

    agents = typing.get_args(typing.get_args(AgentSettings)[0])
    return [key for agent in agents for key in keys(dataclasses.asdict(RunSettings(agent=agent())), "")]


_register_defaults()
