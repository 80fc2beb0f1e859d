"""Turn Hydra's and pydantic's errors into one line that names the fix."""

import dataclasses
import difflib
import re
from collections.abc import Iterator
from typing import Any

import pydantic
from hydra.errors import MissingConfigException, OverrideParseException

from gpusim.settings.agent import AGENTS
from gpusim.settings.run import RunSettings

GROUPS = ("env", "workload", "buffer", "agent")


def explain(error: Exception) -> str:
    first_line = str(error).strip().splitlines()[0]
    if isinstance(error, OverrideParseException):
        return f"cannot read '{error.override}'; write key=value, with quotes around a value that has symbols in it"
    if match := re.search(r"Could not find 'hydra/launcher/(joblib|submitit)", first_line):
        return f"that launcher is not installed; run: pip install 'gpusim[{match[1]}]'"
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.partition("/")
        options = ", ".join(option for option in error.options if not option.startswith("base"))
        return f"there is no {group}={name}; choose from {options}"
    if match := re.match(r"Could not override '(.+?)'", first_line):
        return _unknown_key(match[1])
    if first_line.startswith("Ambiguous value"):
        return f"{first_line}; add --multirun to sweep, or write a list as [a,b]"
    return first_line


def explain_invalid(error: pydantic.ValidationError) -> str:
    problem = error.errors()[0]
    known = set(all_keys())
    path = [str(part) for part in problem["loc"]]
    if path[:1] == ["agent"]:
        del path[1:2]  # This part is the tag of the union of agents, and not a key.
    if problem["type"] == "unexpected_keyword_argument":
        return _unknown_key(".".join(path))
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    message = "write a list, as in [a,b]" if problem["type"] == "tuple_type" else message
    key = next((key for end in range(len(path), 0, -1) if (key := ".".join(path[:end])) in known), None)
    if key is None:
        return message if problem["type"] == "value_error" else f"{'.'.join(path)} is not valid: {message}"
    return f"{key}={problem['input']} is not valid: {message}"


def _unknown_key(key: str) -> str:
    if key.startswith("agent.") and key in all_keys():
        return f"the chosen agent has no setting {key}; remove it, or choose another agent="
    close = difflib.get_close_matches(key, [*all_keys(), *GROUPS], n=1, cutoff=0.7)
    return f"unknown setting {key}; " + (f"did you mean {close[0]}?" if close else "list the settings with --cfg job")


def all_keys() -> list[str]:
    def keys(node: dict[str, Any], prefix: str) -> Iterator[str]:
        for name, value in node.items():
            yield from keys(value, f"{prefix}{name}.") if isinstance(value, dict) else [prefix + name]

    return [key for agent in AGENTS for key in keys(dataclasses.asdict(RunSettings(agent=agent())), "")]
