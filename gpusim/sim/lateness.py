"""Count the requests that miss a latency limit, one step at a time, for a constraint to learn from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functionalize
from torch.nn.functional import pad

from gpusim.runtime.trees import map_tensors, rebuilder, tensors_in
from gpusim.sim.params import Params
from gpusim.sim.service import Served
from gpusim.sim.spec import EnvSpec
from gpusim.sim.waits import QueueHistory
from gpusim.workloads.demand import Arrivals

# These are the tensors of a `QueueHistory` [lookahead, clusters], whose jobs come first and may yet be late. There are
# none before the first step.
Undecided = tuple[Tensor, ...]


class StepRecord(NamedTuple):
    """What the count needs of one step. Each tensor is [clusters]."""

    queue: QueueHistory
    dropped: Tensor | None
    for_histories: tuple[Any, Arrivals] | None  # the last arguments of `Scoring.histories`


def record_of(served: Served, incoming_jobs: Tensor, arrivals: Arrivals, has_tokens: bool) -> StepRecord:
    """Do the pure part, which is compiled with the step. Only a limit on tokens needs `for_histories`."""
    admitted = incoming_jobs if served.dropped is None else (incoming_jobs - served.dropped).clamp_min(0)
    jobs, done, backlog, capacity = map(Tensor.double, (admitted, served.done, served.backlog, served.capacity))
    queue = QueueHistory(jobs, done, backlog, capacity, served.delay)
    return StepRecord(queue, served.dropped, (served.latency, arrivals) if has_tokens else None)


class Lateness:
    """This counter judges a step's requests as scoring does, as soon as the steps after it show their wait."""

    def __init__(self, spec: EnvSpec, latency: str, limit_s: float) -> None:
        self._scoring, self._latency, self.limit = spec.scoring, latency, limit_s / spec.model.step_s
        self.has_tokens, self._waits = latency != "wait", spec.scoring.latencies[latency]
        self._lookahead = self._waits.lookahead(self.limit)
        self._can_be_late = self._lookahead < spec.longest_episode

    def count(self, params: Params, undecided: Undecided, record: StepRecord, done: Tensor) -> tuple[Undecided, Tensor]:
        """Return what is left undecided, and the requests, float32 [clusters], that were dropped or found late."""
        late = torch.zeros_like(done, dtype=torch.float32) if record.dropped is None else record.dropped.float()
        if not self._can_be_late:
            return undecided, late
        queue = self._history(params, map_tensors(lambda each: each[None], record))
        newest = tensors_in(queue)
        if not undecided:
            jobs, *rest = (each.expand(self._lookahead, *each.shape[1:]) for each in newest)
            undecided = (torch.zeros_like(jobs), *rest)
        window = [torch.cat(pair) for pair in zip(undecided, newest, strict=True)]
        late = late + self._waits.count_late(rebuilder(queue)(iter(window)), self.limit)[0].float()
        return forgotten(tuple(each[1:] for each in window), done), late

    def count_waited(self, params: Params, records: StepRecord) -> Tensor:
        """Return each step's admitted requests that are late, with their gradient, from `records` [steps, clusters].

        The last steps, which the records do not decide, count none. Dropped requests are late too, and are left out.
        """

        def count(params: Params, records: StepRecord) -> Tensor:
            history = self._history(params, records)
            # Otherwise finishing fewer requests would seem to help a limit on TPOT.
            return self._waits.count_late(history._replace(jobs=history.jobs.detach()), self.limit)

        if self._lookahead >= len(records.queue.jobs):
            return torch.zeros_like(records.queue.jobs)
        # Scoring works in place for speed, which a gradient cannot pass.
        return pad(functionalize(count)(params, records), (0, 0, 0, self._lookahead))

    def restored(self, saved: Sequence[Tensor]) -> Undecided:
        """Take saved requests, unless they were kept for a limit of another length."""
        return tuple(saved) if saved and len(saved[0]) == self._lookahead else ()

    def _history(self, params: Params, records: StepRecord) -> QueueHistory:
        if not self.has_tokens:
            return records.queue
        assert self._scoring.histories is not None and records.for_histories is not None
        return self._scoring.histories(params, records.queue, *records.for_histories)[self._latency]


def forgotten(undecided: Undecided, where: Tensor | None = None) -> Undecided:
    """Drop the requests of the clusters whose episode ends, or of all."""
    if not undecided:
        return ()
    jobs, *rest = undecided
    return torch.zeros_like(jobs) if where is None else jobs.masked_fill(where, 0.0), *rest
