"""An `Autoscaler` describes one system to the rest of gpusim: its rule, its search space and its files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.controller import Controller
from gpusim.autoscalers.manifests.fields import Fields
from gpusim.autoscalers.manifests.found import Match, TextFormat
from gpusim.autoscalers.manifests.target import Draft, Target
from gpusim.autoscalers.spaces import Point
from gpusim.policy.rule import RulePolicy
from gpusim.sim.spec import EnvSpec

S = TypeVar("S")


class Limits(NamedTuple):
    """These two settings of an autoscaler bound the size of the fleet."""

    lower_key: str
    upper_key: str
    counts_nodes: bool = False  # The limits count nodes if this is set, and otherwise replicas.
    zero_is_unlimited: bool = False  # An upper limit of 0 means no limit if this is set.

    def unit(self, spec: EnvSpec) -> int:
        """Return the number of replicas in one unit of these limits."""
        return spec.model.supply.node.replicas if self.counts_nodes else 1


@dataclass(frozen=True)
class Autoscaler(Generic[S]):
    """The catalogue lists one of these for each system. `S` is the class of the system's settings."""

    settings: type[S]
    build: Callable[[BatchedSettings[S], EnvSpec], RulePolicy]
    controller: type[Controller] | None = None  # the class of the rule, if it runs a control loop on a clock
    limits: Limits | None = None
    # This names the setting that caps a replica's concurrent requests, first in gpusim and then in a manifest.
    slot_limit: tuple[str, str] | None = None
    # This fills in the unset settings that follow the env, apart from the limits.
    with_defaults: Callable[[S, EnvSpec], S] = lambda rule, spec: rule
    # This returns the warnings that only this system needs.
    caveats: Callable[[S, EnvSpec], list[str]] = lambda rule, spec: []
    # This is the search space. It returns the base settings with the tuned ones set from a point.
    space: Callable[[S, Point], S] = lambda base, point: base
    # A rule with one setting to tune has this in place of a space. It lists the choices, from the leanest up.
    ladder: Callable[[S], list[S]] | None = None
    # This returns the autoscalers in one of a file's YAML documents, or None if the document is not this system's.
    find: Callable[[Fields, list[Fields]], list[Match] | None] = lambda document, documents: None
    text_format: TextFormat | None = None  # the format of the system's own file, if that is not YAML
    # This returns a new file, as YAML or as finished text. It is None if no production system runs the rule.
    write: Callable[[S, Target, EnvSpec], Draft | str] | None = None


def env_limits_in_words(spec: EnvSpec) -> str:
    """Return the end of a warning about a rule that reaches beyond the env's limits."""
    supply = spec.model.supply
    unit = " replicas" * (supply.replica_gpus > 1)
    return f"but env.min_gpus and env.max_gpus hold it to {supply.min_gpus} to {supply.max_gpus}{unit}"


def slots_in_words(spec: EnvSpec) -> str:
    """Return the words by which a warning names the slots of a replica."""
    slots, key = spec.model.service.slots, spec.model.service.slots_key
    return f"{key}={slots}" if key else f"a full batch of {slots}"
