"""Write docs/reference/settings.md from the fields of gpusim.settings, their `#:` comments and the files in conf/."""

import dataclasses
import inspect
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

import yaml

from gpusim.settings.agent import AGENTS, OwnAgentSettings
from gpusim.settings.fields import Column, PerCluster, Plugin, PositiveOrRange
from gpusim.settings.rules import Measured, Signal
from gpusim.settings.run import RunSettings

PAGE = Path(__file__).parent / "reference" / "settings.md"
CONF = Path(__file__).parents[1] / "conf"

INTRODUCTION = """\
# Settings

<!-- `make docs` writes this page from gpusim/settings and conf/. Edit those, and not this page. -->

This page lists every config key. [Commands](commands.md) says how to set them. Each default is the one that holds
before [the chosen presets](#what-each-preset-changes) change it.

A *per-cluster number* is a number of 0 or more, a list with one for each cluster, or a range such as `{low:2,high:8}`,
which is drawn from at every reset. A *column* is a name, or an index from 0."""

# A key is listed in the section with the longest prefix that it has.
SECTIONS = {
    "": "These keys apply to a whole command.",
    "env.": "These keys describe the clusters. See [the model](../explanation/model.md) and "
    "[prices and supply](../explanation/supply.md).",
    "workload.": "These keys describe [the load](../explanation/model.md#workloads). The keys for reading a file are "
    "[detected](traces.md#what-is-detected) where they are unset.",
    "slo.": "These keys state [the SLO](../explanation/slos.md). Every limit that is set must hold.",
    "tune.": "These keys control [the search](../explanation/tuning.md) of `gpusim tune`.",
    "eval.": "These keys control how policies are [scored](results.md#how-policies-are-scored).",
    "train.": "These keys control [training](../how-to/train.md).",
    "agent.": "These keys configure [the agents](../explanation/agents.md). Schedules span the whole run. `own` "
    "stands for [a class of your own](../how-to/own-agent.md).",
    "buffer.": "These keys configure the replay buffer. `buffer=prioritized` adds "
    "[`buffer.alpha` and `buffer.beta`](api.md#prioritizedreplaybuffer).",
    "record.": "These keys control [`gpusim record`](../how-to/demonstrations.md).",
    "calibrate.": "These keys give the engine's limits to [`gpusim calibrate`](../how-to/calibrate.md). If unset, "
    "each limit is read from the benchmark files.",
    "pull.": "These keys control [`gpusim pull`](../how-to/pull.md).",
    "pull.queries.": "These keys hold [your own PromQL](../how-to/pull.md#use-your-own-queries), in place of vLLM's.",
    "serve.": "These keys control [`gpusim serve`](serve.md), and the manifests that `gpusim export` writes for it.",
    "serve.queries.": "These keys hold [your own PromQL](serve.md#measurements), in place of the defaults.",
    "rules.": "These keys configure gpusim's own [rules](autoscalers.md).",
    "rules.hpa.": "These keys configure Kubernetes' Horizontal Pod Autoscaler.",
    "rules.keda.": "These keys configure a KEDA ScaledObject and the HPA that it creates.",
    "rules.kpa.": "These keys configure Knative's Pod Autoscaler.",
    "rules.ray_serve.": "These keys configure Ray Serve's autoscaler.",
    "rules.slurm.": "These keys configure [Slurm's power saving](manifests.md#slurm). The defaults are those of AWS "
    "ParallelCluster.",
}

NAMED_TYPES = [
    (PerCluster, "per-cluster number"),
    (PositiveOrRange, "number > 0, or `{low, high}`"),
    (Plugin, "`_target_` and its arguments"),
    (Signal, "[signal](autoscalers.md#signals)"),
    (Measured, "[measured signal](manifests.md#queries)"),
    (Column | None, "column"),
    (bool, "boolean"),
    (int, "integer"),
    (float, "number"),
    (str, "text"),
]
COMPARISONS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
OVERFLOW_GUARD = 2**31  # Upper bounds from here on only keep a number from overflowing, and are not shown.


class Setting(NamedTuple):
    key: str
    type: str
    default: str
    meaning: str


@cache
def comments(cls: type) -> dict[str, str]:
    """Return the `#:` comment beside or above each field. A field without one inherits that of its base class."""
    found = dict(comments(cls.__base__)) if cls.__base__ is not object else {}
    field = r"((?:^    #: .*\n)*)^    (\w+): .*?(?:  #: (.*))?$"
    for above, name, beside in re.findall(field, inspect.getsource(cls), re.MULTILINE):
        if above or beside:
            found[name] = " ".join(f"{above} {beside}".replace("#:", "").split())
    return found


def is_settings(hint: Any) -> bool:
    return isinstance(hint, type) and dataclasses.is_dataclass(hint)


def describe_type(hint: Any) -> str:
    if name := next((name for known, name in NAMED_TYPES if hint == known), None):
        return name
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        bounds = [
            f"{sign} {describe_value(getattr(constraint, name))}"
            for constraint in arguments[1].metadata
            for name, sign in COMPARISONS.items()
            if getattr(constraint, name, OVERFLOW_GUARD) < OVERFLOW_GUARD
        ]
        return f"{describe_type(arguments[0])} {' and '.join(bounds)}"
    if origin is Literal:
        return ", ".join(f"`{each}`" for each in arguments)
    if origin in (Union, UnionType):
        return ", or ".join(describe_type(each) for each in arguments if each is not NoneType)
    if origin is tuple and arguments[-1] is Ellipsis:
        return f"list of ({describe_type(arguments[0])})"
    if origin is tuple:
        return "; ".join(map(describe_type, arguments))
    if origin is dict or is_settings(hint):
        return "mapping"
    raise TypeError(f"add {hint} to NAMED_TYPES")


def describe_value(value: Any) -> str:
    if value is dataclasses.MISSING:
        return "required"
    if value is None:
        return "unset"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,.12g}"
    return f"`{value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}`"


def settings_of(cls: type, prefix: str = "") -> Iterator[Setting]:
    """Yield each key of a settings class and of the classes in it, apart from `agent`, whose class varies."""
    hints = {field.name: field.type for field in dataclasses.fields(cls)}
    for field in dataclasses.fields(cls):
        key, hint = prefix + field.name, hints[field.name]
        if key == "agent":
            continue
        if not is_settings(hint):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            yield Setting(key, describe_type(hint), describe_value(default), comments(cls).get(field.name, ""))
        for nested in filter(is_settings, (hint, *get_args(hint))):
            if get_origin(hint) is not tuple:
                yield from settings_of(nested, f"{key}.")
            elif nested not in hints.values():  # `other_metrics` does not repeat the keys of `metric`.
                yield from settings_of(nested, f"{key}[].")


def agent_settings() -> Iterator[Setting]:
    """Yield each key once for all the agents in which it means the same, with the default of each agent."""
    classes = {cls().name: cls for cls in AGENTS} | {"own": OwnAgentSettings}
    shared: dict[tuple[str, str], dict[str, Setting]] = {}
    for name, cls in classes.items():
        for setting in settings_of(cls, "agent."):
            shared.setdefault((setting.key, setting.meaning), {})[name] = setting
    for (key, meaning), by_agent in shared.items():
        defaults: dict[str, list[str]] = {}
        for name, setting in by_agent.items():
            defaults.setdefault(setting.default, []).append(f"`{name}`")
        text = "; ".join(
            f"{default} for {'all' if len(names) == len(classes) else ', '.join(names)}"
            for default, names in defaults.items()
        )
        kinds = ", ".join(dict.fromkeys(each.type for each in by_agent.values()))
        yield Setting(key, kinds, "the agent's own" if key == "agent.name" else text, meaning)


def all_settings() -> list[Setting]:
    return [*settings_of(RunSettings), *agent_settings()]


def preset_changes(path: Path) -> dict[str, Any]:
    """Return the whole keys that a file in conf/ sets, and the groups that it chooses."""
    text = path.read_text()
    content, changes = yaml.safe_load(text), {}
    for entry in content.pop("defaults", []):
        if isinstance(entry, dict):
            changes |= {group.removeprefix("override /"): choice for group, choice in entry.items()}
        elif not entry.startswith("base"):
            changes |= preset_changes(path.with_stem(entry))
    groups = content if "@package _global_" in text else {path.parent.name: content}
    changes |= {key: groups.pop(key) for key in list(groups) if not isinstance(groups[key], dict)}
    return changes | {f"{group}.{key}": value for group, keys in groups.items() for key, value in keys.items()}


def preset_rows() -> Iterator[tuple[str, str]]:
    for path in sorted(CONF.glob("*/*.yaml")):
        choice = f"`{path.parent.name}={path.stem}`"
        if path.parent.name == "agent_on_env":
            choice = "`agent={}` with `env={}`".format(*path.stem.split("-"))
        changes = [
            f"`{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}`"
            for key, value in preset_changes(path).items()
        ]
        yield choice, ", ".join(changes) or "It changes nothing."


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def render() -> str:
    sections: dict[str, list[tuple[str, ...]]] = {prefix: [] for prefix in SECTIONS}
    for key, *cells in all_settings():
        sections[max(filter(key.startswith, SECTIONS), key=len)].append((f"`{key}`", *cells))
    parts = [INTRODUCTION]
    for prefix, rows in sections.items():
        heading = f"## `{prefix[:-1]}`" if prefix else "## General"
        parts += [heading, SECTIONS[prefix], table(("Key", "Type", "Default", "Meaning"), rows)]
    parts += ["## What each preset changes", table(("Choice", "Keys that it sets"), preset_rows())]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
