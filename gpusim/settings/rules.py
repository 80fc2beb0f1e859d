"""Settings of the rule-based autoscalers."""

from dataclasses import field

from gpusim.settings.fields import Whole, settings


@settings
class StaticSettings:
    gpus: Whole | None = None  # unset: the best size on the fit part


@settings
class QueueSettings:
    extra_gpus: int | None = None  # beyond those that the queue needs; unset: the best on the fit part


@settings
class RuleSettings:
    static: StaticSettings = field(default_factory=StaticSettings)
    queue: QueueSettings = field(default_factory=QueueSettings)
