"""Ask for what no range can cover. `tune` and `check` give advice on a real fleet, and so invent no fact about it."""

from collections.abc import Iterator

from gpusim.commands.platform import Filled
from gpusim.common.errors import GpusimError
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.settings.platform import SERVING
from gpusim.settings.profile import LIMITS, unstated_limits
from gpusim.settings.rules import SlurmSettings
from gpusim.sim.services import resolve_env, resolve_routing
from gpusim.sim.services.llm import profile_of
from gpusim.workloads.timeline import build_timeline
from gpusim.workloads.tokens import BUILT_IN, given_tokens
from gpusim.workloads.workload import OwnWorkload, Workload

# Each key that may be missing maps to its placeholder and meaning, and to how a user measures it.
FACTS = {
    "workload.duration_s": "SECONDS, the mean time that a request or a job runs, without its wait: the rise of the "
    "server's duration histogram's _sum over that of its _count",
    "workload.job_gpus": "[N], the GPUs of a job, or workload.gpus_column=: AllocTRES in sacct",
    "workload.tokens_in": "MEAN, of a prompt: the rise of vllm:prompt_tokens_total over that of "
    "vllm:request_success_total",
    "workload.tokens_out": "MEAN, of an output: the rise of vllm:generation_tokens_total over that of "
    "vllm:request_success_total",
    "env.slots_per_gpu": "N, the requests that a replica runs at once: the concurrency at which a load test of one "
    "replica starts to queue",
    "env.cold_start_s": "SECONDS, the mean time from a pod's creation until it is ready: `gpusim pull` measures it",
    "env.profile": "FILE, the engine's speed and its cache size: `gpusim calibrate` fits it to benchmarks of a replica",
    "env.gpus_per_replica": "N, the GPUs of a replica: its pod's limit of nvidia.com/gpu",
    "env.gpus_per_node": "N, the GPUs of a node: its Gres in `scontrol show node`",
}


def problem_of(filled: Filled, workload: Workload | OwnWorkload, advises: bool = False) -> Problem:
    """Build the problem, or raise one error with every open question. Only a command that `advises` asks them all."""
    settings = filled.settings
    if not isinstance(workload, Workload):
        if not advises or not settings.env.profile or not unstated_limits(settings.env.profile):
            resolve_env(settings.env)  # This refuses bad settings before a long trace is read.
        resolve_routing(settings.env.kind, settings.eval.routing)
        workload = Workload.open(settings.workload, workload)
    asked = workload.trace.questions if workload.trace and not settings.resume else ()
    for name, (trace, _) in workload.members.items() if not settings.resume else ():
        _ask([f"{name}: {each.text}" for each in trace.questions if each.is_for_all], filled, None)
    _ask([each.text for each in asked if advises or each.is_for_all], filled, workload if advises else None)
    problem = Problem.of(settings, workload)
    if advises and "env.max_gpus" in problem.assumed and isinstance(problem, SpanProblem) and problem.over_limit:
        raise GpusimError(
            f"the load needs more than the preset's limit of {settings.env.gpu_limit} GPUs; add env.max_gpus=N, "
            "the most that you can get"
        )
    return problem


def require_stated(filled: Filled, workload: Workload) -> None:
    """Ask for what a policy must know of a live fleet. No range covers a guess here, and no load is built in."""
    guessed = [key for key in _missing(filled, workload) if key != "env.gpus_per_replica"]
    guessed += ["env.cold_start_s"] * ("env.cold_start_s" in filled.settings.assumed)
    _ask([f"add {key}={FACTS[key]}" for key in guessed], filled, None)


def _ask(questions: list[str], filled: Filled, workload: Workload | None) -> None:
    if workload is not None and workload.is_own:
        questions = [*(f"add {key}={FACTS[key]}" for key in _missing(filled, workload)), *_doubts(filled), *questions]
    if len(questions) > 1:
        listed = " ".join(f"({number}) {question}." for number, question in enumerate(questions, 1))
        raise GpusimError(f"gpusim does not guess about your fleet, and has {len(questions)} questions: {listed}")
    if questions:
        raise GpusimError(f"gpusim does not guess about your fleet: {questions[0]}")


def _missing(filled: Filled, workload: Workload) -> Iterator[str]:
    """Yield the keys of the facts that neither the settings nor the files give."""
    env, load, current = filled.settings.env, workload.settings, filled.current
    log = workload.trace.requests if workload.trace else None
    if env.kind in ("inference", "batch") and load.duration_s is None:
        yield from ["workload.duration_s"] * (log is None or log.timed_by_tokens(load).durations is None)
    if env.kind == "batch" and not load.job_gpus and (log is None or log.gpus is None):
        yield "workload.job_gpus"
    if env.kind == "llm":
        line = build_timeline(workload, env)
        yield from (f"workload.{key}" for key in BUILT_IN if given_tokens(workload, line, env.step_s, key) is None)
        yield from ["env.profile"] * (env.profile is None)
    if env.kind == "inference":
        yield from ["env.slots_per_gpu"] * ("env.slots_per_gpu" in filled.settings.assumed)
        yield from ["env.gpus_per_replica"] * (not env.gpus_per_replica and not (current and current.workload.gpus))
    if current and isinstance(current.rule, SlurmSettings) and not (env.gpus_per_node or current.found.node_gpus):
        yield from ["env.gpus_per_node"] * (env.kind not in SERVING)


def _doubts(filled: Filled) -> Iterator[str]:
    """Yield the questions that the profile and the manifest raise."""
    settings, env, current = filled.settings, filled.settings.env, filled.current
    gpus = current and current.workload.gpus
    if env.kind == "llm" and env.profile is not None:
        open_limits = [key for key in unstated_limits(env.profile) if getattr(env, key) is None]
        yield from (f"add env.{key}=N, which the profile leaves open: {LIMITS[key].source}" for key in open_limits)
        is_filled = env.gpus_per_replica is None or "env.gpus_per_replica" in filled.taken
        if gpus and is_filled and not open_limits and gpus != (fitted := profile_of(env).gpus_per_replica):
            yield (
                f"{settings.current} has {gpus} GPU(s) a replica, and the profile is for {fitted}; give another "
                f"env.profile, or add env.gpus_per_replica={gpus} if this one has the replica's speed"
            )
    if current and current.left_out and not settings.current_in_part:
        yield (
            f"{settings.current}: {current.left_out[0]}, or add current_in_part=true if the other triggers alone "
            "decide the size"
        )
