"""A workload is the source of arrivals: a built-in shape, the user's own shape, or traces that have been read."""

import dataclasses
import zlib
from typing import NamedTuple

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.common.plugins import instantiate
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.collection import find_traces, held_out
from gpusim.traces.trace import Trace
from gpusim.workloads.shapes import DAY_S, Shape

OwnWorkload = Trace | Shape | None  # A caller passes one of these as `workload=`.
TEST_SHARE = 0.3
SHORT_DIGEST = 16


class Member(NamedTuple):
    """One service of `workload.paths`."""

    trace: Trace
    is_held_out: bool


@dataclasses.dataclass(frozen=True)
class Workload:
    """A workload is opened once, and can then be cut into steps for any env and at any scale."""

    settings: WorkloadSettings
    trace: Trace | None = None
    shape: Shape | None = None  # the user's own shape, which replaces that of `settings.kind`
    members: dict[str, Member] = dataclasses.field(default_factory=dict)  # the services of `settings.paths`, by name
    left_out: tuple[str, ...] = ()  # These files of `settings.paths` have no arrivals to fit on.

    @classmethod
    def open(cls, settings: WorkloadSettings, given: OwnWorkload = None) -> "Workload":
        if isinstance(given, Trace):
            return cls(settings, trace=given)
        if settings.kind != "trace":
            return cls(settings, shape=instantiate(settings.plugin) if given is None and settings.plugin else given)
        if given is not None:
            raise GpusimError("a load comes from a file or from workload=, not both; remove workload.path")
        from gpusim.traces.readers import read_trace  # polars is slow to import, and only traces need it.

        if not settings.paths:
            return cls(settings, trace=read_trace(settings))
        traces = {name: read_trace(settings.for_file(str(path))) for name, path in find_traces(settings).items()}
        empty = tuple(name for name, trace in traces.items() if not _has_fit_arrivals(trace))
        if empty and settings.services:
            raise GpusimError(f"the service {empty[0]} has no arrivals in its fit part; check its file")
        names = [name for name in traces if name not in empty]
        scored = held_out(names, settings.held_out)
        return cls(settings, members={name: Member(traces[name], name in scored) for name in names}, left_out=empty)

    @property
    def has_files(self) -> bool:
        return self.trace is not None or bool(self.members)

    @property
    def members_digest(self) -> str:
        """Return the start of the digest of each trace that is trained on, and then a hash of all traces and CVs."""
        checksum = 0
        for trace, _ in self.members.values():
            cvs = b"" if trace.arrival_cvs is None else trace.arrival_cvs.astype("<f4").tobytes()
            checksum = zlib.crc32(trace.digest.encode() + cvs, checksum)
        trained = (trace.digest[:SHORT_DIGEST] for trace, is_held_out in self.members.values() if not is_held_out)
        return " ".join([*trained, f"{checksum:x}"])

    @property
    def is_own(self) -> bool:
        """Return whether the load is the user's own, from a file or from a function."""
        return self.has_files or self.shape is not None

    @property
    def is_steady(self) -> bool:
        return self.settings.kind == "poisson" and self.shape is None


def _has_fit_arrivals(trace: Trace) -> bool:
    days = trace.settings.test_days
    end_s = trace.span_s * (1 - TEST_SHARE) if days is None else trace.span_s - days * DAY_S
    if end_s <= 0 < trace.span_s:
        span = f"spans {trace.span_s / DAY_S:.3g} days, leaving none to fit on"
        raise GpusimError(f"{trace.summary['path']} {span}; lower workload.test_days")
    known = trace.bins.known_before and trace.bins.known_before(end_s)
    return bool((known or trace.bins).counts_between(np.array([0, end_s]))[0] > 0)
