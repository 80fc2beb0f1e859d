"""The reward that agents learn from. Every reported figure uses the env's own."""

import torch
from torch import Tensor

from gpusim.sim.load import load_gpus
from gpusim.sim.observation import Observation, margin_gpus, soften
from gpusim.sim.params import Params, typical


class RewardShaping:
    """Takes out what every policy earns or pays, and scales what is left, waste and waiting, to order 1."""

    def __init__(self, params: Params) -> None:
        self.params, self.gpu_price, self.max_steps = params, typical(params.gpu_price), typical(params.max_steps)
        self.profit = max(0.0, typical(params.job_revenue) - self.gpu_price / params.slots)  # on one job
        self.unit = self.gpu_price or typical(params.wait_penalty) or typical(params.job_revenue) or 1.0

    def __call__(self, obs: Observation, reward: Tensor, next_obs: Observation) -> Tensor:
        if self.params.is_classic:
            # A difference of potentials leaves the best policy as it is (Ng, Harada and Russell, 1999). It also brings
            # forward the profit that an idle GPU's share of the budget would have made, which a discount would hide.
            coming, affordable = self._prospects(obs)
            gain = torch.minimum(*self._prospects(next_obs)) - torch.minimum(coming, affordable)
            luck = (next_obs["incoming_jobs"] - obs["expected_jobs"]) * (coming < affordable)  # noise with mean 0
            shaped = reward + self.profit * (gain.float() - luck)
            return shaped * obs["expected_jobs"].clamp_min(1).rsqrt() / (4 * self.unit)
        busy = next_obs["busy_slots"].float()
        needed = load_gpus(self.params, next_obs["incoming_jobs"], busy, torch.zeros_like(busy))
        margin = margin_gpus(obs["load_averages"][..., -2])
        waste = (reward + needed * self.gpu_price) / (margin * self.unit)
        # One shortage costs as much as hours of idling, and would swamp a squared loss. The logarithm understates it.
        return soften(waste) / 10

    def _prospects(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """The jobs that time still allows, and those that money does. Each is 0 once it has run out."""
        steps_left = self.max_steps - obs["time_step"]
        coming = torch.where(steps_left > 0, obs["queue_size"] + obs["expected_jobs"].double() * steps_left, 0.0)
        return coming, obs["current_budget"].clamp_min(0) * (self.params.slots / (self.gpu_price or 1e-30))
