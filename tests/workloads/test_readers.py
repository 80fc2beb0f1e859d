import gzip
import json
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusim import GpusimError
from gpusim.traces.readers import lines
from tests.helpers import read_file


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("azure-llm-2023/AzureLLMInferenceTrace_conv.csv", {}, {"total_arrivals": 19_366, "span_s": 3501.7}),
        ("mooncake/conversation_trace.jsonl", {"time_unit": "ms"}, {"total_arrivals": 12_031, "span_s": 3537.0}),
        (
            "servegen/chunk-5-trace.csv",
            {"time_unit": "s", "value_column": 1, "values": "rate"},
            {"total_arrivals": 424_415_972, "span_s": 2016 * 600},
        ),
        (
            "microsoft-itp/cluster04.csv",
            {"time_unit": "s"},
            {"total_arrivals": 15_802, "span_s": 5_136_817, "gpu_hours": 705_683},
        ),
        ("sacct/test-data1.csv", {}, {"total_arrivals": 2, "rows_read": 5}),
    ],
)
def test_public_traces(traces, name, keys, expected):
    description = read_file(traces / name, **keys).summary
    assert {key: description[key] for key in expected} == pytest.approx(expected, abs=0.5, rel=0)
    if "servegen" in name:
        assert description["zero_runs"]["total_s"] == 37 * 600


def test_public_prometheus_result(traces):
    assert len(read_file(traces / "prometheus/201907281200.json", values="rate").summary["detected"]["series"]) == 9


START = datetime(2024, 1, 12, 22, 50, tzinfo=UTC)
SPELLINGS = {
    "iso": lambda time: time.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "local": lambda time: time.strftime("%Y-%m-%d %H:%M:%S.%f"),
    "offsets": lambda time: time.astimezone(timezone(timedelta(minutes=330 - 60 * (time.minute % 9)))).isoformat(),
    "american": lambda time: f"{time.month}/{time.day}/{time:%y %I:%M:%S %p}",
    "european": lambda time: time.strftime("%d.%m.%Y %H:%M:%S"),
    "named": lambda time: time.strftime("%b %d, %Y %H:%M:%S"),
    "mail": lambda time: time.strftime("%a, %d %b %Y %H:%M:%S GMT"),
    "apache": lambda time: time.strftime("%d/%b/%Y:%H:%M:%S +0000"),
    "compact": lambda time: time.strftime("%Y%m%d%H%M%S"),
    "seconds": lambda time: f"{time.timestamp():.0f}",
    "milliseconds": lambda time: f"{time.timestamp() * 1000:.0f}",
}


@st.composite
def dialects(draw):
    separator, spelling = draw(st.sampled_from(",;\t|")), draw(st.sampled_from(sorted(SPELLINGS)))
    mark, case = draw(st.sampled_from(".,")), draw(st.sampled_from([str.lower, str.upper, str.title]))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]))
    newline, title = (
        draw(st.sampled_from(["\n", "\r\n", "\r"])),
        draw(st.sampled_from([[], ["Größe: export 2024", ""]])),
    )
    quote_all, blanks, shuffled, zipped, padded, trailing = (draw(st.booleans()) for _ in range(6))

    def write(name, seconds, values):
        def line(cells):
            cells = [f'"{cell}"' if quote_all or separator in cell else cell for cell in cells]
            return separator.join(cells) + separator * trailing

        rows = [
            line([SPELLINGS[spelling](START + timedelta(seconds=int(time))), f"{value:.2f}".replace(".", mark)])
            for time, value in zip(seconds, values, strict=True)
        ]
        if shuffled:
            np.random.default_rng(0).shuffle(rows)
        if blanks:
            rows = [*rows[:2], "", *rows[2:], separator, ""]
        text = newline.join(
            [*(row + separator * padded for row in title), line([case("timestamp"), case(name)]), *rows]
        )
        return gzip.compress(text.encode(encoding)) if zipped else text.encode(encoding)

    return write


@settings(max_examples=150)
@given(dialects(), st.integers(0, 2**32), st.booleans())
def test_a_random_trace_in_a_random_dialect_reads_back(tmp_path, write, seed, binned):
    rng = np.random.default_rng(seed)
    count = rng.integers(4, 30)
    seconds = (
        np.arange(count) * 1800
        if binned
        else np.sort(np.append([0, 9000], rng.choice(np.arange(1, 9000), count - 2, replace=False)))
    )
    values = rng.uniform(0.1, 5000, count).round(2)
    (tmp_path / "load").write_bytes(write("rps" if binned else "duration_s", seconds, values))
    reading = read_file(tmp_path / "load")
    if binned:
        assert (reading.bins.edges[:-1], reading.bins.counts) == (
            pytest.approx(seconds),
            pytest.approx(values * 1800),
        )
    else:
        assert (reading.requests.times, reading.requests.durations) == (pytest.approx(seconds), pytest.approx(values))
    assert reading.summary["rows_dropped"] == []


GRAFANA = '"Time","api","web"\r\n1704067200000,1200,2\r\n1704067260000,1500.5,\r\n1704067320000,900,4\r\n'
PROMETHEUS = [
    {
        "metric": {"job": "api", "zone": "a"},
        "values": [[1704067200, "1200"], [1704067260, "1500.5"], [1704067320, "900"]],
    },
    {"metric": {"job": "web", "zone": "a"}, "values": [[1704067200, "2"], [1704067320, "4"]]},
]
CLOUDWATCH = [
    {
        "Id": "m1",
        "Label": "api",
        "Timestamps": [f"2024-01-01T00:0{n}:00+00:00" for n in (2, 1, 0)],
        "Values": [900, 1500.5, 1200],
        "StatusCode": "Complete",
    },
    {
        "Id": "m2",
        "Label": "web",
        "Timestamps": ["2024-01-01T00:02:00Z", "2024-01-01T00:00:00Z"],
        "Values": [4, 2],
        "StatusCode": "Complete",
    },
]
SAME_TWO_SERIES = {
    "grafana raw": GRAFANA,
    "grafana excel": "\ufeffsep=;\r\n" + GRAFANA.replace(",", ";").replace(".", ","),
    "grafana utf-16": GRAFANA.replace(",", "\t").encode("utf-16"),
    "grafana formatted": '"Time","api","web"\n2024-01-01 00:00:00,1.20K req/s,120 req/m\n2024-01-01 00:01:00,1.5005 K reqps,\n2024-01-01 00:02:00,0.0009 Mil,4 ops/s',
    "grafana long": "Series;Time;Value\n"
    + "".join(
        f'"{name}";2024-01-01 00:0{n}:00;{value}\n'
        for name, n, value in [
            ("api", 0, 1200),
            ("api", 1, 1500.5),
            ("api", 2, 900),
            ("web", 0, 2),
            ("web", 1, "null"),
            ("web", 2, 4),
        ]
    ),
    "prometheus": json.dumps({"status": "success", "data": {"resultType": "matrix", "result": PROMETHEUS}}),
    "prometheus bare": json.dumps(PROMETHEUS, indent=2),
    "cloudwatch": json.dumps({"MetricDataResults": CLOUDWATCH}, indent=1),
}


@pytest.mark.parametrize("source", SAME_TWO_SERIES)
def test_monitoring_exports_are_summed_or_selected(read, source):
    summed = read(SAME_TWO_SERIES[source], values="rate")
    assert summed.bins.counts == pytest.approx(np.array([1202, 1500.5, 904]) * 60)
    assert (summed.summary["span_s"], summed.summary["detected"]["series_combined"]) == (180, "sum")
    selector = "job=web,zone=a" if "prometheus" in source else "web"
    assert read(
        SAME_TWO_SERIES[source], values="rate", series=selector, gaps="interpolate"
    ).bins.counts == pytest.approx([120, 180, 240])


def test_records_in_json_and_parquet(read, tmp_path):
    frame = pl.DataFrame(
        {
            "tags": [[1], [], [2]],
            "created_at": [START + timedelta(seconds=n) for n in (7, 0, 2.5)],
            "gpus": [1, 2, 4],
            "runtime_min": [1.0, 2, 3],
        }
    )
    frame.write_parquet(tmp_path / "jobs")
    for contents in ((tmp_path / "jobs").read_bytes(), frame.write_ndjson(), frame.write_json()):
        trace = read(contents).requests
        assert (trace.times.tolist(), trace.gpus.tolist(), trace.durations.tolist()) == (
            [0, 2.5, 7],
            [2, 4, 1],
            [120, 180, 60],
        )


SACCT = """JobID|JobName|Submit|Start|End|Elapsed|AllocTRES
1|a|b "c|2024-01-01T00:00:00|2024-01-01T00:00:05|2024-01-02T02:00:05|1-02:00:00|cpu=2,gres/gpu=2,gres/gpu:a100=2,gres/gpumem=80G
1.batch|batch|2024-01-01T00:00:05|2024-01-01T00:00:05|2024-01-02T02:00:05|1-02:00:00|cpu=2,gres/gpu=2
2_4|typed|2024-01-01T00:10:00|2024-01-01T00:10:00|Unknown|01:30|gres/gpu:a100=1,gres/gpu:v100=3,gres/gpuutil=90
3+0|cpu only|2024-01-01T00:20:00|2024-01-01T00:20:00|2024-01-01T01:20:00|01:00:00|cpu=8,gres/gpumem=0
4|pending|2024-01-01T00:30:00|None|Unknown|00:00:00|
"""


@pytest.mark.parametrize("ending", ["\n", "|\n"])
def test_sacct(read, ending):
    reading = read(SACCT.replace("\n", ending))
    trace = reading.requests
    assert (trace.times.tolist(), trace.durations.tolist(), trace.gpus.tolist()) == ([0, 600], [93_600, 90], [2, 4])
    assert sorted(row for entry in reading.summary["rows_dropped"] for row in entry["first_rows"]) == [3, 5, 6]


def binned(name, *values):
    return f"time_s,{name}\n" + "".join(
        f"{10 * index},{value}\n" for index, value in enumerate(values) if value is not None
    )


@pytest.mark.parametrize(
    ("contents", "keys", "counts"),
    [
        (binned("count", 4, 9, 2), {}, [4, 9, 2]),
        (binned("requests_per_minute", 6, 12), {}, [1, 2]),
        (binned("requests", 100, 130, 20, "NaN", 50), {"values": "counter"}, [30, 20, 30]),
        (binned("count", 4, None, -1, 10, "NaN"), {}, [4, 0, 0, 10, 0]),
        (binned("count", 4, None, -1, 10, "NaN"), {"gaps": "interpolate"}, [4, 6, 8, 10, 10]),
        (binned("count", 4, 0, 8), {"zeros_are_gaps": True}, [4, 6, 8]),
        (binned("count", 4, '"1,234.5"', '"2,000"'), {}, [4, 1234.5, 2000]),
        (binned("count", 4, 5, 6), {"bin_s": 20}, [9, 6]),
        (binned("count", 4, 5) + "10,5\n", {}, [4, 5]),
        ("time_s;count\n0;1.234\n10;2.000\n", {"decimal": "comma"}, [1234, 2000]),
        ("Date,Time,Count\n2024-01-01,23:59,3\n2024-01-02,00:00,1\n", {}, [3, 1]),
        ("minute,count\n1704067200,3\n1704067260,1\n1704067380,2\n", {"bin_s": 60}, [3, 1, 0, 2]),
        ("Datum;Uhrzeit;Count\n31.01.2024;12:00;7\n31.01.2024;12:01;3\nSumme;;10\n", {}, [7, 3]),
        ("Time,a,b\n0,2,\n1,4,\n2,,6\n", {"time_unit": "s", "values": "rate", "gaps": "interpolate"}, [2, 4, 6]),
        ("0,x,7\n60,y,8\n", {"time_unit": "s", "value_column": 2, "values": "count"}, [7, 8]),
    ],
)
def test_rules_for_intervals(read, contents, keys, counts):
    assert read(contents, **keys).bins.counts == pytest.approx(counts)


CLOCKS_GO_BACK = "time,count\n" + "".join(
    f"2024-10-27 0{clock},{n % 4}\n" for n, clock in enumerate(["1:30", "2:00", "2:30", "2:00", "2:30", "3:00"])
)


def test_a_repeated_hour_needs_its_zone(read):
    assert read(CLOCKS_GO_BACK, time_zone="Europe/Berlin", values="count").bins.counts.tolist() == [0, 1, 2, 3, 0, 1]


def test_a_series_that_starts_late_is_not_missed(read):
    rows = "".join(f"{1704067200 + n},1,{'' if n < 2500 else 2}\n" for n in range(3000))
    assert read("Time,a,b\n" + rows, values="rate").bins.total == 4000


def test_a_detected_size_column_can_be_set_aside(read):
    assert read("time_s,gpu\n0,A100\n7,H100\n", job_gpus=[1]).requests.gpus is None


def test_bad_rows_are_reported_with_their_numbers(read):
    reading = read(
        "Export\n\ntime,duration\n2024-01-01 00:00:00,1\n\nsoon,2\n2024-01-01 00:00:07,-3\n2024-01-01 00:00:09,5\n2024-01-01 00:00:10,9\n"
    )
    assert reading.requests.durations.tolist() == [1, 5, 5, 9]
    assert [reading.summary[key][0]["first_rows"] for key in ("rows_dropped", "rows_patched")] == [[6], [7]]
    assert [reading.summary[key] for key in ("rows_read", "rows_used")] == [5, 4]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("timestamp\n0\n1.5\n9\n", "workload.time_unit"),
        (binned("requests", 1, 2, 1), "workload.values"),
        (binned("llm", 1, 2, 1), "workload.values"),
        (GRAFANA, "workload.values"),
        ("time_s,invocations,duration_ms\n0,5,1\n60,7,1\n120,2,1\n", "workload.values"),
        ("Datum;Zeit;Count\n31.01.2024;12:00;1.234\n31.01.2024;12:01;2.500\n", "workload.decimal"),
        (binned("count", 1, 2, 3, 5, 8, 9), "workload.values"),
        ("time\n01/02/2024 10:00\n01/03/2024 10:00\n", "workload.date_order"),
        (binned("count", '"1,234"', 5), "workload.decimal"),
        ("time_ms,duration\n0,5\n7,9\n", "workload.duration_unit"),
        ("time_s,count,rps\n0,1,2\n1,1,2\n", "workload.value_column"),
        ("a,b\n1,2\n3,4\n", "workload.time_column"),
        (CLOCKS_GO_BACK, "workload.time_zone"),
        ("time\n2024-01-01 10:00:00Z\n2024-01-01 10:00:07\n", "workload.time_zone"),
        ("time\n2024-01-01 10:00:00\n2024-01-01 10:00:07\n1970-01-01 00:00:00\n2024-01-01 10:00:09\n", "row 4 lies"),
        ("time\n1704067200\n0\n1704067207\n", "row 3 lies"),
        ("time\n1.70407E+12\n1.70408E+12\n", "spreadsheet has rounded"),
        ("time\n15:46.7\n15:51.0\n", "is not a date"),
        (binned("count", 1, "1,234", 3), "row 3 has more than 2 cells"),
        ('{"ts": 1704067200}\n{"ts": 17040', "row 2 is not a whole JSON"),
        (
            json.dumps({"status": "error", "errorType": "timeout", "error": "slow", "data": {"result": PROMETHEUS}}),
            "failed Prometheus",
        ),
        (json.dumps({"data": {"resultType": "vector", "result": [{"metric": {}, "value": [1, "1"]}]}}), "query_range"),
        (json.dumps({"MetricDataResults": CLOUDWATCH, "NextToken": "more"}), "incomplete"),
        ("[[1, 2]]", "not a list of records"),
        (gzip.compress(GRAFANA.encode(), mtime=0)[:-9], "truncated"),
        (b"PK\x03\x04", "spreadsheet"),
        ("time\n", "no rows"),
        ("\n", "is empty"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_cannot_be_known_is_asked_for(read, contents, message):
    with pytest.raises(GpusimError, match=message):
        read(contents)


def test_the_size_limit_holds_after_decompression(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_CHARS", 10_000)
    with pytest.raises(GpusimError, match="over the limit"):
        read(gzip.compress(b"1\n" * 10_000))


def test_the_trace_command_prints_json_and_every_command_repeats_its_warnings(cli, tmp_path):
    (tmp_path / "läst, (1).csv").write_text(binned("count", 10, 0, 0, 30, None, 20))
    result = cli("trace", "workload.path=läst, (1).csv")
    description = json.loads(result.out)
    assert [description[key] for key in ("total_arrivals", "span_s", "mean_rate_per_s", "peak_rate_per_s")] == [
        60,
        60,
        1,
        3,
    ]
    assert description["burstiness"] == pytest.approx(np.std([1, 0, 0, 3, 0, 2]))
    assert description["gaps"]["longest"] == [{"start_s": 40, "length_s": 10}]
    assert description["zero_runs"]["longest"] == [{"start_s": 10, "length_s": 20}]
    assert len(result.err.splitlines()) == 2
    load = ("workload.path=läst, (1).csv", "workload.gaps=interpolate")
    assert "1 gap(s)" in (warnings := cli("trace", *load).err)
    assert warnings in cli("compare", *load, "env.max_steps=5", "policies=[static]").err
