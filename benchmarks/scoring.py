"""Time the scoring of many settings of a rule at once, on shared arrivals."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.peers import MAX_STEPS, Unavailable
from benchmarks.stepping import stepper
from benchmarks.timing import Clock, Rates
from gpusim import Evaluator, make_evaluator
from gpusim.autoscalers import catalogue
from gpusim.commands.config import compose
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.runtime import Runtime
from gpusim.settings.rules import HpaSettings
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec

SETTINGS, EPISODES = 1024, 64
STEP_S, COLD_START_S, SLOTS = 15, 180, 16


class Thresholds:
    """Add a GPU when the queue passes one threshold, and release one when more than another are idle."""

    reads_features = False

    def __init__(self, device: torch.device) -> None:
        index = torch.arange(SETTINGS, dtype=torch.int32, device=device)[:, None]
        self.waiting, self.idle = index // 32, index % 32

    def __call__(self, obs: Observation) -> torch.Tensor:
        is_idle = obs["active_gpus"] - obs["busy_slots"] > self.idle
        return torch.where(obs["queue_size"] > self.waiting, 1, torch.where(is_idle, -1, 0))


def threshold_rules(clock: Clock, skipped: dict[str, str]) -> Rates:
    """Return cluster-steps a second. The budget is lifted, so that every counted step is one of a live episode."""
    overrides = ["compile=true", f"eval.episodes={EPISODES}", "env.initial_budget=1e9"]
    score = partial(
        make_evaluator("hard", clock.device, overrides=overrides).returns, Thresholds(clock.device), SETTINGS
    )
    contenders = {"gpusim": (score, SETTINGS * EPISODES * MAX_STEPS)}
    try:
        contenders["C thread"] = (stepper("C thread", 65_536, clock.device), 65_536)  # type: ignore[assignment]
    except Unavailable as reason:
        skipped["C thread beside scoring"] = str(reason)
    return clock.rates(contenders)


def hpa_rollouts(clock: Clock, sizes: Sequence[int]) -> Iterator[tuple[int, Rates]]:
    """Yield the fluid model's cluster-steps a second for 256 HPA targets, on as many draws as make up each size."""
    runtime = Runtime(clock.device, compile=True)  # Its one kernel serves every size.
    for clusters in sizes:
        steps = max(32, min(1024, 2**26 // clusters))
        overrides = ["env=inference", f"device={clock.device}", "compile=true", "split=all"]
        overrides += [f"workload.days={steps * STEP_S / 86_400}", f"eval.draws={clusters // 256}"]
        scenario = Problem.of(compose(overrides)).replace(runtime=runtime).scored
        policy = catalogue.build(_hpa_targets(scenario.spec, 256), scenario.spec)
        run = partial(rollout, scenario, policy, RETURNS, 256)
        yield clusters, clock._replace(warm_up_calls=1, rounds=3).rates({"gpusim": (run, clusters * scenario.steps)})


def _hpa_targets(spec: EnvSpec, count: int) -> list[HpaSettings]:
    base = catalogue.resolve(HpaSettings(), spec)
    targets = np.linspace(0.3, 0.95, count) * SLOTS
    return [dataclasses.replace(base, metric=dataclasses.replace(base.metric, target=float(each))) for each in targets]


def hpa_settings(clock: Clock, azure_trace: Path) -> Rates:
    """Return the settings a second that get their cost and wait percentiles on an hour of Azure's conversations."""
    import polars

    from tests.autoscalers.scalar import ScalarHpa
    from tests.event_simulation import simulate
    from tests.fleet_cases import write_jobs
    from tests.helpers import IDEAL  # SimPy simulates that fleet.

    table = polars.read_csv(azure_trace, try_parse_dates=True)
    times = (table["TIMESTAMP"] - table["TIMESTAMP"][0]).dt.total_microseconds().to_numpy() / 1e6
    durations = (table["ContextTokens"] / 5000 + table["GeneratedTokens"] / 40).to_numpy()
    jobs = (times, durations, np.ones(len(times)))
    overrides = ["env=inference", f"device={clock.device}", "split=all", "compile=true", *IDEAL]
    with tempfile.TemporaryDirectory() as folder:
        problem = Problem.of(compose([*overrides, f"workload.path={write_jobs(Path(folder, 'jobs.csv'), jobs)}"]))
    rules = _hpa_targets(problem.spec, SETTINGS)
    score = partial(Evaluator(problem.scored).figures, catalogue.build(rules, problem.spec), SETTINGS)
    middle, requests = SETTINGS // 2, list(zip(*(column.tolist() for column in jobs), strict=True))

    def events() -> tuple[float, np.ndarray]:
        initial = int(np.ceil(durations[times < 16 * STEP_S].sum() / (16 * STEP_S) / SLOTS / 0.8))
        sizes = [initial] * problem.scored.steps
        return simulate("inference", requests, sizes, STEP_S, COLD_START_S, SLOTS, ScalarHpa(rules[middle], STEP_S))

    np.testing.assert_allclose(score()[middle]["gpu_hours"], events()[0], rtol=0.1)
    return clock.rates({"gpusim": (score, SETTINGS), "SimPy": (events, 1)})
