"""A `Rule` is a policy as pure functions, whose settings and memory are arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.policy import Policy
from gpusim.runtime import Runtime
from gpusim.runtime.trees import tree_where
from gpusim.sim.params import Params
from gpusim.sim.service import Observation, require_observation


class Rule(Protocol):
    """Settings and memory are trees of tensors, with the cluster axes last.

    The rule itself holds only what shapes the computation, such as the length of a window. Equal rules share one
    compiled scan, whatever their settings. Subclass it to inherit the defaults, those of a rule with no memory.
    """

    reads_features: bool = False  # It needs obs["policy"] or obs["load_averages"].
    is_pure: bool = True  # Each cluster's result depends on its own arguments alone.

    def init(self, settings: Any, obs: Observation) -> Any:
        """Return the memory at the start of an episode."""
        return None

    def starting_at(self, settings: Any, first_step: Tensor, runtime: Runtime) -> Any:
        """Return the settings for runs that begin at these steps [draws], for a schedule or a memory of the past."""
        return settings

    def act(self, settings: Any, memory: Any, obs: Observation) -> tuple[Tensor, Any]:
        """Return the GPUs that each cluster should add, and the new memory."""


class RulePolicy:
    """A rule as `policy(obs)`. It holds the settings and the memory, and clears that at each episode's start."""

    def __init__(self, rule: Rule, settings: Any, capacity: Tensor | None = None) -> None:
        """Bind the settings. `capacity`, shaped like them, is the share of a GPU's slots that they allow."""
        self.capacity = capacity
        self.rule, self.settings, self.reads_features = rule, settings, rule.reads_features
        self._memory: Any = None
        self._batch: torch.Size | None = None

    def starting_at(self, first_step: Tensor | None, runtime: Runtime) -> "RulePolicy":
        if first_step is None:
            return self
        return RulePolicy(self.rule, self.rule.starting_at(self.settings, first_step, runtime), self.capacity)

    def limited(self, params: Params) -> Params:
        """Return the numbers of the fleet as this policy's settings leave it."""
        return params if self.capacity is None else params._replace(capacity=params.capacity * self.capacity)

    def __call__(self, obs: Observation) -> Tensor:
        require_observation(obs)
        memory, batch = self.rule.init(self.settings, obs), obs["time_step"].shape
        if batch == self._batch:
            memory = tree_where(obs["time_step"] > 0, self._memory, memory)
        delta, self._memory = self.rule.act(self.settings, memory, obs)
        self._batch = batch
        return delta


def as_rule(policy: Policy) -> RulePolicy:
    return policy if isinstance(policy, RulePolicy) else RulePolicy(_Callable(policy), None)


def stack(policies: Sequence[tuple[RulePolicy, int]]) -> RulePolicy:
    """Return one policy that gives each of these its own number of rows in a batch [rows, draws]."""
    rules = tuple((policy.rule, rows) for policy, rows in policies)
    reads_features = any(policy.reads_features for policy, _ in policies)
    capacity = None
    if limits := [policy.capacity for policy, _ in policies if policy.capacity is not None]:
        shares = [
            (limits[0].new_ones(1) if each.capacity is None else each.capacity).view(-1, 1).expand(rows, 1)
            for each, rows in policies
        ]
        capacity = torch.cat(shares)
    return RulePolicy(StackedRules(rules, reads_features), tuple(policy.settings for policy, _ in policies), capacity)


class _Callable(Rule):
    """A rule that wraps any `policy(obs)`, which keeps its own memory."""

    is_pure = False

    def __init__(self, policy: Policy) -> None:
        self.policy, self.reads_features = policy, getattr(policy, "reads_features", True)

    def act(self, settings: None, memory: None, obs: Observation) -> tuple[Tensor, None]:
        delta, batch = self.policy(obs), obs["time_step"].shape
        if not isinstance(delta, Tensor) or delta.numel() != batch.numel():
            raise GpusimError(f"a policy must return a GPU delta for each cluster, in a tensor {list(batch)}")
        return delta.reshape(batch), None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callable) and other.policy is self.policy

    def __hash__(self) -> int:
        return id(self.policy)


@dataclass(frozen=True)
class StackedRules(Rule):
    rules: tuple[tuple[Rule, int], ...]  # Each rule comes with its number of rows.
    reads_features: bool
    is_pure = False  # It slices the batch, so a cluster's step depends on where the cluster lies.

    def init(self, settings: tuple[Any, ...], obs: Observation) -> tuple[Any, ...]:
        return tuple(rule.init(own, seen) for (rule, seen), own in zip(self._split(obs), settings, strict=True))

    def act(self, settings: tuple[Any, ...], memory: tuple[Any, ...], obs: Observation) -> tuple[Tensor, Any]:
        each = zip(self._split(obs), settings, memory, strict=True)
        deltas, memories = zip(*(rule.act(own, kept, seen) for (rule, seen), own, kept in each), strict=True)
        return torch.cat([torch.atleast_2d(delta) for delta in deltas]), memories

    def starting_at(self, settings: tuple[Any, ...], first_step: Tensor, runtime: Runtime) -> tuple[Any, ...]:
        pairs = zip(self.rules, settings, strict=True)
        return tuple(rule.starting_at(own, first_step, runtime) for (rule, _), own in pairs)

    def _split(self, obs: Observation) -> list[tuple[Rule, Observation]]:
        parts: list[tuple[Rule, Observation]] = []
        first = 0
        for rule, rows in self.rules:
            own = first if rows == 1 else slice(first, first + rows)  # A single policy sees a plain batch [draws].
            parts.append((rule, {key: value[own] for key, value in obs.items()}))
            first += rows
        return parts
