"""This module expands and compresses Slurm's lists of node names."""

import itertools
import re
import string
from collections.abc import Iterable

from gpusim.common.errors import GpusimError

MAX_NODES = 200_000
ENTRY = re.compile(r"(?:[^,\[]|\[[^\]]*\])+")  # one entry of a list


def expand(hosts: str) -> list[str]:
    """Return the names in a list such as `gpu[01-03,07],login`."""
    names: list[str] = []
    for entry in ENTRY.findall(hosts):
        parts = [[part] if index % 2 == 0 else _numbers(part) for index, part in enumerate(re.split(r"[][]", entry))]
        names += map("".join, itertools.islice(itertools.product(*parts), MAX_NODES + 1))
        if len(names) > MAX_NODES:
            raise GpusimError(f"names over {MAX_NODES:,} nodes; check its ranges")
    return names


def _numbers(ranges: str) -> list[str]:
    if not re.fullmatch(r"\d{1,9}(-\d{1,9})?(,\d{1,9}(-\d{1,9})?)*", ranges):
        raise GpusimError(f"has [{ranges[:40]}], which is no range of nodes; correct it")
    pairs = ((each.partition("-")[0], each.rpartition("-")[2]) for each in ranges.split(","))
    numbers = (f"{number:0{len(low)}d}" for low, high in pairs for number in range(int(low), int(high) + 1))
    return list(itertools.islice(numbers, MAX_NODES + 1))


def first_of(hosts: str, count: int) -> str:
    """Return a single range, cut to its first `count` nodes."""
    return re.sub(r"\[(\d+)-\d+\]", lambda found: f"[{found[1]}-{int(found[1]) + count - 1:0{len(found[1])}d}]", hosts)


def plain_ranges(names: Iterable[str]) -> list[str]:
    """Return the names in order, as entries with no comma in their brackets, such as `gpu[01-03]` and `gpu07`."""
    runs: list[tuple[str, str, str]] = []  # Each is a prefix, its first number and its last.
    for name in names:
        prefix = name.rstrip(string.digits)
        number = name[len(prefix) :]
        before, first, last = runs[-1] if runs else ("", "", "")
        if last and (prefix, number) == (before, f"{int(last) + 1:0{len(first)}d}"):
            runs[-1] = (prefix, first, number)
        else:
            runs.append((prefix, number, number))
    return [prefix + (first if first == last else f"[{first}-{last}]") for prefix, first, last in runs]
