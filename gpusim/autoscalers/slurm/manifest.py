"""This module reads and writes the power saving in a `slurm.conf`, for the nodes that have GPUs."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gpusim.autoscalers.manifests.found import Edits, Found, TextFormat
from gpusim.autoscalers.slurm.exemptions import Exemption, by_name, kept_on, read_exemptions, without, write_exemptions
from gpusim.autoscalers.slurm.hostlists import ENTRY, expand, first_of
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import SlurmSettings

# These are Slurm's own defaults, under gpusim's names for the settings.
DEFAULTS = {"resume_timeout": 60, "suspend_timeout": 30, "resume_rate": 300, "suspend_rate": 60}
NO_TIMEOUT_S = 65_535  # Slurm holds an INFINITE timeout as this.
POWER_UP = "Slurm wakes no node to meet a minimum, so power up those in SuspendExcNodes once, with scontrol"
_PAIR = re.compile(r'([A-Za-z]\w*)[ \t]*=[ \t]*("[^"\n]*"|[^\s"]*)')


class _Value(NamedTuple):
    text: str
    span: tuple[int, int]  # the position of the value in the file
    with_key: tuple[int, int]  # the position of the whole `Key=value`


Line = dict[str, _Value]  # This holds the values on one line, by their keys in lower case.
Partitions = list[tuple[Line, set[str]]]  # This pairs each partition with its GPU nodes.
Timers = dict[_Value | None, set[str]]  # This maps each value to its nodes. The nodes with no value are under None.


def is_slurm_conf(text: str) -> bool:
    return bool(re.search(r"(?im)^[ \t]*(ClusterName|SlurmctldHost|NodeName|PartitionName|SuspendTime)[ \t]*=", text))


def read_slurm_conf(text: str) -> Found:
    """Read the power saving of the GPU nodes. Each edit is keyed by the span of the text that it replaces."""
    lines, end = _lines(text), (len(text), len(text))
    top = {key: value for line in lines if not {"nodename", "partitionname"} & set(line) for key, value in line.items()}
    groups, gpus = _gpu_nodes(lines)
    in_order = [host for group in groups for host in expand(group.text)]
    hosts, node_sets = set(in_order), _node_sets(lines)
    partitions = [(line, _members(line, hosts, node_sets)) for line in _with_defaults(lines, "partitionname")]
    exempt = top.get("suspendexcnodes")
    exemptions = read_exemptions(exempt.text if exempt else "", node_sets)
    idle_times = _timers("suspendtime", lines, top, partitions, hosts)
    stay_on = _always_on(lines, top, partitions, idle_times, exemptions)
    movable = [group for group in groups if stay_on.isdisjoint(expand(group.text))]
    others = len(hosts) - sum(len(expand(group.text)) for group in movable)

    def places(key: str) -> list[_Value]:
        """Return the values of a timer that hold for the nodes that can be suspended."""
        found = [value for value, own in _timers(key, lines, top, partitions, hosts).items() if own - stay_on]
        return [each for each in found or [top.get(key)] if each is not None]

    numbers = {
        name: max((_timeout(name, each) for each in places(name.replace("_", ""))), default=usual)
        for name, usual in DEFAULTS.items()
    }
    idle = [_seconds("SuspendTime", each) for each in places("suspendtime")]
    exempt_count, spare = kept_on(exemptions, hosts - stay_on)
    rule = SlurmSettings(
        suspend_time=None if not idle or None in idle else max(each or 0 for each in idle),
        min_nodes=len(stay_on) + exempt_count,
        max_nodes=len(hosts) or None,
        spare_nodes=spare,
        **numbers,
    )
    shrinkable = _one_range(movable, lines)

    def writable(tuned: SlurmSettings) -> SlurmSettings:
        most = max(others + 1, tuned.max_nodes or 0) if shrinkable else rule.max_nodes
        least = min(max(tuned.min_nodes or 0, len(stay_on)), most or 0)
        is_unchanged = (least, most, tuned.spare_nodes) == (rule.min_nodes, rule.max_nodes, spare)
        return dataclasses.replace(tuned, min_nodes=least, max_nodes=most, spare_nodes=spare if is_unchanged else 0)

    def edits(tuned: SlurmSettings) -> Edits:
        changes, added, removed = Edits(), [], set[str]()
        if tuned.suspend_time != rule.suspend_time:
            idle_text = "INFINITE" if tuned.suspend_time is None else str(tuned.suspend_time)
            changes |= {each.span: idle_text for each in places("suspendtime")}
            added += [f"SuspendTime={idle_text}"] * (not idle)
        if shrinkable and tuned.max_nodes not in (None, rule.max_nodes):
            shortened = first_of(movable[0].text, (tuned.max_nodes or 1) - others)
            changes |= dict.fromkeys(shrinkable, shortened)
            removed = set(expand(movable[0].text)) - set(expand(shortened))
        entries = exemptions
        if removed or (tuned.min_nodes, tuned.spare_nodes) != (rule.min_nodes, spare):
            free = [host for host in in_order if host not in stay_on and host not in removed]
            # Before Slurm 23.02, a count covers all the names before it. So these names go last.
            entries = without(exemptions, hosts - stay_on)
            entries += by_name(free[: (tuned.min_nodes or 0) - len(stay_on)])
        value = write_exemptions(entries)
        if exempt is None:
            added += [f"SuspendExcNodes={value}"] * bool(value)
        elif value != exempt.text:
            changes[exempt.span if value else exempt.with_key] = value
        lead = "\n" * (bool(added) and not text.endswith("\n"))
        return changes | {end: changes.get(end, "") + lead + "".join(f"{line}\n" for line in added)}

    has_other_nodes = len(list(_with_defaults(lines, "nodename"))) > len(groups)
    has_includes = re.search(r"(?im)^[ \t]*include[ \t]", text)
    notes = {
        "its Include lines are not followed; paste in those that define nodes or power saving": has_includes,
        "it names no nodes, so only the idle time is tuned, and env.max_gpus limits the nodes": not hosts,
        "its GPU nodes are not one plain range, so their number is not tuned": hosts and not shrinkable,
        f"{len(stay_on)} of its GPU nodes are never suspended, and tuning leaves them on": stay_on,
        "the cluster-wide SuspendTime is tuned, which also holds for nodes without GPUs": has_other_nodes
        and (not idle or top.get("suspendtime") in places("suspendtime")),
        "it has no SuspendProgram or no ResumeProgram, and Slurm saves no power without both": not (
            {"suspendprogram", "resumeprogram"} <= set(top)
        ),
        "its SuspendExcNodes is read as Slurm has since 23.02, where a count covers its own entry only": any(
            before.spare is None and each.spare for before, each in itertools.pairwise(exemptions)
        ),
    }
    return Found(rule, edits, writable, notes=[note for note, applies in notes.items() if applies], node_gpus=gpus)


def edited_conf(text: str, edits: Edits) -> str:
    for (first, stop), new in sorted(edits.items(), reverse=True):
        text = text[: int(first)] + new + text[int(stop) :]
    return text


def diff_lines(before: str, edits: Edits) -> list[str]:
    """Return the lines of a diff that holds each `Key=value` that differs, and nothing else from its line."""
    old, new = (
        Counter(text[slice(*value.with_key)] for line in _lines(text) for value in line.values())
        for text in (before, edited_conf(before, edits))
    )
    changes = [f"-{pair}" for pair in old - new] + [f"+{pair}" for pair in new - old]
    return sorted(changes, key=lambda line: line[1:].partition("=")[0].strip().lower())


def write_slurm_conf(rule: SlurmSettings, node_gpus: int) -> str:
    nodes = first_of("gpu[1-1]", rule.max_nodes or 1)
    numbers = {"SuspendTime": "INFINITE" if rule.suspend_time is None else rule.suspend_time}
    numbers |= {name.title().replace("_", ""): getattr(rule, name) for name in DEFAULTS}
    spare = min(rule.spare_nodes, rule.min_nodes or 0)
    kept, hosts = (rule.min_nodes or 0) - spare, expand(nodes)
    exemptions = [each._replace(spare=spare) for each in by_name(hosts[kept:]) if spare]
    exempt = write_exemptions(exemptions + by_name(hosts[:kept]))
    lines = [
        "# For slurm.conf, beside your SuspendProgram and ResumeProgram. Replace each PLACEHOLDER with your nodes.",
        "# In ParallelCluster these are ScaledownIdletime, in minutes, and a compute resource's MinCount and MaxCount.",
        *(f"{key}={value}" for key, value in numbers.items()),
        *[f"# {POWER_UP}.", f"SuspendExcNodes={exempt} # PLACEHOLDER"] * bool(exempt),
        f"NodeName={nodes} Gres=gpu:{node_gpus} State=CLOUD # PLACEHOLDER",
    ]
    return "\n".join(lines) + "\n"


SLURM_CONF = TextFormat(".conf", is_slurm_conf, read_slurm_conf, edited_conf, diff_lines)


def _lines(text: str) -> list[Line]:
    """Return the pairs on each line. Comments and line continuations become blanks, so that every position stays."""
    blanked = re.sub(r"(?<!\\)#.*", lambda found: " " * len(found[0]), text)
    blanked = re.sub(r"\\[ \t]*\n", lambda found: " " * len(found[0]), blanked)
    return [
        {
            pair[1].lower(): _Value(pair[2].strip('"'), pair.span(2), pair.span())
            for pair in _PAIR.finditer(blanked, *line.span())
        }
        for line in re.finditer(r".+", blanked)
    ]


def _with_defaults(lines: list[Line], key: str) -> Iterator[Line]:
    defaults = Line()
    for line in (line for line in lines if key in line):
        if line[key].text.upper() == "DEFAULT":
            defaults |= line
            if key == "partitionname":  # Slurm reads a partition's SuspendTime from its own line only.
                defaults.pop("suspendtime", None)
        else:
            yield defaults | line


def _gpu_nodes(lines: list[Line]) -> tuple[list[_Value], int | None]:
    """Return the names of the GPU nodes, and the GPUs of each. If no node says that it has any, all nodes count."""
    groups: dict[int, list[_Value]] = {}
    for line in _with_defaults(lines, "nodename"):
        entries = re.sub(r"\(.*?\)", "", line["gres"].text if "gres" in line else "").lower().split(",")
        counts = (each.rpartition(":")[2] for each in entries if each.partition(":")[0] == "gpu")
        if ":" in line["nodename"].text:  # SuspendExcNodes would take what follows for a count.
            raise GpusimError("has a colon in a NodeName; correct it")
        groups.setdefault(sum(int(each) if each.isdecimal() else 1 for each in counts), []).append(line["nodename"])
    if len(sizes := sorted(set(groups) - {0})) > 1:
        raise GpusimError(f"has nodes of {' and '.join(map(str, sizes))} GPUs; keep the NodeName lines of one size")
    return (groups[sizes[0]], sizes[0]) if sizes else (groups.get(0, []), None)


def _node_sets(lines: list[Line]) -> dict[str, list[str]]:
    """Return the nodes of each NodeSet, which lists them or names a feature, and of `ALL`."""
    nodes = list(_with_defaults(lines, "nodename"))
    sets = {"ALL": [host for node in nodes for host in expand(node["nodename"].text)]}
    for line in (line for line in lines if "nodeset" in line):
        listed = line["nodes"].text if "nodes" in line else ""
        hosts = [*(sets["ALL"] if listed == "ALL" else expand(listed))]
        for node in nodes if "feature" in line else ():
            features = node.get("features", node.get("feature"))
            if features and line["feature"].text in features.text.split(","):
                hosts += expand(node["nodename"].text)
        sets[line["nodeset"].text] = list(dict.fromkeys(hosts))
    return sets


def _members(partition: Line, hosts: set[str], node_sets: dict[str, list[str]]) -> set[str]:
    """Return those of `hosts` that a partition holds."""
    names = expand(partition["nodes"].text) if "nodes" in partition else []
    return hosts.intersection(host for name in names for host in node_sets.get(name, [name]))


def _timers(key: str, lines: list[Line], top: Line, partitions: Partitions, hosts: set[str]) -> Timers:
    """Return each value of a timer with its hosts. A node's own wins, then its partitions', then the cluster's."""
    nodes = [(line, set(expand(line["nodename"].text))) for line in _with_defaults(lines, "nodename") if key in line]
    timers, left = Timers(), set(hosts)
    for level in (nodes, partitions):
        for line, own in level:
            if key in line and own & left:
                timers.setdefault(line[key], set()).update(own & left)
        left = left.difference(*timers.values())
    return timers | ({top.get(key): left} if left else {})


def _always_on(
    lines: list[Line], top: Line, partitions: Partitions, idle_times: Timers, exemptions: list[Exemption]
) -> set[str]:
    """Return the GPU nodes that the file sets apart from power saving, such as those on the premises."""
    exempt_partitions = top["suspendexcparts"].text.split(",") if "suspendexcparts" in top else []
    stay_on = {host for line, own in partitions if line["partitionname"].text in exempt_partitions for host in own}
    hosts = set[str]().union(*idle_times.values())
    never = set[str]().union(
        *(own for idle, own in idle_times.items() if not idle or _seconds("SuspendTime", idle) is None)
    )
    in_cloud = {
        host
        for line in _with_defaults(lines, "nodename")
        if "state" in line and line["state"].text.upper() == "CLOUD"
        for host in expand(line["nodename"].text)
    }
    if in_cloud & hosts:
        stay_on |= (
            hosts.intersection(host for each in exemptions if each.spare is None for host in each.hosts) - in_cloud
        )
    return stay_on | (never if hosts - never else set())


def _timeout(name: str, value: _Value) -> int:
    """Return a timeout or a rate. An infinite ResumeTimeout is no limit, and so is a rate of 0."""
    seconds = _seconds(name, value)
    return seconds if seconds is not None else NO_TIMEOUT_S if name == "resume_timeout" else 0


def _seconds(name: str, value: _Value) -> int | None:
    """Return a time in seconds, or None if it is infinite."""
    if value.text.upper() in ("-1", "INFINITE", "NONE", "UNLIMITED"):
        return None
    if not re.fullmatch(r"\d{1,9}", value.text):
        raise GpusimError(f"has {value.text[:40]!r} for {name}, which is no whole number; correct it")
    return int(value.text)


def _one_range(groups: list[_Value], lines: list[Line]) -> list[tuple[int, int]]:
    """Return the spans that name the nodes, if all hold the same single range. Only such a range can be shortened."""
    if len(groups) != 1 or not re.fullmatch(r"[^][,]*\[\d+-\d+\][^][,]*", groups[0].text):
        return []
    spans, hosts = [], set(expand(groups[0].text))
    for line in lines:
        if line.get("nodename") == groups[0] and {"nodeaddr", "nodehostname"} & set(line):
            return []
        for value in (line[key] for key in ("nodename", "nodes", "downnodes") if key in line):
            start = value.span[0] + (value.span[1] - value.span[0] > len(value.text))  # This skips any quote.
            for entry in ENTRY.finditer(value.text):
                if entry[0] == groups[0].text:
                    spans.append((start + entry.start(), start + entry.end()))
                elif hosts.intersection(expand(entry[0])):
                    return []
    return spans
