"""`SuspendExcNodes` lists the nodes that Slurm's power saving leaves on.

Since Slurm 23.02, a value that holds a colon is cut at every comma, even inside brackets, and slurmctld 24.11 crashes
on the pieces. An entry with no count keeps all its nodes on. An entry such as `gpu[1-8]:2` keeps two idle nodes on,
besides any that are busy. gpusim therefore writes a minimum as names, which every version reads alike.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpusim.autoscalers.slurm.hostlists import ENTRY, expand, plain_ranges
from gpusim.common.errors import GpusimError


class Exemption(NamedTuple):
    """This is one entry of `SuspendExcNodes`."""

    names: str  # a range of nodes or the name of a NodeSet, as the file has it
    hosts: list[str]
    spare: int | None = None  # This is the count after the colon. None keeps all the hosts on.

    def __str__(self) -> str:
        return self.names if self.spare is None else f"{self.names}:{self.spare}"


def read_exemptions(value: str, node_sets: Mapping[str, list[str]]) -> list[Exemption]:
    exemptions = []
    for entry in ENTRY.findall(value):
        names, has_count, count = entry.partition(":")
        if has_count and not re.fullmatch(r"\d{1,9}", count):
            raise GpusimError(f"has {count[:40]!r} as a count in SuspendExcNodes, which is no whole number; correct it")
        hosts = node_sets[names] if names in node_sets else expand(names)
        exemptions.append(Exemption(names, hosts, int(count or 0) or None))  # Slurm takes a count of 0 as none.
    return exemptions


def kept_on(exemptions: Sequence[Exemption], hosts: set[str]) -> tuple[int, int]:
    """Return how many of `hosts` stay on in an idle cluster, and how many of those are kept by a count."""
    named = {host for each in exemptions if each.spare is None for host in each.hosts}
    counted = {host for each in exemptions if each.spare for host in each.hosts[: each.spare]}
    return len((named | counted) & hosts), len((counted - named) & hosts)


def without(exemptions: Sequence[Exemption], hosts: set[str]) -> list[Exemption]:
    """Return the entries with `hosts` taken out. Other nodes stay on as before."""
    kept = []
    for each in exemptions:
        if hosts.isdisjoint(each.hosts):
            kept.append(each)
        else:
            kept += by_name([host for host in each.hosts[: each.spare] if host not in hosts])
    return kept


def by_name(hosts: Sequence[str]) -> list[Exemption]:
    return [Exemption(names, expand(names)) for names in plain_ranges(hosts)]


def write_exemptions(exemptions: Sequence[Exemption]) -> str:
    """Return the value of `SuspendExcNodes`. If any entry has a count, commas in brackets are avoided."""
    if any(each.spare for each in exemptions):
        exemptions = [part for each in exemptions for part in (_split(each) if "," in each.names else [each])]
    return ",".join(map(str, exemptions))


def _split(exemption: Exemption) -> list[Exemption]:
    """Split an entry into plain ranges. Slurm spends a count on the first nodes, so the first ranges get it."""
    parts, left = by_name(exemption.hosts), exemption.spare
    if left is None:
        return parts
    counted = []
    for part in parts:
        if left > 0:
            counted.append(part._replace(spare=min(left, len(part.hosts))))
            left -= len(part.hosts)
    return counted
