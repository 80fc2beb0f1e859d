"""From settings to the env that agents train in, and to the scenarios that policies are chosen and scored on."""

import dataclasses
import math
from functools import cached_property
from typing import Any, NoReturn, Self

import torch

from gpusim.common.errors import GpusimError
from gpusim.evaluation.scenario import Purchase, Scenario, Span
from gpusim.evaluation.slo import slo_of, window_steps
from gpusim.runtime import Runtime, derive_seed
from gpusim.settings.fields import Range
from gpusim.settings.run import RunSettings
from gpusim.sim.critic import shows_critic
from gpusim.sim.env import ClusterEnv
from gpusim.sim.params import HOUR_S
from gpusim.sim.scoring import SpanScoring
from gpusim.sim.services import build_spec, resolve_env, resolve_routing
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.pool import alone
from gpusim.workloads.shapes import DAY_S
from gpusim.workloads.workload import OwnWorkload, Workload

FIT_EPISODES, SEARCH_EPISODES, FIT_WINDOWS = 2048, 64, 256
MOST_WINDOWS, SHORTEST_WINDOW_S = 16, 6 * 3600
SCREENED_WINDOWS = 8  # With this many windows or more, a search can drop candidates after a few of them.
MOST_DAYS = 4  # A world has at most this many days.
FEWEST_COLD_STARTS, FEWEST_REQUESTS = 10, 200  # A scored span needs these, and an hour, to mean something.
# Each scored service keeps one value of each of these ranges, from a Halton sequence in this base.
FLEET_RANGES = {"workload.scale": 2, "workload.duration_s": 3, "env.cold_start_s": 5, "env.metric_delay_s": 7}


class Problem:
    """Policies are scored on separate episodes."""

    scenario_type = Scenario

    def __init__(self, settings: RunSettings, runtime: Runtime, spec: EnvSpec, purchase: Purchase | None) -> None:
        self.settings, self.runtime, self.spec, self.purchase = settings, runtime, spec, purchase
        self.slo = slo_of(settings.slo)
        self.margin = settings.tune.margin if self.slo else 0.0
        scoring, wanted = spec.scoring, settings.eval.replay
        has_engine = isinstance(scoring, SpanScoring) and scoring.engine is not None
        self.simulates_events = has_engine and (bool(self.slo) if wanted == "auto" else wanted)
        if wanted is True and not has_engine:
            raise GpusimError("this env follows every job already, and has no event simulation; remove eval.replay")
        if any(target.latency not in scoring.latencies for target in self.slo):
            raise GpusimError("this env has no tokens to time; choose env=llm, or limit slo.p95_wait_s instead")
        if settings.slo.every_s is not None and settings.slo.every_s < spec.model.step_s:
            raise GpusimError(
                f"slo.every_s is shorter than a step; raise it to env.step_s={spec.model.step_s:g} or more"
            )

    @staticmethod
    def of(settings: RunSettings, workload: Workload | OwnWorkload = None) -> "Problem":
        """Build a problem. A `workload` that is already open, or the caller's own, replaces the one in the settings."""
        runtime = Runtime(settings.device, settings.compile)
        # This refuses bad settings before a long trace is read.
        env, routing = resolve_env(settings.env), resolve_routing(settings.env.kind, settings.eval.routing)
        if not isinstance(workload, Workload):
            workload = Workload.open(settings.workload, workload)
        spec = build_spec(env, dataclasses.replace(workload, settings=settings.workload), routing, runtime.device)
        return Problem.of_spec(settings, runtime, spec)

    @staticmethod
    def of_spec(settings: RunSettings, runtime: Runtime, spec: EnvSpec) -> "Problem":
        kind = SpanProblem if isinstance(spec.scoring, SpanScoring) else Problem
        return (PoolProblem if spec.workload.members else kind)(settings, runtime, spec, None)

    def replace(self, **changes: Any) -> Self:
        """Return the problem with another `spec`, `purchase` or `settings`, which must leave the fleet as it is."""
        fields = {name: getattr(self, name) for name in ("settings", "runtime", "spec", "purchase")}
        return type(self)(**fields | changes)

    def variant(self, **groups: dict[str, Any]) -> Self:
        """Return the problem with these keys of these groups of settings changed, sharing its compiled code."""
        changed = {name: dataclasses.replace(getattr(self.settings, name), **keys) for name, keys in groups.items()}
        settings, spec = dataclasses.replace(self.settings, **changed), self.spec
        if changed.keys() & {"env", "workload"} or settings.eval.routing != self.settings.eval.routing:
            workload = dataclasses.replace(spec.workload, settings=settings.workload)
            spec = build_spec(settings.env, workload, settings.eval.routing, spec.device)
        return self.replace(settings=settings, spec=spec)

    @property
    def has_python_workload(self) -> bool:
        """Return whether the load is a function, which the settings cannot name."""
        return self.spec.workload.shape is not None and self.settings.workload.plugin is None

    @property
    def assumed(self) -> tuple[str, ...]:
        """Return the keys that were neither given nor measured. For a built-in load, the preset counts as given."""
        return self.settings.assumed if self.spec.workload.is_own else ()

    def buying(self, purchase: Purchase | None) -> Self:
        """Return the same arrivals, with this reservation and spot share."""
        return self if purchase == self.purchase else self.replace(purchase=purchase)

    def make_env(self, runtime: Runtime | None = None, for_user: bool = False) -> ClusterEnv:
        """Build the env. Only a user's own code reads the critic's features and the cost, so only it pays for them."""
        settings, has_critic = self.settings, for_user and shows_critic(self.spec)
        limit = (self.slo[0].latency, self.slo[0].limit_s) if for_user and self.slo else None
        runtime = runtime or self.runtime
        return ClusterEnv(self.spec, settings.env.num_envs, runtime, settings.seed, settings, has_critic, limit)

    @cached_property
    def scored(self) -> Scenario:
        """Return the held-out arrivals. Nothing is trained or chosen on them, unless `split=all` says so."""
        return self._episodes(self.settings.split, self.settings.eval.episodes, "scored")

    @cached_property
    def fit(self) -> Scenario:
        """Return the arrivals on which the settings of rules are chosen."""
        return self.sample("fit")

    @cached_property
    def search(self) -> Scenario:
        """Return the fit arrivals for rules with many settings. Where all episodes are alike, fewer are enough."""
        return self.fit.first(SEARCH_EPISODES) if self.spec.timeline is None else self.fit

    @cached_property
    def validation(self) -> Scenario:
        """Return a few episodes, for learning curves."""
        return self._episodes("fit", self.spec.scoring.validation_episodes, "validation")

    def sample(self, split: str) -> Scenario:
        """Return a cheaper stand-in for the whole of a part."""
        return self._episodes(split, FIT_EPISODES if self.spec.timeline is None else FIT_WINDOWS, split)

    def periods(self) -> tuple[Scenario, int]:
        """Return the fit part as periods that can be resampled, and how many of them stand for the scored part."""
        return (episodes := self.fit.first(SEARCH_EPISODES)), episodes.draws

    def caveats(self) -> list[str]:
        """Return what about the scored load would mislead a reader of the results."""
        if (line := self.spec.timeline) is None:
            return []
        shortest = min(line.fit_steps, len(self._part(self.settings.split)))
        repeats = f"a part of the load has only {shortest} steps, and repeats to fill an episode; lower env.step_s"
        return [repeats] if shortest < self.scored.steps else []

    def too_short(self) -> str | None:
        """Return why the scored load cannot show whether settings will hold, if it cannot."""
        return None

    def _episodes(self, split: str, count: int, purpose: str) -> Scenario:
        """Return episodes, which on a timeline are spread evenly over the part. Overlaps would narrow intervals."""
        seed, steps = derive_seed(self.settings.eval_seed, purpose), self.spec.longest_episode
        if self.spec.timeline is None:
            return self.scenario_type(self.spec, self.runtime, self.slo, seed, count, steps)
        part = self._part(split)
        windows = max(1, len(part) // steps)
        count = min(count, windows)
        origins = part.start + torch.arange(count, device=self.runtime.device) * windows // count * steps
        return self.scenario_type(self.spec, self.runtime, self.slo, seed, count, steps, origins, part)

    def _part(self, split: str) -> range:
        assert self.spec.timeline is not None
        if not (part := self.spec.timeline.part(split)):
            raise GpusimError(
                "the test part of the load is empty; raise workload.test_days, or score it with split=all"
            )
        return part


class SpanProblem(Problem):
    """Policies are scored in one pass over a part of the timeline, after a warm-up on the load before it."""

    scenario_type = Span

    @cached_property
    def scored(self) -> Span:
        settings, part = self.settings, self._part(self.settings.split)
        warm_up = min(self._warm_up_steps, part.start)
        draws = settings.eval.draws if self.spec.is_random else 1
        origins = torch.full((draws,), part.start - warm_up, device=self.runtime.device)
        seed = derive_seed(settings.eval_seed, "scored")
        return self._span(seed, len(part), origins, part.stop, warm_up, False)

    @cached_property
    def fit_in_one_run(self) -> Span:
        """Return the fit part as the event simulation needs it."""
        return self.sample("fit", in_one_run=True)

    def sample(self, split: str, in_one_run: bool = False) -> Span:
        """Return one draw of a part, as windows side by side where the service allows it."""
        model, part = self.spec.model, self._part(split)
        # With no earlier data, warm up on the first 20% at most, so that the initial fleet size cannot bias tuning.
        warm_up = min(self._warm_up_steps, max(part.start, len(part) // 5))
        length, windows = part.stop - max(part.start, warm_up), 1
        if self._scoring.parallel_windows and not model.has_budget and not in_one_run:
            windows = min(MOST_WINDOWS, max(1, int(length * model.step_s // SHORTEST_WINDOW_S)))
        steps = length // windows
        if self.slo and windows > 1:  # Each must hold whole windows of the SLO, and together they leave out few.
            unit = window_steps(self.slo[0].window_s or HOUR_S, model.step_s, length)
            most = max(1, min(windows, length // unit))
            counts = range(most, (SCREENED_WINDOWS - 1 if most >= SCREENED_WINDOWS else most // 2), -1)
            windows = max(counts, key=lambda count: length // unit // count * count)
            steps = length if windows == 1 else length // unit // windows * unit
        origins = part.stop - torch.arange(1, windows + 1, device=self.runtime.device) * steps - warm_up
        return self._span(derive_seed(self.settings.eval_seed, split), steps, origins, part.stop, warm_up, windows > 1)

    def periods(self) -> tuple[Span, int]:
        """Return the fit days, or the whole fit part where one day depends on the last."""
        whole, step_s = self.fit_in_one_run, self.spec.model.step_s
        steps = max(1, round(max(DAY_S, self.settings.slo.every_s or 0) / step_s))
        if not self._scoring.parallel_windows or self.spec.model.has_budget or steps >= whole.steps:
            return whole, 1
        origins = torch.linspace(0, whole.steps - steps, math.ceil(whole.steps / steps - 0.1), dtype=torch.float64)
        days = self._span(
            whole.seed, steps, origins.long().to(self.runtime.device), whole.part.stop, whole.warm_up, True
        )
        return days, min(max(1, round(len(self._part(self.settings.split)) / steps)), MOST_DAYS)

    @property
    def over_limit(self) -> float:
        """Return the share of the scored span in which the load needs more than the most GPUs, unless it is slight."""
        model, work = self.spec.model, self.scored.offered_work[self.scored.warm_up :]
        share = float((work > model.supply.max_gpus * model.service.slots).double().mean())
        return share * (share > 0.05)

    def caveats(self) -> list[str]:
        line, notes = self.spec.timeline, []
        assert line is not None
        if over := self.over_limit:
            notes.append(
                f"the load needs more than env.max_gpus={self.settings.env.gpu_limit} for {over:.0%} of the scored "
                "span; raise it unless that limit is real"
            )
        if self.settings.split == "test":
            change = line.profile[line.fit_steps :].mean() / line.profile[: line.fit_steps].mean() - 1
            if abs(change) > 0.15:
                notes.append(
                    f"the test days have {abs(change):.0%} {'more' if change > 0 else 'fewer'} arrivals an hour than "
                    "the fit days, and the cost per 30 days extends the test days alone"
                )
        return notes

    def too_short(self) -> str | None:
        scored, step_s = self.scored, self.spec.model.step_s
        needed_s = max(
            HOUR_S, FEWEST_COLD_STARTS * self.settings.env.longest_cold_start_s, self.settings.slo.every_s or 0
        )
        requests = scored.first_draw_counts[scored.warm_up :].sum()
        if scored.steps * step_s >= needed_s and requests >= FEWEST_REQUESTS:
            return None
        return (
            f"the scored span has only {scored.steps * step_s:,.0f} s and {requests:,} requests, too little to show "
            f"whether settings hold; score at least {needed_s:,.0f} s and {FEWEST_REQUESTS} requests, and ideally days"
        )

    def _span(self, seed: int, steps: int, origins: torch.Tensor, stop: int, warm_up: int, is_parallel: bool) -> Span:
        place = (len(origins), steps, origins, range(stop), warm_up, is_parallel)
        return Span(self.spec, self.runtime, self.slo, seed, *place, self.purchase)

    @property
    def _scoring(self) -> SpanScoring:
        assert isinstance(self.spec.scoring, SpanScoring)
        return self.spec.scoring

    @property
    def _warm_up_steps(self) -> int:
        given = self.settings.eval.warm_up_s
        return round((self._scoring.warm_up_s if given is None else given) / self.spec.model.step_s)


class PoolProblem(SpanProblem):
    """Agents train on many services at once, and each held-out service is scored as a problem of its own."""

    @cached_property
    def services(self) -> dict[str, Problem]:
        """Return the problems of the held-out services, or with `split=all` of every service."""
        members = self.spec.workload.members.items()
        names = [name for name, each in members if each.is_held_out or self.settings.split == "all"]
        return {name: self._service(name, index) for index, name in enumerate(names)}

    def _service(self, name: str, index: int) -> Problem:
        """Return one service on one fleet. It keeps the pool's model, so that agents see what they saw in training."""
        pool, workload = self.spec, alone(self.spec.workload, name, self.spec.env)
        groups: dict[str, Any] = {"workload": workload.settings, "env": self.settings.env}
        for key, base in FLEET_RANGES.items():
            group, field = key.split(".")
            if isinstance(span := getattr(groups[group], field), Range):
                value = float(f"{span.low + _halton(index + 1, base) * (span.high - span.low):.3g}")
                value = min(max(value, span.low), span.high)
                is_observed = field == "duration_s" and workload.trace and workload.trace.requests is None
                groups[group] = dataclasses.replace(
                    groups[group], **{field: Range(value, value) if is_observed else value}
                )
        settings, workload = dataclasses.replace(self.settings, **groups), Workload(groups["workload"], workload.trace)
        spec = build_spec(settings.env, workload, pool.routing, pool.device)
        longest = {"cold_start": pool.model.supply.replica_start, "metric_delay": pool.model.metric_delay}
        spec = spec.with_room_for(**{key: steps for key, steps in longest.items() if key in pool.varying})
        view = dataclasses.replace(spec.model.view, cold_start=pool.cold_start)  # type: ignore[type-var]
        spec = dataclasses.replace(spec, model=dataclasses.replace(spec.model, view=view))
        return Problem.of_spec(settings, self.runtime, spec)

    @cached_property
    def scored(self) -> NoReturn:
        raise GpusimError("an evaluator scores one service; use workload.path, or score many with gpusim.score")

    def sample(self, split: str, in_one_run: bool = False) -> NoReturn:
        raise GpusimError("this policy is fitted to one service; use workload.path, or list it in policies=")


def _halton(index: int, base: int) -> float:
    """Return the digits of `index`, mirrored at the point. Such numbers spread evenly from 0 to 1."""
    return (index % base + _halton(index // base, base)) / base if index else 0.0
