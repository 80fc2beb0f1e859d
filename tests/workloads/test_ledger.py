"""Properties of every reading: no row goes unreported, blocks make no difference, and damage gives only our error."""

import gzip
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusim import GpusimError
from gpusim.traces.readers import lines, rows
from tests.workloads.test_sources import FILES, FOLDER, KINDS, LOGS, T
from tests.workloads.test_sources import lines as log_lines

# By format: its header, and how it writes a request, a row with no time, and a row that is not load.
WRITERS = {
    "csv": ("note,time,gpus", '"a\nb",{},1', "x,,1", "x,{},0"),
    "jsonl": (None, '{{"time": {}, "gpus": 1}}', '{{"other": 1}}', '{{"time": {}, "gpus": 0}}'),
    "sacct": (
        "JobID|JobName|Submit|Elapsed|AllocTRES",
        "{0}|a|b\nc|{0}|01:00|gres/gpu=1",
        "{0}|a|Unknown|01:00|gres/gpu=1",
        "{0}.batch|a|{0}|01:00|gres/gpu=1",
    ),
    "log": (None, 'a [{}.000] "GET / HTTP/1.1" 200', 'a [] "GET / HTTP/1.1" 200', "worker {} started"),
}


@settings(max_examples=60)
@given(st.sampled_from(sorted(WRITERS)), st.lists(st.sampled_from("rrrrtobh"), max_size=25), st.integers(1, 400))
def test_each_row_is_used_or_dropped_with_its_number(read, monkeypatch, name, kinds, block_chars):
    """r: a request. t: no time. o: not load. b: a blank line. h: the header again."""
    monkeypatch.setattr(lines, "BLOCK_CHARS", block_chars)
    header, *patterns = WRITERS[name]
    kinds = [*"r" * 3, *kinds, *"r" * 3]
    if name == "sacct":  # where a time is a word, and more than a few of those are an error
        kinds = [kind for at, kind in enumerate(kinds) if kind != "t" or kinds[:at].count("t") < 3]
    text, used, dropped = f"{header}\n" * bool(header), [], []
    for at, kind in enumerate(kinds):
        line = dict(zip("rtobh", [*patterns, "", header or ""], strict=True))[kind].format(T + at * at)
        used += [at * at] * (kind == "r")
        dropped += [text.count("\n") + 1] * (kind != "r" and bool(line))
        text += line + "\n"
    trace = read(text)
    summary = trace.summary
    assert trace.requests.times.tolist() == used
    assert (summary["rows_read"], summary["rows_used"]) == (len(used) + len(dropped), len(used))
    assert sum(each["rows"] for each in summary["rows_dropped"]) == len(dropped)
    assert {row for each in summary["rows_dropped"] for row in each["first_rows"]} <= set(dropped)


@given(st.lists(st.tuples(st.integers(0, 8), st.sampled_from("abc")), min_size=1, max_size=30))
def test_each_sample_is_used_or_dropped(read, samples):
    samples = [(0, "a"), *((at, "b") for at in range(9)), *samples]
    text = "time,pod,count\n" + "".join(f"{T + 60 * at},{pod},{9 - at}\n" for at, pod in samples)
    summary = read(text, series="pod=a", values="count").summary
    own = {at for at, pod in samples if pod == "a"}
    assert (summary["rows_read"], summary["rows_used"]) == (len(samples), len(own))
    assert sum(each["rows"] for each in summary["rows_dropped"]) == len(samples) - len(own)
    assert summary["total_arrivals"] == pytest.approx(sum(9 - at for at in own))


@given(st.lists(st.integers(0, 34 * 3600), min_size=2, max_size=40, unique=True))
def test_the_peak_is_never_below_the_mean(read, seconds):
    for times in (seconds, np.linspace(0, 34 * 3600, 12)):
        trace = read("time_s\n" + "".join(f"{each}\n" for each in times))
        assert trace.bins.total == len(times)
        assert trace.summary["mean_rate_per_s"] <= trace.summary["peak_rate_per_s"]
        assert trace.summary["peak_rate_per_s"] == pytest.approx(max(trace.bins.counts / np.diff(trace.bins.edges)))


SAMPLES = [
    *(((FOLDER / name).read_text(), keys) for name, (keys, _) in FILES.items()),
    *((text, keys) for text, keys, _ in KINDS.values() if isinstance(text, str) and len(text) < 2000),
    *((log_lines(pattern), {"duration_column": "latency"}) for pattern in LOGS.values()),
]
PIECES = [
    *'\n\n,,;|"{}[]:.-+e0 \t\0é\\',
    "",
    "",
    "null",
    "NaN",
    "1e999",
    "9" * 30,
    "-1",
    "\\ud800",
    "0000-00-00",
    "٣",
    "{}",
]


def damaged(text, rng):
    parts = re.findall(r"\w+|\W", text)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(parts) + 1), rng.choice([0, 1, 1, 1, 5, 40])
        parts[at : at + length] = rng.choice([[rng.choice(PIECES)], rng.sample(parts, min(len(parts), 2))])
    return "".join(parts)


def test_a_damaged_file_gives_a_reading_or_a_one_line_error(read):
    rng, errors, summaries = random.Random(0), [], []
    for text, keys in SAMPLES * 3:
        try:
            summaries.append(read(damaged(text, rng), **keys).summary)
        except GpusimError as error:
            errors.append(str(error))
    assert not [error for error in errors if "\n" in error or "cannot be parsed" in error]
    for each in summaries:
        assert each["rows_read"] == each["rows_used"] + sum(entry["rows"] for entry in each["rows_dropped"])
    assert min(len(errors), len(summaries)) > len(SAMPLES) / 2


def test_a_later_block_settles_how_the_first_is_read(read, monkeypatch):
    monkeypatch.setattr(lines, "BLOCK_CHARS", 1)
    trace = read("time;duration_s\n11.03.2026 10:00;1,500\n12.03.2026 10:07;7\n13.03.2026 10:00;0,25\n")
    assert (trace.span_s, trace.requests.durations.tolist()) == (2 * 86_400, [1.5, 7, 0.25])


def test_blank_lines_are_not_rows(read, monkeypatch):
    monkeypatch.setattr(rows, "MAX_CELLS", 9)
    blank = b"\n" * 10**7
    summary = read(gzip.compress(b"time_s\n" + blank + b"0\n" + blank + b"soon\n7\n", 1)).summary
    assert (summary["total_arrivals"], summary["rows_dropped"][0]["first_rows"]) == (2, [2 * 10**7 + 3])
    with pytest.raises(GpusimError, match="limit of 3 rows"):
        read("time_s\n0\n1\n5\n9\n")


def test_a_long_export_of_sacct_is_read_whole(read):
    jobs = "".join(f"{n}|{T + n}|01:00:00|gres/gpu=1\n" for n in range(200_000))
    assert read("JobID|Submit|Elapsed|AllocTRES\n" + jobs).summary["gpu_hours"] == 200_000
