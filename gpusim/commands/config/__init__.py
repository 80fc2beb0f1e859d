"""Turn Hydra overrides into checked settings."""

import copy
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

import hydra
import pydantic
import yaml
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from gpusim.commands.config.messages import GROUPS, explain, explain_invalid
from gpusim.common.errors import GpusimError
from gpusim.common.plugins import make_importable
from gpusim.settings.agent import AGENTS, BufferSettings, OffPolicySettings, OwnAgentSettings
from gpusim.settings.env import PRESET_VERSIONS
from gpusim.settings.run import RunSettings

_PACKAGE = Path(__file__).resolve().parents[2]
CONF_DIR = next(path for path in (_PACKAGE / "conf", _PACKAGE.parent / "conf") if path.is_dir())
# Values of these keys are the user's own text, such as "load (1).csv", and never Hydra syntax.
_TEXT_KEY = re.compile(
    r"out|resume|runs?|current|observed|benchmarks|record\.policy|train\.demonstrations|env\.profile"
    r"|(workload|env\.spot_trace)\.(paths?|series|where|\w+_column)|pull\.(url|selector|end|queries\.\w+)"
    r"|serve\.(policy|prometheus|selector|deployment|namespace|host|image|queries\.\w+)"
)
_LIST = re.compile(r"\[([^][]*)\]")
_ITEM = re.compile(r"""'[^']*'|"[^"]*"|[^,\s](?:\\.|[^,])*""")
_SWEEP_SYNTAX = re.compile(r"^(choice|range|glob|sort|shuffle|interval|tag|str|int)\(|\$\{")
_FILE_LISTS = ("workload.paths", "workload.services", "workload.held_out")
_IMPLIED = {"workload.path": "workload=trace", "workload.paths": "workload=trace", "agent._target_": "agent=base"}


def compose(overrides: Sequence[str] = (), config_dir: str | None = None) -> RunSettings:
    """Return the settings. `config_dir` holds the user's own group files, and is searched after the shipped ones."""
    return _settings(prepare(overrides), config_dir)


def expand_sweep(overrides: list[str], config_dir: str | None = None) -> list[RunSettings]:
    """Return the settings of every job in a sweep."""
    with _own_hydra():
        (jobs,) = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(overrides), None)
    return [_settings(job, config_dir) for job in jobs]


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    with _own_hydra():
        return {each.key_or_group: each.value() for each in map(_parsed, prepare(overrides))}


def prepare(overrides: Sequence[str], sweep: bool = False) -> list[str]:
    """Quote free text, and choose the groups that keys imply."""
    prepared = []
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals and not key.startswith("~"):
            raise GpusimError(f"cannot read '{override}'; write settings as key=value, such as env=medium")
        is_list = key in _FILE_LISTS and value.startswith("[") and value.endswith("]")
        if is_list and not sweep:  # A pattern may have brackets of its own.
            override = f"{key}=[{_quoted_items(value[1:-1])}]"
        elif key == "policies" or is_list:
            override = f"{key}={_LIST.sub(lambda found: f'[{_quoted_items(found[1])}]', value)}"
        elif _TEXT_KEY.fullmatch(key) and not _is_plain(key, value):
            if not (sweep and ("," in value or "${" in value)):
                override = f"{key}={_quoted(value.replace('${', chr(92) + '${'))}"
            elif not _SWEEP_SYNTAX.search(value):
                override = f"{key}={_quoted_items(value, key)}"
        prepared.append(f"++{override}" if key in ("agent._target_", "buffer._target_") else override)
    keys = {override.partition("=")[0].lstrip("+") for override in overrides}
    implied = (choice for key, choice in _IMPLIED.items() if key in keys and key.partition(".")[0] not in keys)
    return [*dict.fromkeys(implied), *prepared]


def validate(config: DictConfig | dict[str, Any]) -> RunSettings:
    plain = OmegaConf.to_container(config, resolve=True) if isinstance(config, DictConfig) else config
    assert isinstance(plain, dict)
    groups = {"agent": OwnAgentSettings, "buffer": BufferSettings}
    plain = plain | {group: _with_plugin(plain[group], kind) for group, kind in groups.items() if group in plain}
    try:
        return pydantic.TypeAdapter(RunSettings).validate_python(plain)
    except pydantic.ValidationError as error:
        raise GpusimError(explain_invalid(error)) from None


def _settings(prepared: list[str], config_dir: str | None) -> RunSettings:
    with _own_hydra():
        config = _with_plain_values(prepared) if config_dir is None else None
        settings = validate(config or hydra.compose("config", [*prepared, *_search_path(config_dir)]))
    given = {each.partition("=")[0].lstrip("+") for each in prepared}
    if config_dir is not None and settings.assumed and settings.env.preset in PRESET_VERSIONS:
        shipped = compose([f"env={settings.env.preset}"])  # The user's own file gives what it changes.
        given |= {key for key in settings.assumed if attrgetter(key)(settings) != attrgetter(key)(shipped)}
    return with_given(settings, given)


def with_given(settings: RunSettings, given: Collection[str]) -> RunSettings:
    """Return the settings with the given keys no longer assumed, unless the list itself is given."""
    assumed = tuple(key for key in settings.assumed if key not in given or "assumed" in given)
    return dataclasses.replace(settings, assumed=assumed)


def _with_plain_values(prepared: list[str]) -> dict[str, Any] | None:
    """Return the config, or None if an override does more than choose a group's file or replace one value.

    Hydra takes a fifth of a second to compose, so each choice of files is composed only once.
    """
    parsed = [_parsed(line) for line in prepared]
    if any(each.type != OverrideType.CHANGE or each.is_sweep_override() or each.package for each in parsed):
        return None
    choices = tuple(line for group in GROUPS for line in prepared if _parsed(line).key_or_group == group)
    config = copy.deepcopy(_composed(choices, tuple(path.stat().st_mtime_ns for path in CONF_DIR.rglob("*.yaml"))))
    for each in (each for each in parsed if each.key_or_group not in GROUPS):
        *groups, name = each.key_or_group.split(".")
        node = functools.reduce(lambda node, group: node.get(group) if isinstance(node, dict) else None, groups, config)
        if not isinstance(node, dict) or name not in node or isinstance(node[name], dict):
            return None
        if isinstance(node[name], list | tuple) and isinstance(each.value(), dict):  # Hydra refuses to merge these.
            return None
        node[name] = each.value()
    return None if "${" in repr(config) else config  # Only Hydra resolves an interpolation.


@functools.lru_cache(1024)
def _parsed(override: str) -> Override:
    return OverridesParser.create().parse_overrides([override])[0]


@functools.lru_cache(256)
def _composed(choices: tuple[str, ...], file_times: tuple[int, ...]) -> Any:
    """Compose these choices of files. `file_times` is part of the cache's key, so that an edited file is read again."""
    return OmegaConf.to_container(hydra.compose("config", list(choices)))


def _with_plugin(node: Any, kind: type) -> Any:
    """Move a `_target_`, and the keys beside it that are not gpusim's settings, under `plugin` as its arguments."""
    if not isinstance(node, dict) or "_target_" not in node:
        return node
    known = {field.name for field in dataclasses.fields(kind)} - {"plugin"}
    name = {"name": str(node["_target_"]).rpartition(".")[2]} if "name" in known else {}
    plugin = {key: value for key, value in node.items() if key not in known | {"plugin"}}
    return name | {key: value for key, value in node.items() if key in known} | {"plugin": plugin}


def _register_defaults() -> None:
    """Give Hydra the dataclasses' defaults as plain nodes, so that each default is written once."""
    store, defaults = ConfigStore.instance(), dataclasses.asdict(RunSettings())
    # The env's defaults come first of all, so that an agent's file can change them.
    store.store("base", {key: value for key, value in defaults.items() if key == "env" or key not in GROUPS})
    for group in ("workload", "buffer"):
        store.store("base", defaults[group], group=group, package=group)
    # A user's own agent builds on agent=base.
    store.store("base", dataclasses.asdict(OffPolicySettings()), group="agent", package="agent")
    for agent in AGENTS:
        store.store(f"base_{agent().name}", dataclasses.asdict(agent()), group="agent", package="agent")
    OmegaConf.register_new_resolver("sweep_folder", _sweep_folder, replace=True)


def _sweep_folder(out: str | None, default: str) -> str:
    return str(Path(out or default).expanduser())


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
    make_importable(config_dir)
    return [f"hydra.searchpath=[{_quoted(f'file://{Path(config_dir).resolve()}')}]"]


def _is_plain(key: str, value: str) -> bool:
    """Return whether the value needs no quotes, because it is null, already quoted, or the number of a column."""
    return value == "null" or value[:1] in "'\"" or (value.isdigit() and key.endswith("_column"))


def _quoted_items(text: str, key: str = "") -> str:
    """Quote each item of a comma-separated list. An item that the user has quoted or escaped stays as it is."""
    items = (item.strip() for item in _ITEM.findall(text))
    return ",".join(item if _is_plain(key, item) or "\\" in item else _quoted(item) for item in items)


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


_register_defaults()
