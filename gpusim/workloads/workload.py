"""A workload is the source of arrivals: a built-in shape, the user's own shape, or a trace that has been read."""

import dataclasses

from gpusim.common.errors import GpusimError
from gpusim.common.plugins import instantiate
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.trace import Trace
from gpusim.workloads.shapes import Shape

OwnWorkload = Trace | Shape | None  # A caller passes one of these as `workload=`.


@dataclasses.dataclass(frozen=True)
class Workload:
    """A workload is opened once, and can then be cut into steps for any env and at any scale."""

    settings: WorkloadSettings
    trace: Trace | None = None
    shape: Shape | None = None  # the user's own shape, which replaces that of `settings.kind`

    @classmethod
    def open(cls, settings: WorkloadSettings, given: OwnWorkload = None) -> "Workload":
        if isinstance(given, Trace):
            return cls(settings, trace=given)
        if settings.kind != "trace":
            return cls(settings, shape=instantiate(settings.plugin) if given is None and settings.plugin else given)
        if given is not None:
            raise GpusimError("a load comes from a file or from workload=, not both; remove workload.path")
        from gpusim.traces.readers import read_trace  # polars is slow to import, and only traces need it.

        return cls(settings, trace=read_trace(settings))

    @property
    def is_own(self) -> bool:
        """Return whether the load is the user's own, from a file or from a function."""
        return self.trace is not None or self.shape is not None

    @property
    def is_steady(self) -> bool:
        return self.settings.kind == "poisson" and self.shape is None
