"""The assumptions that a result rests on, in words."""

import numpy as np

from gpusim.evaluation.problem import PoolProblem, Problem
from gpusim.report.wording import duration
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import PerCluster, extremes
from gpusim.sim.scoring import SpanScoring
from gpusim.sim.spec import EnvSpec

ROUTINGS = {
    "shared": "The fleet shares one queue.",
    "least_busy": "Each replica has its own queue, and a request goes to the least busy one.",
    "random": "Each replica has its own queue, and a request goes to a random one.",
    "round_robin": "Each replica has its own queue, and they take requests in turn.",
    "two_choices": "Each replica has its own queue, and a request goes to the less busy of two random ones.",
    "prefix": "Each replica has its own queue. The router knows every cache, and weighs a hit against the load.",
}


def assumptions(problem: Problem) -> dict[str, str]:
    settings, is_pool = problem.settings, isinstance(problem, PoolProblem)
    scored = (next(iter(problem.services.values())) if isinstance(problem, PoolProblem) else problem).scored
    env, workload, model = problem.spec.env, settings.workload, problem.spec.model
    shape = f"built-in '{workload.kind}'" if problem.spec.workload.shape is None else "your own shape"
    shape = shape if workload.plugin is None else workload.plugin["_target_"]
    source = workload.path or f"{shape} at a mean rate of {_shown(env.job_arrival_rate)}"
    if is_pool:
        source = f"{len(problem.spec.workload.members)} services from {', '.join(workload.path_list)}"
        source += "" if workload.mean_rate is None else f", each brought to {workload.mean_rate:g} requests a second"
    if env.regime_rates is not None:
        source = f"regimes with rates of {', '.join(f'{rate:g}' for rate in env.regime_rates)} a step"
    price = _by_step_or_hour(env.gpu_step_price, env.gpu_hour_price, "GPU")
    penalty = _by_step_or_hour(env.wait_step_penalty, env.wait_hour_penalty, "waiting job")
    sizes = f"{env.min_gpus} to {env.max_gpus or 'any number of'}"
    work = extremes(problem.spec.ranges.get("job_work", problem.spec.nominal.job_work))
    seconds = " to ".join(dict.fromkeys(f"{each * env.step_s:,.3g}" for each in work))
    rows = {
        "Model": problem.spec.scoring.description,
        "Load": source + (f", scaled {_shown(workload.scale)}x" if workload.scale != 1 else ""),
        "Durations": f"a mean of {seconds} slot-seconds",
        "Fleet": f"{sizes} GPUs, in replicas of {model.supply.replica_gpus} GPU(s) and {model.service.slots} slot(s)",
        **problem.spec.scoring.assumptions,
        "Time": f"{env.step_s:g} s a step; {_shown(env.cold_start_s)} s cold start, in whole steps and billed"
        + (f"; starts vary in length by about {env.cold_start_sigma:.0%}" if model.supply.start_sigma else ""),
        "Prices": f"{price}; {penalty}; {_shown(env.job_revenue)} revenue a job",
        **_of_supply(env),
        "Budget": "none" if env.initial_budget is None else _shown(env.initial_budget),
        "Seed": str(settings.seed),
    }
    if isinstance(scoring := problem.spec.scoring, SpanScoring):
        part = "the last 30%" if workload.test_days is None else f"the last {workload.test_days:g} days"
        test_part = f"{part}, after {duration(scored.warm_up * env.step_s)} of warm-up"
        span = test_part if settings.split == "test" else "the whole span, fit part included"
        rows["Scored on"] = (
            f"{'in each service, ' * is_pool}{span}. Dropped and unfinished work is charged at twice the GPU price."
        )
        age = f"{'up to ' * ('metric_delay' in problem.spec.varying)}{env.metric_delay_steps * env.step_s:g} s"
        gauges = ", and gauges are samples of one moment" * model.service.samples_gauges
        rows["Metrics"] = f"Controllers see measurements that are {age} old{gauges}"
        rows |= {"Routing": ROUTINGS[problem.spec.routing], **_of_requests(problem.spec)}
        rows["Left out"] = scoring.left_out
    return rows


def _of_requests(spec: EnvSpec) -> dict[str, str]:
    env, line, rows = spec.env, spec.timeline, {}
    if line is not None and line.log is None:
        cv = 1.0 if line.dispersion is None else np.average(line.dispersion, weights=line.profile) ** 0.5
        rows["Bursts"] = f"The gaps between arrivals have a coefficient of variation of {cv:.2g}, where 1 is Poisson."
    if spec.scoring.drop_wait:
        losses = [f"A released replica is killed after {env.grace_s:g} s."]
        if env.timeout_s:
            losses.append(f"A client cancels after {env.timeout_s:g} s, and tries again {env.retries} time(s).")
        if env.replica_mtbf_s:
            losses.append(f"A replica fails once in {duration(env.replica_mtbf_s)}.")
        rows["Dropped requests"] = f"{' '.join(losses)} A dropped request counts as a wait of {env.drop_wait_s:g} s."
    return rows


def _of_supply(env: EnvSettings) -> dict[str, str]:
    rows = {}
    if env.reserved_gpus:
        count = "For each policy, the best number on the fit days" if env.reserved_gpus == "auto" else env.reserved_gpus
        rows["Reserved GPUs"] = f"{count}, at {env.reserved_hour_price:g} an hour, always paid for and used first"
    if env.spot_share:
        share = "For each policy, the best share" if env.spot_share == "auto" else f"{env.spot_share:.0%}"
        rows["Spot"] = (
            f"{share} of the GPUs above any reservation, at {env.spot_hour_price:g} an hour; available as in "
            f"{env.spot_trace.path or 'no trace, and so never lost'}, with {env.spot_notice_s:g} s of notice and "
            f"{'a' if env.spot_fallback else 'no'} fallback to on demand. Idle GPUs and the newest work are lost first."
        )
    if env.gpus_per_node or env.node_start_s or env.node_idle_s:
        rows["Nodes"] = (
            f"Of {env.gpus_per_node or 'one replica'}{' GPUs' * bool(env.gpus_per_node)}, billed whole; "
            f"{env.node_start_s:g} s to start, and kept for {env.node_idle_s:g} s when idle. Packing is perfect: "
            "work always fills as few nodes as it can."
        )
    return rows


def _by_step_or_hour(per_step: PerCluster, per_hour: PerCluster | None, what: str) -> str:
    return f"{_shown(per_step)} a {what}-step" if per_hour is None else f"{_shown(per_hour)} a {what}-hour"


def _shown(value: PerCluster) -> str:
    low, high = extremes(value)
    return f"{low:g}" if low == high else f"{low:g} to {high:g}"
