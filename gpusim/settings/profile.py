"""A serving profile: how long one iteration of an LLM engine takes on one replica, and the engine's limits."""

import dataclasses
import difflib
import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import yaml

from gpusim.common.errors import GpusimError
from gpusim.common.files import check_version
from gpusim.common.text import as_text
from gpusim.settings.fields import Count, NonNegative, Positive, settings

VERSION = 1
SHIPPED = Path(__file__).with_name("profiles")
MAX_BYTES = 2**16
SHORTEST_S = {"iteration_s": 1e-6, "prompt_token_s": 1e-9}
LONGEST_S = 60


class Limit(NamedTuple):
    most: int  # the largest value that is accepted, which is well above any real server's
    source: str  # where a user finds the value


# These are the limits of a server, which its latencies do not reveal. The defaults are those of vLLM 0.36.
LIMITS = {
    "gpus_per_replica": Limit(2**10, "its tensor times its pipeline parallel size"),
    "kv_cache_tokens": Limit(2**31, "the 'GPU KV cache size' in vLLM's log"),
    "max_num_seqs": Limit(2**14, "in vLLM by default 256 on an A100 or under 70 GiB, and otherwise 1024"),
    "max_num_batched_tokens": Limit(
        2**24, "in vLLM by default 2048 on an A100 or under 70 GiB, 16384 from 160 GiB, and otherwise 8192"
    ),
}
# The keys of `env` with these names replace the profile's.
ENGINE_LIMITS = ("max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens")
_NULLS = ("null", "~", "")


@settings
class Profile:
    iteration_s: Positive  #: Fixed time of an iteration, which is mostly spent on reading the weights.
    prompt_token_s: Positive  #: Time for each prompt token.
    decode_request_s: NonNegative  #: Time for each decoding request.
    context_token_s: NonNegative  #: Time for each cached token of a decoding request.
    prompt_quadratic_s: NonNegative = 0.0  #: Time for each unit of growth in the square of a prompt's position.
    ttft_overhead_s: NonNegative = 0.0  #: Time outside the engine before the first token, such as tokenising.
    kv_cache_tokens: Count
    max_num_seqs: Count = 1024
    max_num_batched_tokens: Count = 8192
    gpus_per_replica: Count = 1

    def slowed(self, factor: float) -> "Profile":
        times = {key: value * factor for key, value in dataclasses.asdict(self).items() if key.endswith("_s")}
        return dataclasses.replace(self, **times)


def shipped_profiles() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def unstated_limits(name: str) -> list[str]:
    """Return the limits of a server that a profile leaves open or leaves out."""
    _, stored = _open(name)
    return [key for key in LIMITS if stored.get(key, "") in _NULLS]


def is_cache_a_minimum(name: str) -> bool:
    """Return whether a profile says that its server's cache is larger than `kv_cache_tokens`."""
    return _open(name)[1].get("cache_is_a_minimum") == "true"


def _open(name: str) -> tuple[Path, dict[str, str]]:
    path = SHIPPED / f"{name}.yaml" if name in shipped_profiles() else Path(name).expanduser()
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise GpusimError(
            f"{name} is no profile; give a file from `gpusim calibrate`, or {', '.join(shipped_profiles())}"
        )
    stored = _top_level(path)
    if not re.fullmatch(r"[0-9]{1,9}", version := stored.get("version", "")):
        raise GpusimError(f"{path} is not YAML with a version; write it with `gpusim calibrate`")
    check_version(path, int(version), VERSION)
    return path, stored


def read_profile(name: str, limits: dict[str, int] | None = None) -> Profile:
    """Read a profile from a file, or a shipped one by name. `limits` fill in those that it does not state.

    Keys that only describe its origin are ignored.
    """
    path, stored = _open(name)
    stored |= {key: str(value) for key, value in (limits or {}).items() if stored.get(key, "") in _NULLS}
    known = {field.name for field in dataclasses.fields(Profile)}
    for key in (key for key in stored if key not in known):
        if meant := difflib.get_close_matches(key[:50].lower().replace("-", "_"), known, 1, 0.85):
            raise GpusimError(f"{path}: {repr(key[:50])[1:-1]} is no key of a profile; write {meant[0]}")
    if unknown := [key for key in LIMITS if stored.get(key) in _NULLS]:
        raise GpusimError(f"{path} {how_to_complete(unknown)}")
    try:
        profile = pydantic.TypeAdapter(Profile).validate_python({key: stored[key] for key in known & set(stored)})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise GpusimError(f"{path}: {problem['loc'][0]} is not valid ({problem['msg'].lower()}); correct it") from None
    for key, value in vars(profile).items():
        if key.endswith("_s") and not SHORTEST_S.get(key, 0) <= value <= LONGEST_S:
            raise GpusimError(
                f"{path}: {key} is not from {SHORTEST_S.get(key, 0)} to {LONGEST_S} s; give it in seconds"
            )
    require_possible(vars(profile), f"{path}: ")
    return profile


def require_possible(limits: dict[str, int], prefix: str) -> None:
    for key, limit in LIMITS.items():
        if limits.get(key, 1) > limit.most:
            raise GpusimError(f"{prefix}{key} is over {limit.most:,}; give the server's own ({limit.source})")


def how_to_complete(unknown: list[str]) -> str:
    """Return the end of a sentence that asks for the limits which a profile leaves open."""
    keys = ", ".join(f"calibrate.{key}= ({LIMITS[key].source})" for key in unknown)
    return f"does not know the server's limits; replace each null in it, or fit it again with {keys}"


def _top_level(path: Path) -> dict[str, str]:
    """Return the text of each top-level value. No other value is built, so nested aliases are never expanded."""
    try:
        with as_text(path.open("rb")) as file:
            root = _composed(file.read())
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        raise GpusimError(
            f"{path} is not valid YAML{f' at line {mark.line + 1}' if mark else ''}; correct it"
        ) from None
    stored: dict[str, str] = {}
    for key, value in root.value if isinstance(root, yaml.MappingNode) else []:
        if not isinstance(key, yaml.ScalarNode) or key.value in stored or key.value == "<<":
            line = key.start_mark.line + 1
            raise GpusimError(f"{path}: the key at line {line} is repeated or is no plain name; write each key once")
        stored[key.value] = value.value if isinstance(value, yaml.ScalarNode) else "[]"
    return stored


@functools.lru_cache(8)
def _composed(text: str) -> yaml.Node | None:
    """Every variant of a fleet reads its profile several times, and YAML is slow to parse."""
    return yaml.compose(text, yaml.BaseLoader)


def profile_yaml(profile: Profile, about: dict[str, Any]) -> str:
    return yaml.safe_dump({"version": VERSION, **dataclasses.asdict(profile), **about}, sort_keys=False, width=116)
