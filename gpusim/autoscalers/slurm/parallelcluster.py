"""This module reads an AWS ParallelCluster config, which sets up Slurm's power saving."""

import dataclasses
import re

from gpusim.autoscalers.manifests.fields import Fields, whole_number
from gpusim.autoscalers.manifests.found import Edits, Found, Match, changed
from gpusim.autoscalers.manifests.metrics import MetricReader
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import SlurmSettings

IDLE_MINUTES, MAX_COUNT = 10, 10  # ParallelCluster's defaults
_GPUS = {  # This maps a pattern of instance types to their GPUs.
    r"p3\.16xlarge|p3dn\.24xlarge|p4de?\.24xlarge|g4dn\.metal|(p5(e|en)?|p6-b\d+|g5|g6e?)\.48xlarge": 8,
    r"p3\.8xlarge|g4dn\.12xlarge|g(5|6e?)\.(12|24)xlarge": 4,
    r"p3\.2xlarge|p5\.4xlarge|g(4dn|5|6e?)\.(|2|4|8|16)xlarge": 1,
}


def find_parallelcluster(document: Fields, documents: list[Fields]) -> list[Match] | None:
    part = document["Scheduling"]
    return [Match(part, read_parallelcluster)] if isinstance(part.node, dict) else None


def read_parallelcluster(scheduling: Fields, reader: MetricReader) -> Found:
    """Read the compute resources that have GPUs, or all of them if none is known to have any."""
    if scheduling["Scheduler"].take() not in (None, "slurm"):
        raise GpusimError("its Scheduler is not slurm, and only that is simulated; give a Slurm cluster's config")
    resources = [(queue, each) for queue in scheduling["SlurmQueues"] for each in queue["ComputeResources"]]
    resources = [pair for pair in resources if re.match(r"[pg]\d", _type_of(pair[1]))] or resources
    if not resources:
        raise GpusimError("has no SlurmQueues with ComputeResources; give the whole config")
    if all(str(queue["CapacityType"].take(str)).upper() == "CAPACITY_BLOCK" for queue, _ in resources):
        raise GpusimError(
            "its nodes are a capacity block, which is prepaid and has a fixed size, so nothing scales; "
            "give a queue on demand, or price the block with policies=[static] and env.reserved_gpus"
        )
    types = [_type_of(resource) for _, resource in resources]
    sizes = {next((gpus for pattern, gpus in _GPUS.items() if re.fullmatch(pattern, each)), None) for each in types}
    if len(sizes) > 1:
        raise GpusimError("has compute resources with different numbers of GPUs; keep those of one size")
    idle, only = scheduling["SlurmSettings"]["ScaledownIdletime"], resources[0][1] if len(resources) == 1 else None
    minutes = idle.take(whole_number) if idle else IDLE_MINUTES
    rule = SlurmSettings(
        suspend_time=None if minutes < 0 else 60 * minutes,
        min_nodes=sum(each["MinCount"].take(whole_number) or 0 for _, each in resources),
        max_nodes=sum(each["MaxCount"].take(whole_number) or MAX_COUNT for _, each in resources),
    )

    def writable(tuned: SlurmSettings) -> SlurmSettings:
        return tuned if only else dataclasses.replace(rule, suspend_time=tuned.suspend_time)

    def edits(tuned: SlurmSettings) -> Edits:
        counts = {"min_nodes": only["MinCount"].path, "max_nodes": only["MaxCount"].path} if only else {}
        in_minutes = changed(rule, tuned, {"suspend_time": idle.path}, lambda s: -1 if s is None else s // 60)
        return in_minutes | changed(rule, tuned, counts)

    notes = ["its compute resources are simulated as one, and their counts are not tuned"] * (only is None)
    if any(str(queue["CapacityType"].take()).upper() == "SPOT" for queue, _ in resources):
        notes.append("a queue buys spot, which is simulated only as env.spot_share and the keys beside it say")
    if any(each["CapacityReservationTarget"] for pair in resources for each in pair):
        notes.append("reserved nodes are paid for even while they are off; bill them with env.reserved_gpus")
    # Most of the file has nothing to do with scaling, so its unread fields are not listed.
    return Found(rule, edits, writable, notes=notes, lists_unread=False, node_gpus=sizes.pop())


def _type_of(resource: Fields) -> str:
    return str(next(iter(resource["Instances"]), resource)["InstanceType"].take()).lower()
