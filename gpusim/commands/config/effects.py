"""Refuse a key that would change nothing, since whoever typed it believes that it does.

Only typed keys are checked. A preset or a stored run may hold keys that the chosen load or command leaves unused.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, NamedTuple

from gpusim.common.errors import GpusimError
from gpusim.settings.agent import OffPolicySettings, OwnAgentSettings
from gpusim.settings.env import FOREVER_S
from gpusim.settings.platform import SERVING
from gpusim.settings.run import RunSettings, limits_of
from gpusim.settings.serve import ServeSettings
from gpusim.settings.workload import READING_KEYS

# These keys say how much work is done, and where. One list of them may serve every env and command.
EFFORT = "seed device compile env.num_envs env.sampler env.critic eval.episodes eval.draws tune.candidates tune.worlds"

# An env from `make_env` serves `make_policy`, and so reads what tuning reads. `make_evaluator` takes the same keys.
_CHOOSING = "train compare tune check record make_env make_evaluator"
_SIMULATING = f"{_CHOOSING} adapters"
# `serve` takes the whole description of a fleet, so that the keys can be copied to it. So does the export of it.
_SERVING = "serve export"
# The first pattern that a key matches lists the commands and functions that read it.
READERS = {
    "env": f"{_SIMULATING} {_SERVING} pull",
    "env.* eval.routing current current_signal": f"{_SIMULATING} {_SERVING}",
    "workload workload.*": f"{_SIMULATING} {_SERVING} trace",
    "agent agent.reach agent.anchor": f"{_CHOOSING} adapters export",
    "agent.shaping": "train make_env adapters",
    "agent.discount": "train make_env",
    "agent.* buffer buffer.* train.* resume": "train",
    "current_in_part": _SIMULATING,
    "slo.p*": _SIMULATING,
    "slo.* eval.* split": _CHOOSING,
    "tune.profiles tune.gpu_hour_prices tune.cold_starts_s tune.routers": "tune",
    "rules.pretrained.*": f"{_CHOOSING} {_SERVING}",
    "rules.* tune.* assumed plugins plugins.*": _CHOOSING,
    "policies": "train compare tune",
    "run": "compare tune check serve export make_env make_evaluator adapters",
    "fail_on_miss": "compare tune",
    "observed": "check",
    "record.*": "record",
    "calibrate.* benchmarks": "calibrate",
    "pull.*": "pull",
    "serve.image serve.fallback_replicas": "export",
    "serve.*": _SERVING,
    "runs": "aggregate",
    "out": "train compare tune check record trace export calibrate aggregate pull",
}


class Need(NamedTuple):
    """These `keys` have an effect only where `holds`. Otherwise the error says that they apply `only` so."""

    keys: str
    only: str
    holds: Callable[[RunSettings], object]
    switch: str = ""  # Whoever types this key too turns the others off on purpose, as in a loop over its values.


def _on(*kinds: str) -> tuple[str, Callable[[RunSettings], bool]]:
    return f"on env={' or '.join(kinds)}", lambda s: s.env.kind in kinds


def _with_shape(*kinds: str) -> tuple[str, Callable[[RunSettings], bool]]:
    return f"with workload={' or '.join(kinds)}", lambda s: s.workload.kind in kinds and not s.workload.plugin


def _is_fleet(s: RunSettings) -> bool:
    return s.env.kind != "classic"


def _has_files(s: RunSettings) -> bool:
    return s.workload.kind == "trace"


def _has_timeline(s: RunSettings) -> object:
    return _is_fleet(s) or s.workload.kind != "poisson" or s.workload.plugin


def _is_lognormal(s: RunSettings) -> bool:
    is_built_in = s.env.kind == "batch" and s.workload.duration_s is None
    return s.workload.durations == "lognormal" or (s.workload.durations is None and is_built_in)


def _draws_shapes(s: RunSettings) -> bool:
    draws_sizes = s.env.kind not in ("classic", "inference") or s.workload.durations not in (None, "fixed")
    return draws_sizes or s.workload.kind == "bursts"


def _is_offline(s: RunSettings) -> bool:
    return isinstance(s.agent, OffPolicySettings) and s.agent.offline


def _has_worlds(s: RunSettings) -> object:
    return s.tune.margin and limits_of(vars(s.slo))


def _simulates_events(s: RunSettings) -> object:
    return s.eval.replay is True or (s.eval.replay == "auto" and limits_of(vars(s.slo)))


NEEDS = (
    Need("env.window_s", "where env.max_steps is unset", lambda s: s.env.max_steps is None),
    Need(
        "env.job_arrival_rate",
        "without a trace or regimes, which bring their own rate (workload.scale changes that)",
        lambda s: s.workload.kind != "trace" and s.env.regime_rates is None,
    ),
    Need("env.drop_wait_s env.gauges", *_on(*SERVING)),
    Need(
        "env.grace_s", "on env=inference or llm", lambda s: s.env.kind in SERVING or (s.env.grace_s or 0) >= FOREVER_S
    ),
    Need("env.cold_start_sigma", "with env.cold_start_s", lambda s: s.env.cold_start_s or not s.env.cold_start_sigma),
    Need(
        "workload.arrival_cv", "on a fleet, such as env=inference", lambda s: _is_fleet(s) or s.workload.arrival_cv == 1
    ),
    Need("workload.arrival_cv_column", "without workload.arrival_cv", lambda s: s.workload.arrival_cv is None),
    Need("env.gpu_step_price", "without env.gpu_hour_price", lambda s: s.env.gpu_hour_price is None),
    Need("env.wait_step_penalty", "without env.wait_hour_penalty", lambda s: s.env.wait_hour_penalty is None),
    Need("env.reserved_hour_price", "with env.reserved_gpus", lambda s: s.env.reserved_gpus, "env.reserved_gpus"),
    Need(
        "env.spot_hour_price env.spot_notice_s env.spot_fallback env.spot_trace.*",
        "with env.spot_share",
        lambda s: s.env.spot_share,
        "env.spot_share",
    ),
    Need(
        "env.spot_notice_s env.spot_fallback env.spot_trace.*",
        "with env.spot_trace.path",
        lambda s: s.env.spot_trace.path,
    ),
    Need(" ".join(f"workload.{key}" for key in READING_KEYS), "with workload.path", _has_files),
    Need("workload.services workload.held_out workload.mean_rate", "with workload.paths", lambda s: s.workload.paths),
    Need("workload.days", "without workload.path", lambda s: not _has_files(s)),
    Need("workload.days workload.test_days", "to a load that changes, such as workload=daily", _has_timeline),
    Need("workload.daily_swing workload.weekend_dip", *_with_shape("daily")),
    Need("workload.peak workload.every_s", *_with_shape("bursts", "steps", "spikes")),
    Need("workload.lasts_s", *_with_shape("bursts", "spikes")),
    Need("workload.shape_seed", "where bursts or sizes are drawn", _draws_shapes),
    Need("workload.duration_scale eval.warm_up_s", "on a fleet, such as env=inference", _is_fleet),
    Need("workload.duration_s workload.durations workload.duration_sigma workload.*_per_s", *_on("inference", "batch")),
    Need("workload.duration_sigma", "with workload.durations=lognormal", _is_lognormal, "workload.durations"),
    Need("workload.job_gpus", *_on("batch")),
    Need("workload.tokens_in workload.tokens_out workload.tokens_*_sigma", *_on("llm")),
    Need("workload.prefix_* workload.conversation_column", *_on("llm")),
    Need(
        "workload.prefix_* workload.conversation_column",
        "with env.prefix_caching=true",
        lambda s: s.env.prefix_caching is not False,
        "env.prefix_caching",
    ),
    Need(
        "workload.prefix_block_tokens workload.prefix_column workload.conversation_column",
        "with workload.path, and without workload.prefix_hit_rate",
        lambda s: _has_files(s) and s.workload.prefix_hit_rate is None,
    ),
    Need("eval.replay_requests", "with an SLO or eval.replay=true", _simulates_events, "eval.replay"),
    Need("tune.margin", "with an SLO, such as slo.p95_wait_s=5", lambda s: not s.tune.margin or limits_of(vars(s.slo))),
    Need("tune.confidence", "with an SLO and a tune.margin above 0", _has_worlds, "tune.margin"),
    Need("tune.profiles", *_on("llm")),
    Need("tune.routers", *_on(*SERVING)),
    Need("tune.min_saving tune.lower_minimum current_in_part", "with current=FILE", lambda s: s.current),
    Need("agent.reach", "with agent.anchor=true", lambda s: s.agent.anchor, "agent.anchor"),
    Need(
        "agent.discount agent.shaping", "to agents other than bptt and bc", lambda s: s.agent.name not in ("bptt", "bc")
    ),
    Need("agent.constrained", "with an SLO, such as slo.p95_wait_s=5", lambda s: limits_of(vars(s.slo))),
    Need("agent.constrained", "without workload.paths", lambda s: not s.workload.paths),
    Need("agent.gru_*", "with agent.encoder=gru", lambda s: getattr(s.agent, "encoder", "") == "gru", "agent.encoder"),
    Need("agent.warm_start_updates", "with train.demonstrations", lambda s: s.train.demonstrations),
    Need("agent.cloning_weight", "with agent.offline=true", _is_offline, "agent.offline"),
    Need(
        "buffer.capacity agent.warm_start_updates agent.random_share agent.*_epsilon agent.stddev agent.*scale*",
        "to an agent that steps the env, and not with agent.offline=true",
        lambda s: not _is_offline(s),
    ),
    Need("agent.final_scale", "without agent.scale_schedule", lambda s: not getattr(s.agent, "scale_schedule", None)),
    Need(
        "buffer buffer.*", "to off-policy agents, such as agent=dqn", lambda s: isinstance(s.agent, OffPolicySettings)
    ),
)


def require_effect(command: str, typed: Mapping[str, Any], jobs: Sequence[RunSettings]) -> None:
    """Refuse a typed key that changes none of the `jobs`, of which only a sweep has several."""
    if any(isinstance(job.agent, OwnAgentSettings) for job in jobs):  # Any command may need the user's own class.
        typed = {key: value for key, value in typed.items() if not key.lstrip("+").startswith("agent")}
    require_reader(command, typed)
    if command in ("tune", "check", "trace") and any(job.workload.paths for job in jobs):
        raise GpusimError(f"{command} is for one service; name its file as workload.path, in place of workload.paths")
    if command in ("compare", "tune") and any(job.fail_on_miss and not limits_of(vars(job.slo)) for job in jobs):
        raise GpusimError("fail_on_miss needs an SLO to miss; add one, such as slo.p95_wait_s=5")
    for key in _claims(typed):
        if all(reasons := [_why_unused(command, key, typed, job) for job in jobs]):
            raise GpusimError(f"{key} would change nothing, since {reasons[0]}; remove it")


def require_reader(command: str, typed: Mapping[str, Any]) -> None:
    """Refuse a typed key that this command or function never reads."""
    for key in _claims(typed):
        readers = next((names.split() for keys, names in READERS.items() if _matches(key, keys)), [command])
        if command not in readers:
            cause = f"it is for {', '.join(readers)}, and not for {command}"
            raise GpusimError(f"{key} would change nothing, since {cause}; remove it")


def _claims(typed: Mapping[str, Any]) -> list[str]:
    """Return the keys that are meant to change a result."""
    keys = {key.lstrip("+"): value for key, value in typed.items()}
    return [key for key, value in keys.items() if not _matches(key, EFFORT) and value not in (None, _default_of(key))]


def _why_unused(command: str, key: str, typed: Iterable[str], settings: RunSettings) -> str | None:
    if command == "make_env" and key in ("agent.shaping", "agent.discount"):  # They serve the caller's own agent.
        return None
    if command == "trace":  # It takes the whole description of a load, so that the keys can be copied to it.
        return None
    if command == "export" and _matches(key, "env env.* eval.* current*") and settings.serve == ServeSettings():
        return "an ONNX file holds the fleet of its run"
    if command in _SERVING.split() and key.startswith("rules.") and settings.serve.policy != "pretrained":
        return "it applies only with serve.policy=pretrained"
    for need in NEEDS:
        if _matches(key, need.keys) and need.switch not in typed and not need.holds(settings):
            return f"it applies only {need.only}"
    if key.startswith("rules.") and settings.policies is not None and key != "rules.hpa.starting_pods":
        system, scored = key.split(".")[1], [*settings.policies, *["keda"] * bool(settings.tune.signals)]
        if not any(name.startswith(system) for name in scored):
            return f"{system} is not among the policies"
    return None


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def _default_of(key: str) -> Any:
    defaults: Any = RunSettings()
    return reduce(lambda node, name: getattr(node, name, None), key.split("."), defaults)
