from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpusim.evaluation.slo import LateCounter, SloTarget
from gpusim.sim.waits import FluidWaits, JobWaits, QueueHistory


def tallied(arrivals, capacities, block, kind, limit=2.0, window=None):
    rows, backlog = [], 0
    for jobs, capacity in zip(arrivals, capacities, strict=True):
        done = min(backlog + jobs, capacity)
        backlog += jobs - done
        rows.append((jobs, done, backlog, capacity))
    waits = kind(1, 1, len(rows), torch.device("cpu"))
    counts = LateCounter(SloTarget("wait", 0.95, limit, window), kind, 1.0, len(rows), torch.zeros(1).double())
    for part in torch.tensor(rows, dtype=torch.float64).split(block):
        history = QueueHistory(*part.T[..., None])
        waits.add(history)
        counts.add(history, None)
    waits.finish(torch.tensor([float(len(rows))]))
    return waits, counts.counts


histories = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 7)), min_size=1, max_size=40)
limits = st.sampled_from([0, 0.37, 1, 2, 3.61, 60])


@given(histories, st.integers(1, 9), limits, st.integers(1, 50))
def test_whole_jobs_match_a_real_queue(steps, block, limit, window):
    queue, waited = deque(), []  # (arrival, wait)
    for now, (jobs, capacity) in enumerate(steps):
        queue += [now] * jobs
        waited += [(arrived := queue.popleft(), now - arrived) for _ in range(min(capacity, len(queue)))]
    arrivals, expected = np.array(waited + [(arrived, len(steps) - arrived) for arrived in queue]).T
    waits, counts = tallied(*zip(*steps, strict=True), block, JobWaits, limit, window)
    assert waits.mean().item() == pytest.approx(np.mean(expected))
    assert waits.quantile(0.951).item() == pytest.approx(np.quantile(expected, 0.951, method="inverted_cdf"))
    assert counts.own.arrivals[:, 0].tolist() == np.bincount(arrivals // window).tolist()
    assert counts.own.late[:, 0].tolist() == np.bincount(arrivals // window, expected > limit).tolist()


@given(histories, st.integers(1, 9), limits)
def test_a_fluid_cohort_waits_until_its_backlog_is_cleared(steps, block, limit):
    backlog, expected = 0, []
    for now, (jobs, capacity) in enumerate(steps):
        ahead = backlog = max(0, backlog + jobs - capacity)
        wait = 0.0
        for _, later in steps[now + 1 :]:
            wait, ahead = wait + max(0, ahead) / max(ahead, later, 1), ahead - later
        expected += [wait] * jobs
    waits, counts = tallied(*zip(*steps, strict=True), block, FluidWaits, limit)
    assert waits.mean().item() == pytest.approx(np.mean(expected))
    assert counts.own.late.item() == sum(wait > limit for wait in expected)


@pytest.mark.parametrize("kind", [FluidWaits, JobWaits])
def test_waits_far_longer_than_the_carry(kind):
    # Three arrive a step for 3,000 steps and one leaves, so waits are uniform from 0 to 6,000.
    waits, counts = tallied([3] * 3000 + [0] * 6000, [1] * 9000, 100, kind, limit=5700)
    assert [waits.mean().item(), waits.quantile(0.95).item()] == pytest.approx([3000, 5700], rel=0.02)
    assert counts.own.late.item() == pytest.approx(450, abs=3)
