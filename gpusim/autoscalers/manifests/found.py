"""These types carry an autoscaler from a user's file to its settings, and tuned settings back into the file."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpusim.autoscalers.manifests.fields import Fields, Path
from gpusim.autoscalers.manifests.metrics import MetricReader
from gpusim.autoscalers.manifests.workload import Workload
from gpusim.settings.platform import Platform
from gpusim.settings.rules import RuleSettings

Edits = dict[Path, Any]  # This maps a path in the file to its new value. None removes the field.


@dataclass(frozen=True)
class Found:
    """A reader returns the settings of an autoscaler, and whatever else its file says."""

    rule: RuleSettings
    edits: Callable[[Any], Edits]  # This returns the edits that put tuned settings in the file.
    writable: Callable[[Any], Any] = lambda tuned: tuned  # This returns the nearest settings that the file can hold.
    paused: RuleSettings | None = None  # the rule that runs in place of `rule` while the autoscaler is paused
    notes: Sequence[str] = ()
    first_step: str | None = None  # The user must do this before another system can take over.
    other_document: Fields | None = None  # a second document that was read, such as Knative's ConfigMap
    lists_unread: bool = True  # A note lists the fields that were not read if this is set.
    start_deadline_s: float | None = None  # A replica that takes longer to start counts as failed.
    workload: Workload | None = None  # the replicas, if they are not described as Kubernetes' pods
    platform: Platform | None = None  # With None, the metrics and the other documents show the platform.
    node_gpus: int | None = None  # the GPUs of a node, if the file states them


class Priority(enum.IntEnum):
    """Only the matches of the highest priority in a file count. An HPA thus wins over the Deployment that it scales."""

    FIXED_SIZE = 0
    SCALED_FROM_OUTSIDE = 1
    AUTOSCALER = 2


class Match(NamedTuple):
    """An autoscaler has been found in a YAML document, and is not yet read."""

    part: Fields  # the mapping that holds the autoscaler
    read: Callable[[Fields, MetricReader], Found]  # This takes `part` as its first argument.
    priority: Priority = Priority.AUTOSCALER


class TextFormat(NamedTuple):
    """These functions handle a kind of file that is not YAML. Each takes the text of the file."""

    suffix: str
    matches: Callable[[str], bool]
    read: Callable[[str], Found]
    edited: Callable[[str, Edits], str]
    diff_lines: Callable[[str, Edits], list[str]]


def changed(old: Any, new: Any, paths: dict[str, Path], convert: Callable[[Any], Any] = lambda value: value) -> Edits:
    """Return an edit for each of the settings named in `paths` that differs between `old` and `new`."""
    return {path: convert(getattr(new, key)) for key, path in paths.items() if getattr(new, key) != getattr(old, key)}
