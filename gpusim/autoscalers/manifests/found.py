"""What reading an autoscaler gives: its settings, and how to write tuned ones back in their place."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from gpusim.autoscalers.manifests.fields import Path
from gpusim.settings.rules import RuleSettings

Edits = dict[Path, Any]  # new values by their path in the file. None removes a field


@dataclass(frozen=True)
class Found:
    rule: RuleSettings
    edits: Callable[[Any], Edits]  # from tuned settings
    writable: Callable[[Any], Any] = lambda tuned: tuned  # the nearest settings that this kind of file can hold
    paused: RuleSettings | None = None  # what runs now, in place of `rule`
    notes: list[str] = field(default_factory=list)
    start_deadline_s: float | None = None  # a replica that takes longer to start counts as failed
    replica_gpus: int | None = None  # where the file says, as is the next
    node_gpus: int | None = None


def changed(old: Any, new: Any, paths: dict[str, Path], convert: Callable[[Any], Any] = lambda value: value) -> Edits:
    """For those of the settings named in `paths` that differ."""
    return {path: convert(getattr(new, key)) for key, path in paths.items() if getattr(new, key) != getattr(old, key)}
