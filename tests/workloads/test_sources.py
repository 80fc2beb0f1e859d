"""Files of many shapes, each with a value that was worked out from its rows. They are made up, after real exports."""

import bz2
import gzip
import json
import lzma
import os
import shutil
import threading
from pathlib import Path

import polars as pl
import pytest

from gpusim import GpusimError
from tests.helpers import read_file

FOLDER = Path(__file__).parents[1] / "data" / "traffic"
COUNT, RATE, COUNTER = ({"values": kind} for kind in ("count", "rate", "counter"))
N, SPAN, HOURS, MEAN = "total_arrivals", "span_s", "gpu_hours", "mean_duration_s"

# By file: its keys, and either its summary and part of a warning, or part of the error.
FILES = {
    "access.log": ({}, {N: 4, SPAN: 19}),
    "at_dates.csv": (COUNT, {N: 1212}),
    "blank_times.csv": ({}, {"rows_read": 8, N: 4, "warning": "rows 5, 6, 7, 8 dropped"}),
    "duration_units.csv": ({}, {MEAN: 0.5}),
    "histogram.json": (COUNTER, {N: 20}),
    "jobs.swf": ({}, {N: 3, HOURS: 6, SPAN: 700}),
    "metric_statistics.json": (COUNT, {N: 220}),
    "milli_rate.csv": ({}, {N: 129_030}),
    "mixed_metrics.json": ({}, {N: 20, "warning": "llm:prompt_tokens_total"}),
    "nested.json": ({"duration_column": "httpRequest.latency"}, {MEAN: 2.5, SPAN: 19}),
    "nginx_msec.jsonl": ({}, {SPAN: 900}),
    "node_count.csv": ({}, {N: 4, HOURS: 57}),
    "proxy.log": ({"duration_column": "latency"}, {N: 4, SPAN: 19, MEAN: 2.26}),
    "rising_total.csv": ({}, "workload.values"),
    "sacct_chain.txt": ({}, {N: 5, HOURS: 65}),
    "sacct_delimiter.txt": ({}, {N: 2, HOURS: 3}),
    "sacct_fixed_width.txt": ({}, {N: 2, HOURS: 3}),
    "sacct_no_submit.txt": ({}, {N: 2, MEAN: 2700}),
    "sacct_older_job.txt": (
        {},
        {N: 21, "warning": "row 2 arrived long before the rest, and so the span is 2,113,200 s and not 410,400 s"},
    ),
    "sacct_pipe_in_workdir.txt": ({}, {N: 4, HOURS: 88}),
    "sacct_ragged_names.txt": ({}, {N: 3, HOURS: 5}),
    "sacct_shards.txt": ({}, {N: 4, "warning": "rows 3, 4 held shards"}),
    "sacct_two_exports.txt": ({}, {N: 3, HOURS: 106}),
    "sacct_two_line_cell.txt": ({}, {N: 3, HOURS: 25}),
    "sparse_total.csv": ({}, "workload.values"),
    "start_end.csv": ({}, {MEAN: 20}),
    "summed_counter.json": (COUNTER, {N: 3000, "warning": "a pod leaves"}),
    "token_counter.json": ({}, "holds tokens"),
    "two_responses.json": (RATE, {N: 720}),
    "usage_buckets.csv": (COUNT, {N: 42, SPAN: 3 * 3600}),
}


def check(reading, expected):
    if isinstance(expected, str):
        with pytest.raises(GpusimError, match=expected):
            reading()
        return
    summary, metrics = reading().summary, {key: value for key, value in expected.items() if key != "warning"}
    assert {key: summary[key] for key in metrics} == pytest.approx(metrics)
    assert expected.get("warning", "") in " ".join(summary["warnings"])
    assert summary["rows_read"] == summary["rows_used"] + sum(each["rows"] for each in summary["rows_dropped"])


@pytest.mark.parametrize("path", sorted(FOLDER.iterdir()), ids=lambda path: path.name)
def test_each_file_gives_its_value(path):
    keys, expected = FILES[path.name]
    check(lambda: read_file(path, **keys), expected)


def test_jobs_that_wait_for_each_other_do_not_wait_for_gpus(cli):
    shutil.copy(FOLDER / "sacct_chain.txt", "jobs.txt")
    assert (read_file("jobs.txt").requests.times / 3600).tolist() == [0, 2, 4, 6, 9]
    fleet = ("env=batch", "env.max_gpus=8", "rules.static.gpus=8", "env.initial_gpus=8", "policies=[static]")
    summary = cli.summary("compare", *fleet, "workload.path=jobs.txt", "split=all")
    assert summary["policies"]["static"]["wait_p95_s"] == 0


T = 1772445600  # 2026-03-02T10:00:00Z


def lines(pattern, seconds=(0, 3, 4, 19)):
    return "".join(pattern.replace("SS", f"{second:02}") + "\n" for second in seconds)


def prometheus(*series, start=T):
    result = [
        {"metric": labels, "values": [[start + 60 * n, str(each)] for n, each in enumerate(values)]}
        for labels, values in series
    ]
    return json.dumps({"status": "success", "data": {"resultType": "matrix", "result": result}})


def cloudwatch(*results, **others):
    times = ["2026-03-02T10:01:00Z", "2026-03-02T10:00:00Z"]
    filled = [{"Id": f"m{n}", "Timestamps": times, "StatusCode": "Complete"} | each for n, each in enumerate(results)]
    return json.dumps({"MetricDataResults": filled} | others, indent=1)


def minutes(header, *rows):
    return header + "\n" + "".join(f"2026-03-02 10:{n:02}:00,{row}\n" for n, row in enumerate(rows))


def requests(*seconds):
    return "time,model,duration_s\n" + "".join(f"2026-03-02T10:00:{each:02}Z,m,{each + 1}\n" for each in seconds)


LOGS = {
    "apache with a host": 'llm:443 192.0.2.1 - bob [02/Mar/2026:10:00:SS -0500] "GET /a?b=1,2 HTTP/2.0" 200 5 "-" "Mozilla/5.0 (X11; Linux)" 1.500',
    "nginx with keys": '192.0.2.1 - - [02/Mar/2026:10:00:SS +0000] "POST /v1 HTTP/1.1" 200 5 "-" "x" rt=1.500 urt="1.4"',
    "ingress-nginx": '192.0.2.1 - - [02/Mar/2026:10:00:SS +0000] "POST /v1 HTTP/1.1" 200 5 "-" "x" 420 1.500 [ns-llm-80] [] 192.0.2.2:80 5 1.499 200 ab12',
    "traefik": '192.0.2.1 - - [02/Mar/2026:10:00:SS +0000] "POST /v1 HTTP/1.1" 200 5 "-" "-" 7 "llm@file" "http://192.0.2.2:80" 1500ms',
    "istio": '[2026-03-02T10:00:SS.310Z] "POST /v1 HTTP/1.1" 200 - via_upstream - "-" 154 900 1500 1499 "-" "x" "id" "llm" "192.0.2.1:80"',
    "haproxy": 'Mar  2 10:00:59 lb haproxy[7]: 192.0.2.1:3317 [02/Mar/2026:10:00:SS.655] in llm/a 10/0/30/69/1500 200 2750 - - ---- 1/1/1/1/0 0/0 "GET /v1 HTTP/1.1"',
    "alb": 'https 2026-03-02T10:00:SS.186641Z app/lb/50dc 192.0.2.1:2817 192.0.2.2:80 0.000 1.500 0.000 200 200 34 366 "GET https://llm.example:443/ HTTP/1.1" "x" - - 2026-03-02T09:59:00.000000Z',
    "gin": '[GIN] 2026/03/02 - 10:00:SS | 200 |  1.5s |       192.0.2.1 | POST     "/api/chat"',
    "squid": "17724456SS.123   1500 192.0.2.1 TCP_HIT/200 512 POST http://llm.example/v1 - DIRECT/192.0.2.2 text/html",
}


@pytest.mark.parametrize("server", LOGS)
def test_access_logs(read, server):
    text = "starting up\n" + lines(LOGS[server])
    check(lambda: read(text, duration_column="latency"), {N: 4, SPAN: 19, MEAN: 1.5, "warning": "row 1 dropped"})


SACCT = "JobID|Submit|Start|End|Elapsed|AllocTRES\n"
RUN = "7|2026-03-02T10:00:00|2026-03-02T10:00:00|{}|{}|gres/gpu=2\n"
OTHER_JOB = "8|2026-03-02T12:00:00|2026-03-02T12:00:00|2026-03-02T13:00:00|01:00:00|gres/gpu=1\n"
RUNNING, ENDED = RUN.format("Unknown", "09:00:00"), RUN.format("2026-03-03T11:00:00", "1-01:00:00")
SLURM_JSON = [
    {
        "job_id": n,
        "time": {"submission": T, "eligible": T + 60 * n, "start": T + 99, "end": T + 3699, "elapsed": 3600},
        "tres": {"allocated": [{"type": "cpu", "name": "", "count": 8}, {"type": "gres", "name": "gpu", "count": n}]},
    }
    for n in (1, 2)
]
RECORDS = [
    {"user": {"created_at": f"2020-01-0{n + 1}"}, "timestamp": T + each, "usage": {"duration_ms": 500}}
    for n, each in enumerate((0, 3, 19))
]
OF_RECORDS = {N: 3, SPAN: 19, MEAN: 0.5}
SWF = "{} {} 0 {} {} -1 -1 4 -1 -1 {} 1 1 -1 1 -1 -1 -1\n"
NAME, LE = "__name__", "le"
KINDS = {
    # Rows that vanish or double
    "exports that overlap": (requests(0, 3, 3, 7) + requests(3, 3, 7, 19), {}, {N: 5, "rows_read": 9}),
    "exports of two servers": (requests(0, 3, 7, 9) + requests(1, 3, 8, 19), {}, {N: 8, "warning": "both count"}),
    "exports with marks": (2 * requests(0, 3, 7).encode("utf-8-sig"), {}, {N: 3}),
    "exports that are pooled": (2 * minutes("time,count", 4, 6), {"bin_s": 120}, {N: 10}),
    "exports with other columns": (
        requests(0, 3) + "duration_s,model,time\n5,m,2026-03-02T10:00:09Z\n",
        {},
        "row 4 is a header",
    ),
    "stray quotes": (
        'time,note\n2026-03-02 10:00:00,5" disk\n2026-03-02 10:00:03,x\n2026-03-02 10:00:19,7" disk\n',
        {},
        {N: 3},
    ),
    "quotes that swallow a row": (
        'time,note\n2026-03-02 10:00:00,"a\n2026-03-02 10:00:03,"b\n2026-03-02 10:00:19,c\n',
        {},
        "row 2 cannot be split",
    ),
    "a quote that never closes": (
        requests(0, 3) + '2026-03-02T10:00:09Z,"m,1\n2026-03-02T10:00:19Z,m,1\n',
        {},
        "row 4 opens a quote",
    ),
    "prompts of several lines": (
        "time,prompt\n" + lines('2026-03-02 10:00:SS,"a\n\nb, ""c"""'),
        {},
        {N: 4, "rows_read": 4},
    ),
    "numbers as labels": (
        "time,status,count\n" + "".join(f"{T + 60 * n},{code},5\n" for n in range(3) for code in (200, 429)),
        {},
        {N: 30},
    ),
    "a job that two exports list": (SACCT + RUNNING + SACCT + ENDED + OTHER_JOB, {}, {N: 2, HOURS: 51}),
    "the later export first": (SACCT + ENDED + OTHER_JOB + SACCT + RUNNING, {}, {N: 2, HOURS: 51}),
    "a requeued job": (SACCT + ENDED + OTHER_JOB.replace("8|", "7|"), {}, {N: 2, HOURS: 51}),
    "sacct with commas": (
        (SACCT + ENDED + OTHER_JOB).replace("|", ",").replace("gres", "cpu=2,gres"),
        {},
        {N: 2, HOURS: 51},
    ),
    "sacct from a spreadsheet": (
        (SACCT + ENDED + OTHER_JOB).replace("|", ",").replace("gres/gpu=2", '"cpu=2,gres/gpu=2"'),
        {},
        {N: 2, HOURS: 51},
    ),
    "sacct after its prompt": (
        "$ sacct -P -o JobID,Submit\n" + SACCT + ENDED + OTHER_JOB + "$\n",
        {},
        {N: 2, HOURS: 51},
    ),
    "sacct with other fields": (
        SACCT + ENDED + "JobID|Submit|Elapsed\n8|2026-03-02T12:00:00|01:00:00\n",
        {},
        "row 3 is a header",
    ),
    "sacct with cut cells": (
        (FOLDER / "sacct_fixed_width.txt").read_text().replace("gres/gpu=2", "billing=8+"),
        {},
        "sacct -P",
    ),
    "sacct with any state": ("JobID|Submit|State|Elapsed\n1|2026-03-02T10:00:00|ÉCHEC.|01:00\n", {}, {N: 1}),
    "sacct as JSON": (json.dumps({"meta": {}, "jobs": SLURM_JSON}, indent=1), {}, {N: 2, HOURS: 3, SPAN: 60}),
    "a pipe and a line end": (
        "JobName|JobID|Submit|SubmitLine|Elapsed|AllocTRES\na|b|1|2026-03-02T10:00:00|x | y\nz|01:00:00|gres/gpu=2\nc|2|2026-03-02T11:00:00||02:00:00|gres/gpu=1\n",
        {},
        {N: 2, HOURS: 4},
    ),
    "swf with parts": (
        SWF.format(1, 0, 3600, -1, 1)
        + SWF.format(1, 0, 1800, 4, 2)
        + SWF.format(2, 5, -1, -1, 5)
        + SWF.format(3, 9, 3600, 1, 0),
        {},
        {N: 2, HOURS: 5},
    ),
    # Roles
    "a latency named time": (
        "time,logged\n" + "".join(f"{time},{T + at}\n" for time, at in ((2, 0), (1, 3), (3, 19))),
        {},
        {SPAN: 19},
    ),
    "a latency and no clock": (
        "request_time,status\n1.5,200\n0.5,200\n2.5,200\n",
        {"time_unit": "s"},
        "workload.time_column",
    ),
    "a day beside the clock": ("date,ts\n" + lines("2026-03-02,17724456SS"), {}, {SPAN: 19}),
    "another count": ("time,duration_s,rank_count\n" + lines("2026-03-02 10:00:SS,1,8"), {}, {N: 4}),
    "a rate that is no load": ("job_id,time,learning_rate\n" + lines("jSS,2026-03-02 10:00:SS,0.1"), {}, {N: 4}),
    "a count beside a request line": (
        lines('{"ts": 17724456SS, "request": "GET / HTTP/1.1", "connection_requests": 1}'),
        {},
        {N: 4},
    ),
    "a count of something": (
        minutes("time,item_count", 4, 2),
        {},
        "workload.values",
    ),
    "a total that falls": (prometheus(({NAME: "x_total"}, [9, 4, 7, 2, 8, 3])), {}, "workload.values"),
    "a sparse total": ((FOLDER / "sparse_total.csv").read_text(), COUNT, {N: 320}),
    "sparse buckets": (f"start,end,requests\n{T},{T + 60},5\n{T + 420},{T + 480},7\n", COUNT, {N: 12, SPAN: 480}),
    "buckets with no count": (
        json.dumps(
            {"data": [{"start_time": T + 60 * n, "end_time": T + 60 * n + 60, "results": []} for n in range(4)]}
        ),
        {},
        "no count",
    ),
    "a pod that returns": (prometheus(({}, [9000, 9060, 9120, 5180, 5240, 9300, 9360])), COUNTER, {N: 360}),
    "a reset": (prometheus(({}, [9000, 9060, 9120, 45, 105])), COUNTER, {N: 225}),
    "a whole histogram": (
        prometheus(
            ({NAME: "s_seconds_bucket", LE: "+Inf"}, [0, 9]),
            ({NAME: "s_seconds_count"}, [0, 9]),
            ({NAME: "s_seconds_sum"}, [0, 50]),
        ),
        COUNTER,
        {N: 9},
    ),
    "buckets with no name": (prometheus(({LE: "1"}, [2, 2]), ({LE: "+Inf"}, [3, 3])), RATE, {N: 360}),
    "part of a histogram": (prometheus(({LE: "1"}, [2, 2]), ({LE: "5"}, [3, 3])), RATE, "no le=.Inf"),
    "two counts of the same": (
        prometheus(({NAME: "a_total"}, [0, 9]), ({NAME: "b_count"}, [0, 9])),
        COUNTER,
        "workload.series",
    ),
    "a gauge": (prometheus(({NAME: "vllm:num_requests_running"}, [3, 9])), RATE, "requests in progress"),
    "tokens on the user's word": (
        prometheus(({NAME: "tokens_total"}, [0, 9])),
        {"series": "tokens_total"},
        {N: 9, "warning": "holds tokens"},
    ),
    "a rate of tokens": (minutes("Time,llm", "5 tok/s", "6 tok/s"), {}, "holds tokens"),
    "a long table of metrics": (
        f"time,metric,value\n{T},requests,5\n{T},tokens,900\n{T + 60},requests,7\n{T + 60},tokens,900\n",
        COUNT,
        {N: 12},
    ),
    "a wide table of metrics": (minutes("Time,requests,tokens", "5,900", "7,900"), COUNT | {"series": "*"}, {N: 12}),
    "a total among its parts": (
        "time,model,count\n" + "".join(f"{T + at},{row}\n" for at in (0, 60) for row in ("a,1", "b,2", "Total,3")),
        {},
        "total of the other",
    ),
    "an hour beside the date": (
        "date,hour,count\n2026-03-02,23,7200\n2026-03-03,0,0\n2026-03-03,1,3600\n",
        {},
        {"peak_rate_per_s": 2, SPAN: 10_800},
    ),
    "gpu hours": (
        "time,duration_h,gpu_hours\n" + lines("2026-03-02 10:00:SS,2,16"),
        {},
        {MEAN: 7200, "warning": "'gpu_hours' is not used"},
    ),
    "a serial number": (minutes("time,RequestCount", 1000, 1001, 1002), {}, "workload.values"),
    "thousands": (minutes("time,Requests (thousands)", 1.5, 5), COUNT, {N: 6500}),
    "statuses": (minutes("Time,2xx,4xx,5xx", "5,1,0", "7,0,1"), COUNT, {N: 14}),
    "a status beside the count": (
        cloudwatch(
            {"Label": "RequestCount", "Values": [5, 7]}, {"Label": "HTTPCode_Target_2XX_Count", "Values": [4, 7]}
        ),
        COUNT,
        {N: 12},
    ),
    "a long table of types": (
        f"time,type,value\n{T},requests,5\n{T},input_tokens,900\n{T + 60},requests,7\n",
        COUNT,
        {N: 12},
    ),
    "exports of other series": (
        minutes("Time,requests", 5, 7) + minutes("Time,tokens", 900, 900),
        COUNT,
        "row 4 is a header",
    ),
    "exports at two steps": (
        "time_s,rps\n" + "".join(f"{at},1\n" for at in (0, 300, 600, 900, 1200, 1260, 1320)),
        {},
        "bin_s=300",
    ),
    "series at two steps": (
        "time_s,pod,rps\n" + "".join(f"{at},p{step},1\n" for step in (20, 60) for at in range(0, 300, step)),
        {},
        {N: 600},
    ),
    "an unfinished interval": (f"time,count\n{T},10\n{T + 60},4\ntime,count\n{T + 60},10\n{T + 120},10\n", {}, {N: 30}),
    "a job that never started": (
        f"submit,start,end,gpus\n{T},{T},{T + 3600},1\n{T + 5},,{T + 9000},8\n{T + 7},{T + 7},{T + 3607},1\n",
        {},
        {HOURS: 2},
    ),
    "sacct with no id": (
        "JobName|Submit|Elapsed|AllocTRES\n"
        + "".join(f"{name}|2026-03-02T10:00:0{at}|01:00:00|gres/gpu=2\n" for at in "07" for name in ("fit", "batch")),
        {},
        {HOURS: 4, "warning": "no JobID"},
    ),
    "sacct with no header": (ENDED + OTHER_JOB, {}, "--noheader"),
    "an error log among requests": (
        lines(LOGS["traefik"]) + '2026/03/02 10:00:05 [warn] 7#7: slow, request: "POST /v1 HTTP/1.1"\n',
        {},
        {N: 4},
    ),
    "two rows for a request": (
        "request_id,time\n" + 2 * lines("rSS,2026-03-02 10:00:SS"),
        {},
        {N: 4},
    ),
    "counts inside buckets": (
        json.dumps(
            {
                "data": [
                    {
                        "start_time": T + at,
                        "end_time": T + at + 60,
                        "results": [{"num_model_requests": 5, "model": each} for each in "ab"],
                    }
                    for at in (0, 60)
                ]
            }
        ),
        COUNT,
        {N: 20},
    ),
    "a late accent": (
        "time_s,city,count\n" + "".join(f"{at},Bern,1\n" for at in range(9000)) + "0,Zürich,5\n",
        {"series": "Zürich"},
        {N: 5},
    ),
    # Durations
    "units": (
        "time,duration\n"
        + "".join(
            f"{T + n * n},{each}\n"
            for n, each in enumerate(["1m30s", "PT1.5S", "500µs", "2 min", "0 days 00:00:03", "1h", "7"])
        ),
        {},
        {MEAN: 3821.5005 / 7},
    ),
    "units and commas": (f"time;duration\n{T};1,5 s\n{T + 7};500 ms\n", {}, {MEAN: 1}),
    "submit, start and end": (
        f"submit,start,finish\n{T},{T + 50},{T + 60}\n{T + 7},{T + 60},{T + 90}\n",
        {},
        {MEAN: 20, SPAN: 7},
    ),
    "an end by name": ("start_ms,done_ms\n0,500\n700,2200\n", {"end_column": "done_ms"}, {MEAN: 1}),
    "a count named like an end": ("time_s,requests,completed\n0,70,65\n60,80,85\n", COUNT, {N: 150, SPAN: 120}),
    # Sources
    "nested lines": ("".join(json.dumps(each) + "\n" for each in RECORDS), {}, OF_RECORDS),
    "objects in a row": ("".join(json.dumps(each, indent=2) for each in RECORDS), {}, OF_RECORDS),
    "lists in a row": (json.dumps(RECORDS[:2]) + "\n" + json.dumps(RECORDS[1:]), {}, OF_RECORDS),
    "a list in a response": (
        json.dumps({"hits": {"hits": RECORDS}, "has_more": True}),
        {},
        OF_RECORDS | {"warning": "further page"},
    ),
    "pages": ("\n".join(json.dumps({"data": page}) for page in (RECORDS[:1], RECORDS[1:], [])), {}, OF_RECORDS),
    "a list that is cut": (json.dumps(RECORDS)[:-1], {}, "not valid JSON"),
    "parallel arrays": (json.dumps({"timestamps": [T, T + 60], "rps": [1, 2]}), {}, {N: 180}),
    "victoriametrics": (
        "".join(
            json.dumps(
                {
                    "metric": {NAME: "calls_total", "pod": pod},
                    "values": [5, 9, 20],
                    "timestamps": [1000 * (T + 15 * n) for n in range(3)],
                }
            )
            + "\n"
            for pod in "ab"
        ),
        {},
        {N: 30, SPAN: 30},
    ),
    "responses that overlap": (prometheus(({}, [1, 2, 3])) + prometheus(({}, [3, 4]), start=T + 120), RATE, {N: 600}),
    "w3c": (
        "#Version: 1.0\n#Fields: date time cs-method sc-status time-taken\n" + lines("2026-03-02 10:00:SS GET 200 15"),
        {},
        {N: 4, SPAN: 19},
    ),
    "uvicorn under kubectl": (
        lines('2026-03-02T10:00:SS.123456789Z INFO:     192.0.2.1:5 - "POST /v1 HTTP/1.1" 200 OK'),
        {},
        {SPAN: 19},
    ),
    "a log with no times": (lines('INFO:     192.0.2.1:5 - "POST /v1 HTTP/1.1" 200 OK'), {}, "--timestamps"),
    "a table of request lines": ("time,request\n" + lines('2026-03-02 10:00:SS, "GET / HTTP/1.1"'), {}, {N: 4}),
    "cloudwatch of two kinds": (
        cloudwatch({"Label": "RequestCount", "Values": [5, 7]}, {"Label": "TargetResponseTime", "Values": [1, 2]}),
        COUNT,
        {N: 12},
    ),
    "cloudwatch with a message": (
        cloudwatch({"Values": [5, 7]}, Messages=[{"Code": "MaxMetricsExceeded", "Value": "Too many"}]),
        COUNT,
        {N: 12, "warning": "MaxMetricsExceeded: Too many"},
    ),
    "cloudwatch refuses": (
        cloudwatch(
            {"Values": [5, 7], "StatusCode": "Forbidden", "Messages": [{"Code": "Forbidden", "Value": "No access"}]}
        ),
        COUNT,
        "Forbidden.*No access",
    ),
    "cloudwatch in pages": (
        cloudwatch({"Values": [5, 7], "StatusCode": "PartialData"}, NextToken="x")
        + cloudwatch({"Values": [1], "Timestamps": ["2026-03-02T09:59:00Z"]}),
        COUNT,
        {N: 13},
    ),
    "cloudwatch too far back": (cloudwatch({"Values": [], "Timestamps": []}), COUNT, "15 days"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_files_of_the_same_kinds(read, kind):
    contents, keys, expected = KINDS[kind]
    check(lambda: read(contents, **keys), expected)


@pytest.mark.parametrize(
    ("spelling", "start"),
    [
        ("Mon Mar 02 2026 11:00:SS GMT+0100 (Central European Standard Time)", "10:00:00"),
        ("2026-03-02 11:00:SS.5 +0100 CET", "10:00:00.500000"),
        ("Mon Mar  2 05:00:SS EST 2026", "10:00:00"),
        ("March 2nd, 2026 at 12:30:SS a.m.", "00:30:00"),
        ("2 Mar 26 12:30:SS PM", "12:30:00"),
        ("20260302T1000SSZ", "10:00:00"),
        ("2026/3/2 10.00.SS", "10:00:00"),
        ("2026-03-02_10:00:SS,25", "10:00:00.250000"),
        ("2026-03-02t10:00:SSz", "10:00:00"),
        ("[02/Mar/2026:15:30:SS +0530]", "10:00:00"),
    ],
)
def test_spellings_of_a_date(read, spelling, start):
    summary = read("time\n" + lines(f'"{spelling}"')).summary
    assert (summary["span_s"], summary["detected"]["start"]) == (19, f"2026-03-02T{start}")


def test_the_contents_tell_the_compression(tmp_path):
    text = requests(0, 3, 19).encode()
    pl.read_csv(text).select(request=pl.struct(pl.all())).write_parquet(tmp_path / "table")
    packed = [text, bz2.compress(text), lzma.compress(text), gzip.compress((tmp_path / "table").read_bytes())]
    for contents in packed:
        (tmp_path / "load.gz").write_bytes(contents)
        assert read_file(tmp_path / "load.gz").requests.durations.tolist() == [1, 4, 20]


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_can_be_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[requests(0, 3, 19)], daemon=True).start()
    assert read_file(tmp_path / "pipe").span_s == 19
