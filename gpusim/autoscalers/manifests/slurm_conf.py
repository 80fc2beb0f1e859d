"""A `slurm.conf`: its power saving, for the nodes that have GPUs."""

import dataclasses
import re
from collections.abc import Iterator
from typing import NamedTuple

from gpusim.autoscalers.manifests.found import Edits, Found
from gpusim.autoscalers.manifests.hostlists import ENTRY, expand, first_of
from gpusim.errors import GpusimError
from gpusim.settings.rules import SlurmSettings

# Slurm's own defaults, by the setting's name here.
DEFAULTS = {"resume_timeout": 60, "suspend_timeout": 30, "resume_rate": 300, "suspend_rate": 60}
_PAIR = re.compile(r'([A-Za-z]\w*)[ \t]*=[ \t]*("[^"\n]*"|[^\s"]*)')


class _Value(NamedTuple):
    text: str
    span: tuple[int, int]  # in the file
    with_key: tuple[int, int]


Line = dict[str, _Value]  # by key, in lower case


def is_slurm_conf(text: str) -> bool:
    return bool(re.search(r"(?im)^[ \t]*(ClusterName|SlurmctldHost|NodeName|PartitionName|SuspendTime)[ \t]*=", text))


def read_slurm_conf(text: str) -> Found:
    """Its edits are by the span of the text that they replace."""
    lines, end = _lines(text), (len(text), len(text))
    top = {key: value for line in lines if not {"nodename", "partitionname"} & set(line) for key, value in line.items()}
    groups, gpus = _gpu_nodes(lines)
    hosts = {host for group in groups for host in expand(group.text)}
    members = [(line, _members(line, hosts, lines)) for line in _with_defaults(lines, "partitionname")]
    exempt, stay_on = top.get("suspendexcnodes"), _always_on(lines, top, members, hosts)
    partitions = [line for line, own in members if own - stay_on]
    movable = [group for group in groups if stay_on.isdisjoint(expand(group.text))]
    others = len(hosts) - sum(len(expand(group.text)) for group in movable)

    def places(key: str) -> list[_Value]:
        """A partition's own value wins."""
        found = [line.get(key, top.get(key)) for line in partitions] or [top.get(key)]
        return list(dict.fromkeys(each for each in found if each is not None))

    numbers = {
        name: max((_seconds(name, each) or 0 for each in places(name.replace("_", ""))), default=usual)
        for name, usual in DEFAULTS.items()
    }
    idle = [_seconds("SuspendTime", each) for each in places("suspendtime")]
    kept_on, other_entries = _kept_on(exempt.text if exempt else "", hosts - stay_on)
    rule = SlurmSettings(
        suspend_time=None if not idle or None in idle else max(each or 0 for each in idle),
        min_nodes=len(stay_on) + kept_on,
        max_nodes=len(hosts) or None,
        **numbers,
    )
    shrinkable = _one_range(movable, lines)

    def writable(tuned: SlurmSettings) -> SlurmSettings:
        most = max(others + 1, tuned.max_nodes or 0) if shrinkable else rule.max_nodes
        least = min(max(tuned.min_nodes or 0, len(stay_on)), len(stay_on) + (most or 0) - others)
        return dataclasses.replace(tuned, min_nodes=least if movable else rule.min_nodes, max_nodes=most)

    def edits(tuned: SlurmSettings) -> Edits:
        changes, added, names = Edits(), [], [group.text for group in movable]
        if tuned.suspend_time != rule.suspend_time:
            idle_text = "INFINITE" if tuned.suspend_time is None else str(tuned.suspend_time)
            changes |= {each.span: idle_text for each in places("suspendtime")}
            added += [f"SuspendTime={idle_text}"] * (not idle)
        if is_shortened := bool(shrinkable and tuned.max_nodes not in (None, rule.max_nodes)):
            names = [first_of(movable[0].text, (tuned.max_nodes or 1) - others)]
            changes |= dict.fromkeys(shrinkable, names[0])
        count = (tuned.min_nodes or 0) - len(stay_on)
        if count != kept_on or (count and is_shortened):
            # A count applies to all the names before it, back to the last count. So ours go first.
            entries = ",".join([f"{','.join(names)}:{count}"] * bool(count) + other_entries)
            if exempt is not None:
                changes[exempt.span if entries else exempt.with_key] = entries
            added += [f"SuspendExcNodes={entries}"] * (exempt is None)
        lead = "\n" * (bool(added) and not text.endswith("\n"))
        return changes | {end: changes.get(end, "") + lead + "".join(f"{line}\n" for line in added)}

    has_other_nodes = len(list(_with_defaults(lines, "nodename"))) > len(groups)
    notes = {
        "its Include lines are not followed; paste in those that define nodes or power saving": bool(
            re.search(r"(?im)^[ \t]*include[ \t]", text)
        ),
        "it names no nodes, so only the idle time is tuned, and env.max_gpus limits the nodes": not hosts,
        "its GPU nodes are not one plain range, so their number is not tuned": bool(hosts and not shrinkable),
        f"{len(stay_on)} of its GPU nodes are never suspended, and tuning leaves them on": bool(stay_on),
        "the cluster-wide SuspendTime is tuned, which also holds for nodes without GPUs": has_other_nodes
        and (not idle or top.get("suspendtime") in places("suspendtime")),
        "it has no SuspendProgram or no ResumeProgram, and Slurm saves no power without both": not (
            {"suspendprogram", "resumeprogram"} <= set(top)
        ),
    }
    return Found(rule, edits, writable, notes=[note for note, applies in notes.items() if applies], node_gpus=gpus)


def edited_conf(text: str, edits: Edits) -> str:
    for (first, stop), new in sorted(edits.items(), reverse=True):
        text = text[: int(first)] + new + text[int(stop) :]
    return text


def write_slurm_conf(rule: SlurmSettings, node_gpus: int) -> str:
    nodes = first_of("gpu[1-1]", rule.max_nodes or 1)
    numbers = {"SuspendTime": "INFINITE" if rule.suspend_time is None else rule.suspend_time}
    numbers |= {name.title().replace("_", ""): getattr(rule, name) for name in DEFAULTS}
    lines = [
        "# For slurm.conf, beside your SuspendProgram and ResumeProgram. Replace each PLACEHOLDER with your nodes.",
        "# In ParallelCluster these are ScaledownIdletime, in minutes, and a compute resource's MinCount and MaxCount.",
        *(f"{key}={value}" for key, value in numbers.items()),
        *[f"SuspendExcNodes={nodes}:{rule.min_nodes} # PLACEHOLDER"] * bool(rule.min_nodes),
        f"NodeName={nodes} Gres=gpu:{node_gpus} State=CLOUD # PLACEHOLDER",
    ]
    return "\n".join(lines) + "\n"


def _lines(text: str) -> list[Line]:
    """Comments and line continuations become blanks, so that every position stays."""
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
        else:
            yield defaults | line


def _gpu_nodes(lines: list[Line]) -> tuple[list[_Value], int | None]:
    """-> their names, and the GPUs of each. If no node says that it has any, all count."""
    groups: dict[int, list[_Value]] = {}
    for line in _with_defaults(lines, "nodename"):
        entries = re.sub(r"\(.*?\)", "", line["gres"].text if "gres" in line else "").lower().split(",")
        counts = (each.rpartition(":")[2] for each in entries if each.partition(":")[0] == "gpu")
        groups.setdefault(sum(int(each) if each.isdecimal() else 1 for each in counts), []).append(line["nodename"])
    if len(sizes := sorted(set(groups) - {0})) > 1:
        raise GpusimError(f"has nodes of {' and '.join(map(str, sizes))} GPUs; keep the NodeName lines of one size")
    return (groups[sizes[0]], sizes[0]) if sizes else (groups.get(0, []), None)


def _members(partition: Line, hosts: set[str], lines: list[Line]) -> set[str]:
    """Those of `hosts` that it holds. A set of nodes that is defined by their features is taken to hold all."""
    names = set(expand(partition["nodes"].text)) if "nodes" in partition else set()
    sets = [line for line in lines if "nodeset" in line and line["nodeset"].text in names]
    of_sets = (_members(each, hosts, []) if "nodes" in each else hosts for each in sets)
    return hosts if "ALL" in names else (names & hosts).union(*of_sets)


def _always_on(lines: list[Line], top: Line, members: list[tuple[Line, set[str]]], hosts: set[str]) -> set[str]:
    """The nodes that the file sets apart from power saving, such as those on the premises."""
    exempt_partitions = top["suspendexcparts"].text.split(",") if "suspendexcparts" in top else []
    stay_on, never, sleeping = set[str](), set[str](), set[str]()
    for line, own in members:
        idle = line.get("suspendtime", top.get("suspendtime"))
        (never if idle is None or _seconds("SuspendTime", idle) is None else sleeping).update(own)
        stay_on |= own if line["partitionname"].text in exempt_partitions else set()
    in_cloud = {
        host
        for line in _with_defaults(lines, "nodename")
        if "state" in line and line["state"].text.upper() == "CLOUD"
        for host in expand(line["nodename"].text)
    }
    if in_cloud & hosts and "suspendexcnodes" in top:
        named = expand(re.sub(r":\d+", "", top["suspendexcnodes"].text))
        stay_on |= hosts.intersection(named) - in_cloud
    return stay_on | (never - sleeping if sleeping else set())


def _seconds(name: str, value: _Value) -> int | None:
    """None: never."""
    if value.text.upper() in ("-1", "INFINITE", "NONE", "UNLIMITED"):
        return None
    if not re.fullmatch(r"\d{1,9}", value.text):
        raise GpusimError(f"has {value.text[:40]!r} for {name}, which is no whole number; correct it")
    return int(value.text)


def _kept_on(exempt: str, hosts: set[str]) -> tuple[int, list[str]]:
    """From `SuspendExcNodes` -> how many of `hosts` it keeps on, and its entries for other nodes."""
    kept, others, pending = 0, [], []
    for entry in [*ENTRY.findall(exempt), ":"]:  # names with no count after them are all kept on
        names, has_count, count = entry.partition(":")
        pending += [names] * bool(names)
        if has_count:
            own = hosts.intersection(expand(",".join(pending)))
            kept += min(len(own), int(count)) if count.isdecimal() else len(own)
            foreign = [each for each in pending if not hosts.issuperset(expand(each))]
            others += [",".join(foreign) + f":{count}" * bool(count and not own)] * bool(foreign)
            pending = []
    return kept, others


def _one_range(groups: list[_Value], lines: list[Line]) -> list[tuple[int, int]]:
    """Where the nodes are named, if that is always by the same single range, which can then be shortened."""
    if len(groups) != 1 or not re.fullmatch(r"[^][,]*\[\d+-\d+\][^][,]*", groups[0].text):
        return []
    spans, hosts = [], set(expand(groups[0].text))
    for line in lines:
        if line.get("nodename") == groups[0] and {"nodeaddr", "nodehostname"} & set(line):
            return []
        for value in (line[key] for key in ("nodename", "nodes", "downnodes") if key in line):
            start = value.span[0] + (value.span[1] - value.span[0] > len(value.text))  # past any quote
            for entry in ENTRY.finditer(value.text):
                if entry[0] == groups[0].text:
                    spans.append((start + entry.start(), start + entry.end()))
                elif hosts.intersection(expand(entry[0])):
                    return []
    return spans
