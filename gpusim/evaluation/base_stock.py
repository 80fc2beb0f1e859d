"""The base-stock rule, which is the short formula that an agent on the classic model has to beat, and its search."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.regimes import RegimeDemand

EPISODES, ROUNDS, SHRINK = 512, 8, 0.6  # Each round's grid is this much finer than the last.
OFFSETS = (0.0, -1.0, 1.0, -2.0, 2.0)  # The centre comes first, so that it wins a tie.


@dataclass(frozen=True)
class _BaseStock(Rule):
    """The settings are a level and the GPUs for each waiting job, for each regime that the policy can see."""

    last_order: int | None  # GPUs that are requested after this step would not be ready before the episode ends.

    def act(self, settings: tuple[tuple[Tensor, Tensor], ...], memory: None, obs: Observation) -> tuple[Tensor, None]:
        level, share = settings[0]
        for regime, (own_level, own_share) in enumerate(settings[1:], 1):
            is_now = obs["regime"] == regime
            level, share = torch.where(is_now, own_level, level), torch.where(is_now, own_share, share)
        delta = (level + share * obs["queue_size"]).round().int() - obs["active_gpus"]
        if self.last_order is not None:
            delta = torch.where(obs["time_step"] > self.last_order, delta.clamp_max(0), delta)
        return delta, None


class BaseStockPolicy(RulePolicy):
    """A policy that asks for `round(level + share * queue)` GPUs, but starts none that would be ready too late."""

    def __init__(self, numbers: Tensor, spec: EnvSpec) -> None:
        """Take each regime's level and share, as [regimes, 2, 1] or [regimes, 2, candidates, 1]."""
        rule = _BaseStock(spec.longest_episode - 1 - spec.cold_start if spec.cold_start else None)
        super().__init__(rule, tuple((level, share) for level, share in numbers.contiguous()))

    def describe(self) -> dict[str, list[float]]:
        levels, shares = ([round(float(each), 6) for each in column] for column in zip(*self.settings, strict=True))
        return {"levels": levels, "queue_shares": shares}


def best_base_stock(fit: Scenario) -> BaseStockPolicy:
    """Search a grid around each regime's two numbers, move all regimes to their best points, and refine the grid."""
    fit, demand, device = fit.first(EPISODES), fit.spec.demand, fit.runtime.device
    is_visible = isinstance(demand, RegimeDemand) and demand.is_visible
    means = demand.chain.rates if isinstance(demand, RegimeDemand) and is_visible else [fit.spec.nominal.arrival_rate]
    rates, slots = torch.tensor(means, dtype=torch.float32, device=device), fit.model.service.slots
    centre = torch.stack([rates, torch.full_like(rates, 0.5)], 1) / slots  # [regimes, 2]
    spacing = rates.new_tensor([max(1, *means) ** 0.5 / 2, 0.2]) / slots
    grid = torch.cartesian_prod(*[rates.new_tensor(OFFSETS)] * 2)
    one_regime = torch.eye(len(rates), device=device)[:, None, :, None]
    best_return, best = -torch.inf, centre
    for _ in range(ROUNDS):
        moves = grid[:, None] * spacing * one_regime  # [the regime that moves, points, regimes, 2]
        candidates = (centre + moves).flatten(0, 1)
        policy = BaseStockPolicy(candidates.permute(1, 2, 0)[..., None], fit.spec)
        returns = rollout(fit, policy, RETURNS, len(candidates)).totals["return"].mean(1)
        if returns.max() > best_return:
            best_return, best = float(returns.max()), candidates[returns.argmax()]
        centre = centre + grid[returns.view(len(rates), -1).argmax(1)] * spacing
        spacing = spacing * SHRINK
    return BaseStockPolicy(best[..., None], fit.spec)
