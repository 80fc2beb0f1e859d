import json
from pathlib import Path

import pytest
import torch

from gpusim import GpusimError, LinearFeatureBaseline, calculate_gae_advantages

CASES = json.loads((Path(__file__).parents[1] / "data" / "gae.json").read_text())


def end_to_end(paths):
    """The paths as one env: [steps, 1, ...]."""
    joined = {
        key: torch.cat([torch.tensor(path[key], dtype=torch.float64) for path in paths])[:, None] for key in paths[0]
    }
    ends = torch.cat([torch.arange(len(path["rewards"])) == len(path["rewards"]) - 1 for path in paths])
    return joined | {"dones": ends[:, None]}


@pytest.mark.parametrize("case", CASES, ids=lambda case: str(case["gae_lambda"]))
def test_tasks_match_the_reference_whatever_follows_their_last_episode(case, device):
    tasks = [end_to_end(paths) for paths in (case["paths"], case["paths"][::-1])]
    batch = {key: torch.stack([task[key] for task in tasks]).to(device) for key in tasks[0]}
    for key in ("rewards", "returns", "advantages"):
        batch[key][1] *= 2  # the fit is linear, and must be separate for each task
    for key, values in batch.items():  # three steps of an episode that never ends
        tail = values[:, :3] + 5 if key in ("observations", "rewards") else torch.zeros_like(values[:, :3])
        batch[key] = torch.cat([values, tail], 1)
    got = calculate_gae_advantages(
        batch["observations"], batch["rewards"], batch["dones"], case["discount"], case["gae_lambda"]
    )
    torch.testing.assert_close(got, (batch["advantages"], batch["returns"]), rtol=0, atol=1e-6)


def test_a_fit_recovers_known_coefficients():
    obs = torch.randn(200, 8, 1, generator=torch.Generator().manual_seed(0))
    time_steps, truth, baseline = (
        torch.arange(200)[:, None].expand(-1, 8),
        LinearFeatureBaseline(),
        LinearFeatureBaseline(),
    )
    assert not baseline.predict(obs, time_steps).any()
    truth.coefficients = torch.tensor([1.0, -2, 3, 0, 0.5, 7], dtype=torch.float64)
    assert truth.predict(torch.tensor([[[20.0]]]), torch.tensor([[200]])).item() == 10 - 200 + 6 + 4 + 7
    baseline.fit(obs, time_steps, truth.predict(obs, time_steps))
    torch.testing.assert_close(baseline.coefficients, truth.coefficients, rtol=0, atol=1e-4)


def test_a_singular_fit_raises_the_ridge_and_a_hopeless_one_raises():
    obs, time_steps = torch.zeros(4, 1, 1), torch.zeros(4, 1)
    baseline = LinearFeatureBaseline(ridge=-4.0)  # cancels the constant feature's diagonal on the first try only
    baseline.fit(obs, time_steps, torch.ones(4, 1))
    assert baseline.coefficients[-1].item() == pytest.approx(4 / (4 - 40))
    with pytest.raises(GpusimError, match="could not be fitted"):
        baseline.fit(obs, time_steps, torch.full((4, 1), torch.nan))
