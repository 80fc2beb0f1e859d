"""The inner step that adapts a policy to each task, and the outer loss that differentiates through it."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap

from gpusim.rl.agents.gaussian import GaussianPolicy, log_probability

Weights = dict[str, Tensor]


class Samples(NamedTuple):
    """A batch of imagined steps for each task. Each tensor is [tasks, samples, ...]."""

    features: Tensor
    actions: Tensor
    log_probs: Tensor  # log-probabilities under the policy that acted
    advantages: Tensor  # advantages, which are 0 after an episode's end


def adapt(policy: GaussianPolicy, first: Samples, rate: float) -> Weights:
    """Take one policy-gradient step for each task. Return weights [tasks, ...], differentiable in the policy's own."""

    def loss(weights: Weights, samples: Samples) -> Tensor:
        return -(_ratios(policy, weights, samples) * samples.advantages).mean()

    weights: Weights = dict(policy.named_parameters())
    gradients = vmap(grad(loss), in_dims=(None, 0))(weights, first)
    return {name: weight - rate * gradients[name] for name, weight in weights.items()}


def outer_loss(policy: GaussianPolicy, first: Samples, second: Samples, rate: float, clip: float) -> Tensor:
    """Return PPO's clipped loss of the adapted policies, on the batch that they collected."""
    ratios = vmap(lambda weights, samples: _ratios(policy, weights, samples))(adapt(policy, first, rate), second)
    return -torch.minimum(ratios * second.advantages, ratios.clamp(1 - clip, 1 + clip) * second.advantages).mean()


def distribution(policy: GaussianPolicy, weights: Weights, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return each task's mean action [tasks, N, 1] and log deviation [tasks, 1, 1], for features [tasks, N, F]."""
    mean, log_stddev = vmap(lambda own, rows: functional_call(policy, own, rows))(weights, features)
    return mean, log_stddev[:, None, None]


def _ratios(policy: GaussianPolicy, weights: Weights, samples: Samples) -> Tensor:
    log_probs = log_probability(samples.actions, *functional_call(policy, weights, samples.features))
    return (log_probs - samples.log_probs).exp()
