"""The counters of a fleet's processes add up to counts that were worked out by hand."""

import numpy as np
import pytest

from gpusim.traces.prometheus import processes
from gpusim.traces.prometheus.client import Series

EDGES = np.arange(0, 601, 60)


def counter(values, pod="a"):
    """Return a series with a sample at each edge whose value is not None."""
    times = [time for time, value in zip(EDGES, values, strict=True) if value is not None]
    return Series({"pod": pod}, np.array(times, float), np.array([each for each in values if each is not None], float))


_ = None
CASES = {
    "reset": ([500, 600, 700, 40, 140, 240, 340, 440, 540, 640, 740], [100, 100, 40, *[100] * 7], [1] * 10),
    "unscraped": ([0, 100, _, _, _, _, 600, 700, 800, 900, 1000], [100] * 10, [1] * 10),
    "new": ([_, _, _, 70, 170, 270, _, _, _, _, _], [0, 0, 70, 100, 100, *[0] * 5], [0, 0, 0, 1, 1, *[0] * 5]),
    "name used again": ([500, 600, _, _, _, _, _, _, 30, 130, 230], [100, *[0] * 6, 30, 100, 100], [1, *[0] * 7, 1, 1]),
    "relabelled": ([*[_] * 8, 9000, 9100, 9200], [*[0] * 7, 100, 100, 100], [*[0] * 8, 1, 1]),
}


@pytest.mark.parametrize(("values", "counts", "replicas"), CASES.values(), ids=CASES)
def test_a_process_s_counts_and_presence(values, counts, replicas):
    both = [counter(values), counter(list(range(11)), "b")]
    np.testing.assert_allclose(processes.increases(both, EDGES).counts, np.add(counts, 1))
    np.testing.assert_array_equal(processes.replicas(both, EDGES[:-1], 60), np.add(replicas, 1))


def test_steps_in_which_no_process_was_scraped_are_not_seen():
    is_seen = processes.increases([counter(CASES["unscraped"][0])], EDGES[:-1] + 1).is_seen
    assert is_seen.tolist() == [False] * 6 + [True] * 3


def test_a_sample_moves_to_its_scrape_and_a_last_one_to_the_middle_of_its_step():
    values = Series({}, np.array([60.0, 120, 180]), np.array([1.0, 2, 3]))
    stamps = Series({}, np.array([60.0, 120]), np.array([45.0, 90]))
    assert processes.at_scrape_times([values], [stamps], 60)[0].times.tolist() == [45, 90, 150]
