import numpy as np
import pytest
import torch
from scipy import stats

from gpusim import GpusimError, PrioritizedReplayBuffer
from tests.helpers import trained


def numbered(first, steps):
    ids = torch.arange(first, first + steps * 4).view(steps, 4)
    return {"id": ids}, ids[..., None].float(), {"id": ids}, ids.float()


def with_errors_equal_to_ids(device="cpu", **keywords):
    """SloStatus the transitions 1 to 20, with room for 4 more."""
    buffer = PrioritizedReplayBuffer(4, 6, {"id": torch.zeros(4, dtype=torch.int64)}, (1,), device, **keywords)
    buffer.add_bulk(*numbered(1, 5))
    buffer.update_priorities(-buffer.sample(2000)[2])
    return buffer


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_samples_fit_their_priorities_and_weights_undo_the_bias(alpha, device):
    buffer = with_errors_equal_to_ids(device, alpha=alpha, beta=0.5)
    chances = np.arange(1, 21) ** alpha / (np.arange(1, 21) ** alpha).sum()
    ids = buffer.sample_td(100_000, 0.9).obs["id"].cpu().numpy()
    counts = np.bincount(ids)[1:]
    assert stats.chisquare(counts, chances * len(ids)).pvalue > 1e-3
    assert (stats.chisquare(counts).pvalue < 1e-9) == (alpha > 0)
    weights = (20 * chances) ** -0.5
    np.testing.assert_allclose(buffer.importance_weights[:, 0].cpu(), weights[ids - 1] / weights.max(), rtol=1e-4)

    buffer.follow_schedules(1.0)
    rewards = buffer.sample(100_000)[2]
    weights = buffer.importance_weights
    assert float((rewards * weights).sum() / weights.sum()) == pytest.approx(10.5, abs=0.15)


def test_new_rows_get_the_highest_priority_and_incomplete_ones_serve_no_update():
    buffer = with_errors_equal_to_ids(alpha=1)
    buffer.add_bulk(*numbered(21, 1))
    buffer.add_bulk(*numbered(25, 1)[:2])  # wraps over the transitions 1 to 4
    priorities = np.minimum(np.arange(5, 25), 20)
    counts = buffer.sample_td(50_000, 0.9).obs["id"].bincount()
    assert not counts[:5].any()
    assert stats.chisquare(counts[5:], priorities / priorities.sum() * 50_000).pvalue > 1e-3
    assert buffer.sample(1000)[0]["id"].max() == 28
    with pytest.raises(GpusimError, match="one TD error for each"):
        buffer.update_priorities(torch.ones(3))


@pytest.mark.parametrize("agent", ["dqn", "td3", "sac"])
def test_agents_set_the_priorities_and_use_the_weights(agent):
    small = (f"agent={agent}", "buffer=prioritized", "env.num_envs=8", "agent.hidden=[8]", "train.total_steps=64")
    weighted, unweighted = (trained(*small, f"buffer.beta={beta}").learner for beta in (1, 0))
    assert len(weighted.buffer.priorities[: weighted.buffer.size].unique()) > 20
    assert not all(map(torch.equal, weighted.policy.parameters(), unweighted.policy.parameters()))
