"""The state of a batch of clusters. A feature that is off has no tensor, and so costs nothing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.sim.load import load_gpus, opening_averages
from gpusim.sim.params import Params, Value
from gpusim.workloads.workload import Opening

OPENING_UTILISATION = 0.8


class State(NamedTuple):
    """Every field has the batch shape `B`, unless noted."""

    time_step: Tensor  # int32
    active_gpus: Tensor  # int32: requested, that is starting + ready
    backlog: Tensor  # waiting jobs (int32), or waiting slot-steps of requests (float64)
    busy_slots: Tensor  # in use during the last step
    incoming_jobs: Tensor  # int32
    budget: Tensor  # float64
    total_reward: Tensor  # float64

    origin: Tensor | None = None  # on a timeline: the episode's first position
    ready_within: Tensor | None = None  # cold start: [cold_start + 1, *B] GPUs ready within 0, 1, ... steps
    load_averages: Tensor | None = None  # fleets: [K, *B]
    draining: Tensor | None = None  # inference: released GPUs that still run requests
    in_flight: Tensor | None = None  # inference: work of arrived requests that is not yet due
    steps_left: Tensor | None = None  # batch: [*B, max_gpus] until each GPU's job ends
    next_job: Tensor | None = None  # batch: the head of the queue, as an index in the job list

    @property
    def ready_gpus(self) -> Tensor:
        return self.active_gpus if self.ready_within is None else self.ready_within[0]


def initial_state(
    params: Params, shape: tuple[int, ...], device: torch.device, opening: Opening | None = None
) -> State:
    def full(value: Value, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=device) + value

    work_dtype = torch.int32 if params.requests is None else torch.float64
    load = full(0.0)  # in GPUs; long jobs start from an empty fleet
    if params.jobs is None:
        load = full(params.arrival_rate * params.job_work / params.slots) * (1.0 if opening is None else opening.level)
    wanted = (
        (load / OPENING_UTILISATION).ceil().clamp_min(1) if params.initial_gpus is None else full(params.initial_gpus)
    )
    gpus = wanted.clamp(params.min_gpus, params.max_gpus).int()

    # A request fleet opens mid-traffic, and its first measurements say so.
    busy = full(0, work_dtype) if params.requests is None else torch.minimum(load, gpus) * params.slots
    incoming = (
        full(0, torch.int32) if params.requests is None else (load * (params.slots / params.job_work)).round().int()
    )

    extra: dict[str, Tensor] = {}
    if opening is not None:
        extra["origin"] = opening.position + full(0, torch.int64)
    if params.cold_start:
        extra["ready_within"] = gpus.repeat(params.cold_start + 1, *[1] * len(shape))
    if not params.is_classic:
        extra["load_averages"] = opening_averages(load_gpus(params, incoming, busy, full(0.0)))
    if params.requests is not None:
        extra |= {"draining": full(0.0), "in_flight": full(0.0)}
    if params.jobs is not None:
        assert opening is not None
        extra["steps_left"] = torch.zeros((*shape, params.max_gpus), dtype=torch.int32, device=device)
        extra["next_job"] = opening.first_job + full(0, torch.int64)
    return State(
        time_step=full(0, torch.int32),
        active_gpus=gpus,
        backlog=full(0, work_dtype),
        busy_slots=busy,
        incoming_jobs=incoming,
        budget=full(params.initial_budget),
        total_reward=full(0.0),
        **extra,
    )


def reset_where(done: Tensor, fresh: State, state: State) -> State:
    fields: list[Any] = [
        None if old is None else torch.where(done[..., None] if name == "steps_left" else done, new, old)  # type: ignore[arg-type]
        for name, new, old in zip(State._fields, fresh, state, strict=True)
    ]
    return State(*fields)
