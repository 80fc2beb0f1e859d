"""Loads with a changing fleet size, run through both gpusim and the event simulation."""

from functools import partial

import numpy as np
import polars as pl
import torch

from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.scores import score
from tests.event_simulation import routed_waits, simulate
from tests.helpers import IDEAL, policy_named, problem, static

# span, mean arrivals a second, mean duration, slots, cold start, how often the size changes
CASES = {"inference": (3600, 6.0, 6.0, 8, 60, 60), "batch": (4 * 86_400, 0.004, 5400.0, 1, 600, 1800)}


def random_jobs(kind, seed):
    """Load swings by a half, three times over the span."""
    span, rate, duration, *_ = CASES[kind]
    rng = np.random.default_rng(seed)
    times = np.sort(rng.uniform(0, span, int(span * rate * 1.5)))
    times = times[rng.uniform(0, 1.5, len(times)) < 1 + 0.5 * np.sin(6 * np.pi * times / span)]
    gpus = rng.choice([1, 1, 2, 8], len(times)) if kind == "batch" else np.ones(len(times), int)
    return (times - times[0]).round(4), (rng.lognormal(-0.245, 0.7, len(times)) * duration).round(4), gpus


def write_jobs(path, jobs):
    np.savetxt(path, np.column_stack(jobs), "%.4f", ",", header="time_s,duration_s,gpus", comments="")
    return path


def both_simulations(kind, step_s, folder, seed=0, by_events=False):
    """The fleet follows the load late, and with noise, so that queues form and busy GPUs are released."""
    span, rate, duration, slots, cold_start, hold = CASES[kind]
    jobs = random_jobs(kind, seed)
    starts = np.arange(0, span + hold, hold)
    wanted = rate * duration * jobs[2].mean() / slots * (1.15 + 0.5 * np.sin(6 * np.pi * (starts / span - 0.03)))
    wanted = np.rint(wanted * np.random.default_rng(seed).uniform(0.85, 1.15, len(starts))).astype(int)
    built = problem(
        f"env={kind}",
        f"workload.path={write_jobs(folder / 'jobs.csv', jobs)}",
        *(
            f"env.step_s={step_s}",
            f"env.cold_start_s={cold_start}",
            f"env.slots_per_gpu={slots}",
            f"env.initial_gpus={wanted[0]}",
        ),
        *IDEAL,
        "split=all",
    )
    sizes = wanted[np.arange(built.scored.steps) * step_s // hold]
    schedule = torch.as_tensor(sizes)

    def policy(obs):
        return schedule[obs["time_step"].clamp_max(len(sizes) - 1)] - obs["active_gpus"]

    metrics = (
        simulate_events(built.scored, policy, built.settings.eval) if by_events else score(built.scored, policy)
    ).metrics
    return metrics, *simulate(kind, list(zip(*jobs, strict=True)), sizes, step_s, cold_start, slots)


def stable_queue(folder, slots, load, mean_s, sigma, requests, seed=0):
    """Poisson arrivals with lognormal durations on one GPU -> the p95 wait: of the log, of a draw, and of the events.

    `sigma` 0 is fixed durations, and None exponential ones. The log holds the very requests of the event simulation.
    """
    rng, rate = np.random.default_rng(seed), slots * load / mean_s
    times = rng.exponential(1 / rate, requests).cumsum()
    durations = rng.exponential(1, requests) if sigma is None else rng.lognormal(0, sigma, requests)
    times, durations = (times - times[0]) * (requests / rate / times[-1]), durations * (mean_s / durations.mean())
    pl.DataFrame({"time_s": times, "duration_s": durations}).write_parquet(folder / "jobs.parquet")
    family = {None: ["durations=exponential"], 0: []}.get(sigma, ["durations=lognormal", f"duration_sigma={sigma}"])
    drawn = [f"workload.{key}" for key in (*family, f"duration_s={mean_s}", f"days={times[-1] / 86_400}")]
    sources = [f"workload.path={folder / 'jobs.parquet'}"], ["workload=poisson", f"env.job_arrival_rate={rate}", *drawn]
    fleet = ("env=inference", f"env.slots_per_gpu={slots}", "env.initial_gpus=1", "split=all", "compile=auto", *IDEAL)
    p95s = [score(problem(*fleet, *source).scored, static(1)).metrics["wait_p95_s"] for source in sources]
    return *p95s, float(np.quantile(routed_waits(times, durations, 1, slots, "shared"), 0.95))


def plain_p95(routing, replicas, slots, load, cv, mean_s, family, requests, seed=0):
    """Gamma renewal arrivals on a fixed fleet -> the p95 wait of a plain simulation."""
    rng, rate = np.random.default_rng(seed), replicas * slots * load / mean_s
    times = rng.gamma(1 / cv**2, cv**2 / rate, requests).cumsum()
    sizes = {"fixed": np.ones, "exponential": rng.standard_exponential, "lognormal": partial(rng.lognormal, -0.5, 1)}
    return float(
        np.quantile(routed_waits(times, mean_s * sizes[family](requests), replicas, slots, routing, seed), 0.95)
    )


def routed_queue(routing, replicas, slots, load, cv, mean_s, family, requests, seed=0):
    """The same queue -> the p95 wait: of the fluid model, the event simulation and the plain simulation."""
    rate = replicas * slots * load / mean_s
    built = problem(
        *("env=inference", "workload=poisson", f"workload.days={requests / rate / 86_400}", f"seed={seed}"),
        *(f"env.job_arrival_rate={rate}", f"workload.arrival_cv={cv}", f"workload.duration_s={mean_s}"),
        *(f"workload.durations={family}", f"env.slots_per_gpu={slots}", f"eval.routing={routing}"),
        # The fleet has its size from the first step, so fleets of all sizes share their kernels.
        *("env.cold_start_s=0", "env.metric_delay_s=0", "split=all", "compile=true", "eval.draws=1"),
    )
    runs = score(built.scored, static(replicas)), simulate_events(built.scored, static(replicas), built.settings.eval)
    plain = plain_p95(routing, replicas, slots, load, cv, mean_s, family, requests, seed)
    return *(each.metrics["wait_p95_s"] for each in runs), plain


def simulated_history(path, overrides, every=4, columns=("replicas", "queue")):
    """Write what a fleet with these settings would have logged, by an event simulation with arrivals of its own."""
    built = problem("env=inference", *overrides, "split=all", "seed=99", "compile=true", "eval.draws=1")
    lines = simulate_events(built.scored, policy_named(built, "current"), built.settings.eval).timeline
    series = {"replicas": lines["requested"], "ready": lines["ready"], "queue": np.append(0, lines["queue"][:-1])}
    pl.DataFrame({"time_s": lines["time_s"]} | {name: series[name] for name in columns})[::every].write_csv(path)
    return f"observed={path}"


def both_models(built, policy):
    """The metrics of the fluid model, and of the event simulation."""
    return score(built.scored, policy).metrics, simulate_events(built.scored, policy, built.settings.eval).metrics
