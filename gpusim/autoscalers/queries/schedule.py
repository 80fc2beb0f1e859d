"""This module turns KEDA's cron trigger into the replicas that it asks for in each step of the timeline."""

import datetime
import functools
import re
import zoneinfo

import numpy as np
import torch
from cronsim import CronSim, CronSimError
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.settings.rules import Schedule
from gpusim.sim.spec import Calendar

UNDATED = (2024, 1, 1)  # A load with no dates starts on this Monday, at midnight in the schedule's own zone.


def check(schedule: Schedule) -> None:
    try:
        now = datetime.datetime(*UNDATED, tzinfo=zoneinfo.ZoneInfo(schedule.timezone))
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise GpusimError(
            f"the time zone '{schedule.timezone}' is not known; use a name such as Europe/Berlin"
        ) from None
    for text in (schedule.start, schedule.end):
        try:
            next(CronSim(_in_cronsim_dialect(text), now))
        except (CronSimError, StopIteration) as error:
            raise GpusimError(f"'{text}' is not a cron time ({error}); write it as in '0 8 * * 1-5'") from None


def _in_cronsim_dialect(text: str) -> str:
    """Translate a time from KEDA's dialect. It has `?` for `*`, no L or #, and weekdays from 0 to 6."""
    if len(fields := text.replace("?", "*").upper().split()) != 5:
        raise CronSimError("it needs five fields")
    *clock, day, month, weekday = fields
    if re.search(r"[L#]", day + weekday) or re.search(r"(?<!/)7", weekday):
        raise CronSimError("KEDA takes no L or #, and Sunday is 0")
    # A field with a step restricts the days, so KEDA fires on the days that either of the two fields names.
    day, weekday = re.sub(r"\*(?=/(?!1$))", "1-31", day), re.sub(r"\*(?=/(?!1$))", "0-6", weekday)
    return " ".join([*clock, day, month, re.sub(r"(?<![-\w])(\w+)/", r"\1-6/", weekday)])


@functools.lru_cache(maxsize=16)
def replicas_by_step(schedule: Schedule, calendar: Calendar, step_s: float, device: torch.device) -> Tensor:
    """Return the replicas as float64 [steps]. A trigger is on while its next end comes before its next start."""
    zone = zoneinfo.ZoneInfo(schedule.timezone)
    start_s = datetime.datetime(*UNDATED, tzinfo=zone).timestamp() if calendar.start_s is None else calendar.start_s
    times = start_s + np.arange(calendar.steps) * step_s

    def next_after(text: str) -> np.ndarray:
        events = []
        for event in CronSim(_in_cronsim_dialect(text), datetime.datetime.fromtimestamp(start_s, zone)):
            events.append(event.timestamp())
            if events[-1] > times[-1]:
                break
        return np.append(events, np.inf)[np.searchsorted(events, times, side="right")]

    is_on = next_after(schedule.end) < next_after(schedule.start)
    return torch.as_tensor(is_on * float(schedule.replicas), device=device)
