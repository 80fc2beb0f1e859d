"""Loads with a changing fleet size, run through both gpusim and the event simulation."""

import numpy as np
import torch

from gpusim.evaluation.scores import score
from tests.event_simulation import simulate
from tests.helpers import problem, static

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


def both_simulations(kind, step_s, folder, seed=0):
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
        "split=all",
    )
    sizes = wanted[np.arange(built.scored.steps) * step_s // hold]
    schedule = torch.as_tensor(sizes)
    figures = score(built.scored, lambda obs: schedule[obs["time_step"]] - obs["active_gpus"]).figures
    return figures, *simulate(kind, list(zip(*jobs, strict=True)), sizes, step_s, cold_start, slots)


def both_simulations_of_short_waits(folder, hours=6, seed=0):
    """A stable queue at 92% load: 9 lognormal requests a second, of 6.57 s on average, on 2 GPUs of 32 slots."""
    rng, count = np.random.default_rng(seed), 9 * 3600 * hours
    times, durations = rng.exponential(1 / 9, count).cumsum(), rng.lognormal(-0.245, 0.7, count) * 6.57
    jobs = ((times - times[0]).round(4), durations.round(4), np.ones(count, int))
    path = write_jobs(folder / "jobs.csv", jobs)
    built = problem("env=inference", f"workload.path={path}", "env.slots_per_gpu=32", "env.initial_gpus=2", "split=all")
    figures = score(built.scored, static(2)).figures
    return figures, *simulate("inference", list(zip(*jobs, strict=True)), [2] * built.scored.steps, 15, 180, 32)
