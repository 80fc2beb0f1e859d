"""Count the requests that miss a latency limit, one step at a time, for a constraint to learn from."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors, rebuilder, tensors_in
from gpusim.sim.params import Params
from gpusim.sim.service import Served
from gpusim.sim.spec import EnvSpec
from gpusim.sim.waits import QueueHistory
from gpusim.workloads.demand import Arrivals


class StepRecord(NamedTuple):
    """What the count needs of one step. Each tensor is [clusters]."""

    queue: QueueHistory
    dropped: Tensor | None
    for_histories: tuple[Any, Arrivals] | None  # the last arguments of `Scoring.histories`


class Lateness:
    """This counter judges a step's requests as scoring does, as soon as the steps after it show their wait."""

    def __init__(self, spec: EnvSpec, latency: str, limit_s: float) -> None:
        self._scoring, self._latency, self._limit = spec.scoring, latency, limit_s / spec.model.step_s
        self._waits = spec.scoring.latencies[latency]
        self._lookahead = self._waits.lookahead(self._limit)
        self._can_be_late = self._lookahead < spec.longest_episode
        # These are the tensors of a `QueueHistory` [lookahead, clusters], whose jobs come first and may yet be late.
        self.undecided: list[Tensor] = []

    def record(self, served: Served, incoming_jobs: Tensor, arrivals: Arrivals) -> StepRecord:
        """Do the pure part, which is compiled with the step."""
        admitted = incoming_jobs if served.dropped is None else (incoming_jobs - served.dropped).clamp_min(0)
        jobs, done, backlog, capacity = map(Tensor.double, (admitted, served.done, served.backlog, served.capacity))
        queue = QueueHistory(jobs, done, backlog, capacity, served.delay)
        return StepRecord(queue, served.dropped, None if self._latency == "wait" else (served.latency, arrivals))

    def count(self, params: Params, record: StepRecord, done: Tensor) -> Tensor:
        """Return the requests, float32 [clusters], that this step dropped or showed to be late."""
        late = torch.zeros_like(done, dtype=torch.float32) if record.dropped is None else record.dropped.float()
        if not self._can_be_late:
            return late
        queue, _, for_histories = map_tensors(lambda each: each[None], record)
        if for_histories is not None:
            assert self._scoring.histories is not None
            queue = self._scoring.histories(params, queue, *for_histories)[self._latency]
        newest = tensors_in(queue)
        if not self.undecided:
            jobs, *rest = (each.expand(self._lookahead, *each.shape[1:]) for each in newest)
            self.undecided = [torch.zeros_like(jobs), *rest]
        window = [torch.cat(pair) for pair in zip(self.undecided, newest, strict=True)]
        self.undecided = [each[1:] for each in window]
        self.forget(done)
        return late + self._waits.count_late(rebuilder(queue)(iter(window)), self._limit)[0].float()

    def forget(self, where: Tensor | None = None) -> None:
        """Drop the undecided requests of the clusters whose episode ends, or of all."""
        if where is None or not self.undecided:
            self.undecided = []
        else:
            self.undecided = [self.undecided[0].masked_fill(where, 0.0), *self.undecided[1:]]

    def restore(self, undecided: list[Tensor]) -> None:
        """Take saved requests, unless they were kept for a limit of another length."""
        self.undecided = undecided if undecided and len(undecided[0]) == self._lookahead else []
