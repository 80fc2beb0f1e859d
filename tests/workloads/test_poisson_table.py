from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from gpusim import GpusimError, make_env
from gpusim.workloads.poisson_table import PoissonTable
from gpusim.workloads.threefry import threefry


@pytest.mark.parametrize(
    "words",  # key, counter, result: the known answers published with Random123
    [
        (0, 0, 0, 0, 0x6B200159, 0x99BA4EFE),
        (*[0xFFFFFFFF] * 4, 0x1CB996FC, 0xBB002BE7),
        (0x13198A2E, 0x03707344, 0x243F6A88, 0x85A308D3, 0xC4923A9C, 0x483DF7A0),
    ],
)
def test_threefry_gives_the_published_answers(words, device):
    words = torch.tensor(words, device=device).int()
    assert torch.equal(torch.stack(threefry(words[:2].unbind(), words[2:4].unbind())), words[4:])


@given(st.floats(1e-6, 3000))
@example(0.0)
@example(12.0)
def test_the_table_holds_every_chance_far_into_the_tails(rate):
    table, weights = PoissonTable.of(rate, torch.device("cpu")), Counter()
    for column, entry in enumerate(table.entries.tolist()):
        kept, alias = divmod(entry, table.columns)
        weights[column] += kept
        weights[alias] += 2**63 // table.columns - kept
    counts = table.only_lowest + np.arange(table.columns)
    chances = [weights[column] / 2**63 for column in range(table.columns)]
    np.testing.assert_allclose(chances, stats.poisson.pmf(counts, rate), rtol=1e-9, atol=2.0**-62)
    assert stats.poisson.cdf(counts[0] - 1, rate) + stats.poisson.sf(counts[-1], rate) < 2.0**-63


def test_the_compiled_step_draws_the_same_bits(device):
    envs = [make_env("hard", 37, device, overrides=["env.sampler=table", f"compile={mode}"]) for mode in (False, True)]
    for _ in range(20):
        eager, compiled = (env.step(torch.full((37,), 3.0)) for env in envs)
        torch.testing.assert_close(*((dict(obs), reward, done) for obs, reward, done, _ in (eager, compiled)))


@pytest.mark.parametrize("override", ["workload=daily", "env.job_arrival_rate={low:1,high:2}"])
def test_endlessly_many_rates_are_refused(override):
    with pytest.raises(GpusimError, match=r"use env\.sampler=torch"):
        make_env("easy", overrides=["env.sampler=table", override])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_load_with_a_few_rates_draws_each_step_at_its_own(compiled, device):
    """The rate is 100 and 300 in turn, for 5 steps each, and the one episode starts at the start."""
    load = ["workload=steps", "workload.every_s=10", f"workload.days={40 / 86_400}", "workload.test_days=0"]
    overrides = [*load, "env.max_steps=40", "env.job_arrival_rate=200", "env.sampler=table", f"compile={compiled}"]
    env = make_env("easy", 4000, device, overrides=overrides)
    arrivals = torch.stack([env.step(torch.zeros(4000))[3]["final_obs"]["incoming_jobs"] for _ in range(15)]).double()
    rates = [100] * 5 + [300] * 5 + [100] * 5
    assert arrivals.mean(1).tolist() == pytest.approx(rates, rel=0.01)
    assert arrivals.var(1).tolist() == pytest.approx(rates, rel=0.1)
