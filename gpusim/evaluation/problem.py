"""From settings to the env that agents train in and the scenarios that policies are chosen and scored on."""

from dataclasses import dataclass
from functools import cached_property

import torch

from gpusim.errors import GpusimError, log
from gpusim.evaluation.scenario import Scenario
from gpusim.runtime import Runtime, derive_seed
from gpusim.settings.run import RunSettings
from gpusim.sim.env import ClusterEnv
from gpusim.sim.params import Model, build_model
from gpusim.workloads.build import build_workload
from gpusim.workloads.shapes import Shape

WARM_UP_S = {"inference": 3600.0, "batch": 7 * 86_400.0}
FIT_EPISODES = 2048
MOST_WINDOWS, SHORTEST_WINDOW_S = 16, 6 * 3600
VALIDATION_EPISODES = {"classic": 2048, "inference": 64, "batch": 8}


@dataclass(frozen=True)
class Problem:
    settings: RunSettings
    runtime: Runtime
    model: Model

    @classmethod
    def of(cls, settings: RunSettings, quiet: bool = False, shape: Shape | None = None) -> "Problem":
        runtime = Runtime(settings.device, settings.compile)
        workload = build_workload(settings.workload, settings.env, runtime.device, shape)
        for note in () if quiet else workload.notes:
            log.warning(note)
        return cls(settings, runtime, build_model(settings.env, workload, runtime.device, settings.workload.scale))

    def make_env(self, runtime: Runtime, seed: int | None = None) -> ClusterEnv:
        return ClusterEnv(self.model, self.settings.env.num_envs, runtime, self.settings.seed if seed is None else seed)

    @cached_property
    def scored(self) -> Scenario:
        """Held out: nothing is trained or chosen on these arrivals, unless `split=all` says so."""
        if self.model.params.is_classic:
            return self._episodes(self.settings.split, self.settings.eval.episodes, "scored")
        return self._span(self.settings.split, self.settings.eval.draws, "scored")

    @cached_property
    def fit(self) -> Scenario:
        """Where the settings of rules are chosen."""
        return self.quick("fit")

    def caveats(self) -> list[str]:
        """What about the scored load would mislead a reader of the results."""
        scored, params, line = self.scored, self.model.params, self.model.workload.timeline
        if line is None:
            return []
        if params.is_classic:
            shortest = min(line.fit_steps, len(self._part(self.settings.split)))
            repeats = f"a part of the load has only {shortest} steps, and repeats to fill an episode; lower env.step_s"
            return [repeats] if shortest < scored.steps else []
        notes, work = [], scored.offered_work[scored.warm_up :]
        if (over := (work > params.max_gpus * params.slots).mean()) > 0.05:
            notes.append(
                f"the load needs more than env.max_gpus={params.max_gpus} for {over:.0%} of the scored span; "
                "raise it unless that limit is real"
            )
        change = float(line.profile[line.fit_steps :].mean() / line.profile[: line.fit_steps].mean()) - 1
        if self.settings.split == "test" and abs(change) > 0.15:
            notes.append(
                f"the test days have {abs(change):.0%} {'more' if change > 0 else 'fewer'} arrivals an hour than the "
                "fit days, and the cost per 30 days extends the test days alone"
            )
        return notes

    def quick(self, split: str) -> Scenario:
        """One draw of a part. A request fleet forgets its past within a warm-up, so its windows run side by side."""
        params = self.model.params
        if params.is_classic:
            return self._episodes(split, FIT_EPISODES, split)
        part = self._part(split)
        # Where there is no past, the start of the part is the warm-up. Else the opening fleet would decide the choice.
        warm_up = min(self._warm_up_steps(), max(part.start, len(part) // 5))
        length = part.stop - max(part.start, warm_up)
        windows = min(MOST_WINDOWS, max(1, int(length * params.step_s // SHORTEST_WINDOW_S)))
        if params.jobs is not None or params.has_budget:
            windows = 1
        steps = length // windows
        origins = part.stop - torch.arange(1, windows + 1, device=self.runtime.device) * steps - warm_up
        seed = derive_seed(self.settings.seed, split)
        return Scenario(self.model, self.runtime, seed, windows, steps, warm_up, origins, range(part.stop), windows > 1)

    @cached_property
    def validation(self) -> Scenario:
        """Short, for learning curves."""
        return self._episodes("fit", VALIDATION_EPISODES[self.settings.env.kind], "validation")

    def _episodes(self, split: str, count: int, purpose: str) -> Scenario:
        seed, steps = derive_seed(self.settings.seed, purpose), self.model.longest_episode
        if self.model.workload.timeline is None:
            return Scenario(self.model, self.runtime, seed, count, steps)
        # Windows that overlapped would make the intervals look tighter than they are.
        part = self._part(split)
        windows = max(1, len(part) // steps)
        count = min(count, windows)
        origins = part.start + torch.arange(count, device=self.runtime.device) * windows // count * steps
        return Scenario(self.model, self.runtime, seed, count, steps, origins=origins, part=part)

    def _span(self, split: str, draws: int, purpose: str) -> Scenario:
        settings, part = self.settings, self._part(split)
        warm_up = min(self._warm_up_steps(), part.start)
        draws = draws if self.model.workload.is_random or self.model.varying else 1
        origins = torch.full((draws,), part.start - warm_up, device=self.runtime.device)
        seed = derive_seed(settings.seed, purpose)
        return Scenario(self.model, self.runtime, seed, draws, len(part), warm_up, origins, range(part.stop))

    def _warm_up_steps(self) -> int:
        env, given = self.settings.env, self.settings.eval.warm_up_s
        return round((WARM_UP_S[env.kind] if given is None else given) / env.step_s)

    def _part(self, split: str) -> range:
        assert self.model.workload.timeline is not None
        part = self.model.workload.timeline.part(split)
        if not part:
            raise GpusimError(
                "the test part of the load is empty; raise workload.test_days, or score it with split=all"
            )
        return part
