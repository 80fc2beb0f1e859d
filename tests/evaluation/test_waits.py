from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpusim.evaluation.waits import QueueHistory, Waits


def tallied(arrivals, capacities, block, whole_jobs):
    rows, backlog = [], 0
    for jobs, capacity in zip(arrivals, capacities, strict=True):
        done = min(backlog + jobs, capacity)
        backlog += jobs - done
        rows.append((jobs, done, backlog, capacity))
    waits = Waits(1, 1, len(rows), 2.0, whole_jobs, torch.device("cpu"))
    for part in torch.tensor(rows, dtype=torch.float64).split(block):
        waits.add(QueueHistory(*part.T[:, None].contiguous()))
    waits.finish(torch.tensor([float(len(rows))]))
    return waits


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(0, 7)), min_size=1, max_size=40), st.integers(1, 9))
def test_whole_jobs_match_a_real_queue(steps, block):
    queue, expected = deque(), []
    for now, (jobs, capacity) in enumerate(steps):
        queue += [now] * jobs
        expected += [now - queue.popleft() for _ in range(min(capacity, len(queue)))]
    expected += [len(steps) - arrived for arrived in queue]
    waits = tallied(*zip(*steps, strict=True), block, whole_jobs=True)
    assert waits.mean().item() == pytest.approx(np.mean(expected))
    assert waits.late_share().item() == pytest.approx(np.mean(np.array(expected) > 2))
    assert waits.quantile(0.951).item() == pytest.approx(np.quantile(expected, 0.951, method="inverted_cdf"))


@pytest.mark.parametrize("whole_jobs", [False, True])
def test_waits_far_longer_than_the_carry(whole_jobs):
    # Three arrive a step for 3,000 steps and one leaves, so waits are uniform from 0 to 6,000.
    waits = tallied([3] * 3000 + [0] * 6000, [1] * 9000, 100, whole_jobs)
    assert [waits.mean().item(), waits.quantile(0.95).item()] == pytest.approx([3000, 5700], rel=0.02)
