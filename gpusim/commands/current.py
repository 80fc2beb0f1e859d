"""What the user's `current` file says about their fleet, besides its autoscaler."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gpusim.autoscalers.reading import read_manifest
from gpusim.common.errors import GpusimError, log
from gpusim.settings.rules import Signal
from gpusim.settings.run import RunSettings


def with_current_sizes(settings: RunSettings) -> RunSettings:
    """With the GPUs of a replica and of a node as the user's file states them, unless the settings do."""
    if settings.current is None or settings.env.kind == "classic":
        return settings
    env, found = settings.env, read_manifest(settings.current, current_signals(settings), has_tokens=True).found
    stated = {"replica": found.replica_gpus if env.kind == "inference" else None, "node": found.node_gpus}
    for what, gpus in stated.items():
        if gpus is not None and gpus > 1 and getattr(env, key := f"gpus_per_{what}") is None:
            try:
                changed: dict[str, Any] = {key: gpus}
                env = dataclasses.replace(env, **changed)
            except ValueError:
                raise GpusimError(
                    f"{settings.current} has {gpus} GPUs a {what}, which do not fit; raise env.max_gpus"
                ) from None
            log.warning(f"{settings.current} has {gpus} GPUs a {what}, and each is billed; env.{key} overrides that")
    return dataclasses.replace(settings, env=env)


def current_signals(settings: RunSettings) -> Sequence[Signal]:
    signals = settings.current_signal
    return [signals] if isinstance(signals, str) else signals or ()
