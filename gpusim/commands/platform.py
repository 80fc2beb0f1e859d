"""The user's manifest describes their fleet, and so gives its values to the keys that they left unset."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings, Routing
from gpusim.settings.platform import SERVICE, SERVING, Platform, with_defaults
from gpusim.settings.profile import LIMITS, require_possible
from gpusim.settings.run import RunSettings
from gpusim.sim.services import kind_named
from gpusim.sim.services.llm import profile_of
from gpusim.storage.folders import filled_keys, with_stored_fleet
from gpusim.workloads.workload import OwnWorkload, Workload

if TYPE_CHECKING:
    from gpusim.autoscalers.reading import Manifest

MOST_STATED_GPUS = 4096  # An upper limit beyond this stands for no limit.


class Filled(NamedTuple):
    settings: RunSettings
    current: "Manifest | None"
    taken: dict[str, Any]  # These values came from the manifest.
    note: str | None  # This line lists them.


def fill_settings(typed: RunSettings, workload: Workload | OwnWorkload = None) -> Filled:
    """Fill in the unset keys from `current`, or as for a Kubernetes Service. A resumed run keeps its own fleet.

    On the user's own traffic, `current` also replaces the preset's guesses.
    """
    current = None if typed.current is None else read_for(typed, typed.current)
    source = None if typed.resume else current
    settings = with_stored_fleet(typed, typed.resume) if typed.resume else typed
    env, routing, platform = settings.env, settings.eval.routing, source.platform if source else SERVICE
    assumed, is_own = set(settings.assumed), workload.is_own if isinstance(workload, Workload) else workload is not None
    if source is not None:
        env = _with_replica(env, source, f"{typed.current}")
        if env.kind in SERVING and (is_own or typed.workload.kind == "trace" or typed.workload.plugin):
            stated = _stated(env, source, typed)
            env, assumed = dataclasses.replace(env, **stated), assumed - {f"env.{key}" for key in stated}
    if env.kind in SERVING:
        if env.metric_delay_s is None:
            assumed.add("env.metric_delay_s")
        env = platform.fill(env)
        routing = routings_of(platform, env)[0] if routing == "auto" else routing
    scoring = dataclasses.replace(settings.eval, routing=routing)
    settings = dataclasses.replace(settings, env=env, eval=scoring, assumed=tuple(sorted(assumed)))
    if source is None or not (taken := filled_keys(typed, settings)):
        return Filled(settings, current, {}, None)
    keys = " ".join(f"{key}={_as_typed(value)}" for key, value in taken.items())
    fleet = f"replicas behind {platform.name}" if env.kind in SERVING else "its nodes"
    note = f"{typed.current} is read as {fleet}, with {keys}; each key overrides that"
    return Filled(settings, current, taken, note)


def _stated(env: EnvSettings, manifest: "Manifest", typed: RunSettings) -> dict[str, Any]:
    """Return the slots and the sizes that the manifest allows, for the keys of `env` that the user did not give."""
    from gpusim.autoscalers.catalogue import autoscaler_of

    rule, stated = manifest.found.rule, dict[str, Any]()
    system = autoscaler_of(rule)
    caps = [manifest.workload.limits.get("max_num_seqs"), system.slot_limit and getattr(rule, system.slot_limit[0])]
    slots = min((cap for cap in caps if cap and cap <= LIMITS["max_num_seqs"].most), default=None)
    if slots and "env.slots_per_gpu" in typed.assumed:
        stated["slots_per_gpu"] = slots
    elif slots and env.kind == "llm" and typed.env.max_num_seqs is None and slots < _batch_limit(env):
        stated["max_num_seqs"] = slots
    if system.limits is not None and not system.limits.counts_nodes:
        low, high = (getattr(rule, key) for key in (system.limits.lower_key, system.limits.upper_key))
        if low == 0 and "env.min_gpus" in typed.assumed:
            stated["min_gpus"] = 0
        gpus = (high or 0) * env.replica_gpus
        if env.gpu_limit < gpus <= MOST_STATED_GPUS and "env.max_gpus" in typed.assumed:
            stated["max_gpus"] = gpus
    return stated


def _batch_limit(env: EnvSettings) -> int:
    return env.max_num_seqs or profile_of(env).max_num_seqs


def _as_typed(value: str | float) -> str:
    return str(value).lower() if isinstance(value, str | bool) else f"{value:g}"


def routings_of(platform: Platform, env: EnvSettings) -> tuple[Routing, ...]:
    is_batched = env.kind == "llm" and platform.holds_above
    return platform.routings(_batch_limit(env) if is_batched else env.slots_per_gpu)


def _with_replica(env: EnvSettings, manifest: "Manifest", path: str) -> EnvSettings:
    """Take the GPUs of a replica and of a node, and an engine's limits and prefix cache."""
    for what, gpus in (("replica", manifest.workload.gpus), ("node", manifest.found.node_gpus)):
        if (key := f"gpus_per_{what}") in kind_named(env.kind).manifest_keys and (gpus or 1) > 1:
            try:
                env = with_defaults(env, **{key: gpus})
            except ValueError:
                raise GpusimError(f"{path} has {gpus} GPUs a {what}, which do not fit; raise env.max_gpus") from None
    limits: dict[str, Any] = {
        key: value
        for key, value in manifest.workload.limits.items()
        if key in kind_named(env.kind).keys and getattr(env, key) is None
    }
    require_possible(limits, f"{path}: ")
    env = with_defaults(env, prefix_caching=manifest.workload.prefix_caching) if env.kind == "llm" else env
    return dataclasses.replace(env, **limits)


def read_for(settings: RunSettings, path: str) -> "Manifest":
    """Read a manifest for the env of these settings."""
    from gpusim.autoscalers.reading import read_manifest  # An env with no manifest needs none of the autoscalers.
    from gpusim.autoscalers.token_signals import has_token_signals

    # A tuned copy of the current file has the same metrics, and stands beside its diff.
    is_own = path == settings.current or Path(path).with_suffix(".diff").is_file()
    signals = (settings.current_signal or ()) if is_own else ()
    has_tokens = has_token_signals(kind_named(settings.env.kind).service)
    return read_manifest(path, [signals] if isinstance(signals, str) else signals, has_tokens)
