"""Slurm's power saving wakes nodes for the jobs that wait, and suspends them after an idle time."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.controller import UNLIMITED, concurrency
from gpusim.autoscalers.windows import init_window, push, read
from gpusim.common.errors import GpusimError
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.settings.rules import SlurmSettings
from gpusim.sim.service import Observation, ready_gpus
from gpusim.sim.spec import EnvSpec

LOOP_S = 10.0  # Slurm's timers are strict, so each runs out at the first loop after its time.
MAX_ROWS = 20_000


class SlurmBatch(NamedTuple):
    """The counts are in nodes, as float64."""

    min_nodes: Tensor
    max_nodes: Tensor
    spare_nodes: Tensor
    idle_row: Tensor  # int64 earlier steps whose need still keeps a node up
    never_suspends: Tensor  # bool
    shutdown_row: Tensor  # int64 earlier steps whose suspended nodes cannot yet be woken
    boot_steps: Tensor  # the steps after which booting nodes are marked down, or UNLIMITED if they boot in time
    resume_rate: Tensor  # Both rates are in nodes a step.
    suspend_rate: Tensor


class SlurmMemory(NamedTuple):
    needed: Tensor  # int32 window of the most nodes that jobs needed
    suspended: Tensor  # int32 window of the sums of suspended nodes, whose row 0 is always 0
    booting_for: Tensor  # [*B] the steps for which some node has been booting
    resume_tokens: Tensor  # [*B] Slurm limits both rates with token buckets.
    suspend_tokens: Tensor


@dataclass(frozen=True)
class Slurm(Rule):
    replicas: int  # the replicas on one node
    slots: int
    rows: tuple[int, int]

    def init(self, settings: SlurmBatch, obs: Observation) -> SlurmMemory:
        nodes = self._nodes(obs["active_gpus"].double(), self.replicas)
        zeros = torch.zeros_like(nodes)
        windows = init_window(self.rows[0], nodes.int()), init_window(self.rows[1], zeros.int())
        return SlurmMemory(*windows, zeros, zeros + settings.resume_rate, zeros + settings.suspend_rate)

    def act(self, settings: SlurmBatch, memory: SlurmMemory, obs: Observation) -> tuple[Tensor, SlurmMemory]:
        up, ready = (self._nodes(each.double(), self.replicas) for each in (obs["active_gpus"], ready_gpus(obs)))
        busy = self._nodes(concurrency(obs), self.replicas * self.slots)
        needed = push(memory.needed, busy.int(), torch.maximum)
        wanted = torch.maximum(read(needed, settings.idle_row).double(), up * settings.never_suspends)
        wanted = torch.maximum(wanted, torch.minimum(up, busy + settings.spare_nodes))  # No spare node is ever woken.
        awake_or_asleep = settings.max_nodes - read(memory.suspended, settings.shutdown_row)
        most = torch.minimum(torch.maximum(awake_or_asleep, up), settings.max_nodes)
        wanted = torch.minimum(torch.maximum(wanted, settings.min_nodes), most)

        resumes, suspends = (
            torch.minimum(tokens + rate, rate.ceil())
            for tokens, rate in zip(memory[3:], (settings.resume_rate, settings.suspend_rate), strict=True)
        )
        woken = torch.minimum((wanted - up).clamp_min(0), (resumes + 1e-9).floor())
        suspended = torch.minimum((up - wanted).clamp_min(0), (suspends + 1e-9).floor())
        booting_for = torch.where(up > ready, memory.booting_for + 1, 0.0)
        nodes = torch.where(booting_for >= settings.boot_steps, ready, up + woken - suspended)

        recent = torch.cat([memory.suspended[:1], memory.suspended[:-1] + (up - nodes).clamp_min(0).int()])
        memory = SlurmMemory(needed, recent, booting_for, resumes - woken, suspends - suspended)
        return (nodes * self.replicas).int() - obs["active_gpus"], memory

    @staticmethod
    def _nodes(count: Tensor, each: int) -> Tensor:
        return (count * (1 / each) - 1e-7).ceil().clamp(0, UNLIMITED)


def why_no_node_wakes(settings: SlurmSettings, spec: EnvSpec) -> str | None:
    """Return a warning if the slowest node takes longer to boot than Slurm waits for it."""
    boot_s = spec.highest("cold_start") * spec.model.step_s + spec.model.supply.node.start_s
    if boot_s <= settings.resume_timeout + 1e-6:
        return None
    return (
        f"a node boots in {boot_s:.0f} s, and Slurm marks it down after its ResumeTimeout of "
        f"{settings.resume_timeout} s, so no node ever wakes; raise ResumeTimeout, or correct env.cold_start_s"
    )


def build(batch: BatchedSettings[SlurmSettings], spec: EnvSpec) -> RulePolicy:
    step_s = spec.model.step_s

    def earlier_steps(timer_s: float) -> int:
        return max(1, round((timer_s + min(LOOP_S, step_s)) / step_s)) - 1

    def idle_row(each: SlurmSettings) -> int:
        if (row := earlier_steps(each.suspend_time or 0)) > MAX_ROWS:
            raise GpusimError(f"Slurm's idle time spans over {MAX_ROWS:,} steps; raise env.step_s")
        return row

    def boot_steps(each: SlurmSettings) -> int:
        if why_no_node_wakes(each, spec) is None:
            return UNLIMITED
        return min(earlier_steps(each.resume_timeout) + 1, spec.cold_start)

    settings = SlurmBatch(
        min_nodes=batch.tensor(lambda each: each.min_nodes),
        max_nodes=batch.tensor(lambda each: each.max_nodes),
        spare_nodes=batch.tensor(lambda each: each.spare_nodes),
        idle_row=batch.tensor(idle_row, torch.int64),
        never_suspends=batch.tensor(lambda each: each.suspend_time is None, torch.bool),
        shutdown_row=batch.tensor(lambda each: earlier_steps(each.suspend_timeout), torch.int64),
        boot_steps=batch.tensor(boot_steps),
        resume_rate=batch.tensor(lambda each: each.resume_rate * step_s / 60 or UNLIMITED),
        suspend_rate=batch.tensor(lambda each: each.suspend_rate * step_s / 60 or UNLIMITED),
    )
    rows = batch.largest(idle_row) + 1, batch.largest(lambda each: earlier_steps(each.suspend_timeout)) + 1
    return RulePolicy(Slurm(spec.model.supply.node.replicas, spec.model.service.slots, rows), settings)
