"""A serving profile: how long one iteration of an LLM engine takes on one replica, and the engine's limits."""

import dataclasses
import difflib
from pathlib import Path
from typing import Any

import pydantic
import yaml

from gpusim.common.errors import GpusimError
from gpusim.common.files import check_version
from gpusim.settings.fields import Count, NonNegative, Positive, settings

VERSION = 1
SHIPPED = Path(__file__).with_name("profiles")
MAX_BYTES = 2**20
LONGEST_S = 60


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


def read_profile(name: str) -> Profile:
    """Read a profile from a file, or a shipped one by name. Keys that only describe its origin are ignored."""
    path = SHIPPED / f"{name}.yaml" if name in shipped_profiles() else Path(name).expanduser()
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise GpusimError(
            f"{name} is no profile; give a file from `gpusim calibrate`, or {', '.join(shipped_profiles())}"
        )
    try:
        stored = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or "version" not in stored:
        raise GpusimError(f"{path} is not YAML with a version; write it with `gpusim calibrate`")
    check_version(path, stored["version"], VERSION)
    known = {field.name for field in dataclasses.fields(Profile)}
    for key in set(map(str, stored)) - known:
        if meant := difflib.get_close_matches(key, known, 1, 0.85):
            raise GpusimError(f"{path}: {key} is no key of a profile; write {meant[0]}")
    try:
        profile = pydantic.TypeAdapter(Profile).validate_python({key: stored[key] for key in known & set(stored)})
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise GpusimError(f"{path}: {problem['loc'][0]} is not valid ({problem['msg'].lower()}); correct it") from None
    if too_long := [key for key, value in vars(profile).items() if key.endswith("_s") and value > LONGEST_S]:
        raise GpusimError(f"{path}: {too_long[0]} is over {LONGEST_S} s; give it in seconds")
    return profile


def profile_yaml(profile: Profile, about: dict[str, Any]) -> str:
    return yaml.safe_dump({"version": VERSION, **dataclasses.asdict(profile), **about}, sort_keys=False, width=116)
