"""A resumed run keeps the load that it was started on, even where today's readers choose other rows."""

import json
from pathlib import Path

import yaml


def test_a_run_that_counted_probes_and_repeated_ids_resumes_with_them(cli):
    calls = ["POST,/v1/completions", "GET,/health", "POST,/v1/completions"]
    rows = [f"{10 * row},{call},r{row}-{call[0]}" for row in range(100) for call in calls]
    Path("log.csv").write_text("\n".join(["time_s,method,path,request_id", *rows]))
    keys = ["env=inference", "workload.path=log.csv", "workload.duration_s=2", "split=all", "policies=[]"]
    keys += ["agent=dqn", "env.num_envs=4", "train.total_steps=16", "train.log_lines=1"]
    assert cli.summary("train", *keys, out="new")["policies"]["dqn"]["arrivals"] == 100
    cli.summary("train", *keys, "workload.where=*", "workload.id_column=none", out="old")
    stored = yaml.safe_load(Path("old/config.yaml").read_text())
    del stored["workload"]["where"], stored["workload"]["id_column"]  # The releases wrote neither key.
    Path("old/config.yaml").write_text(yaml.safe_dump(stored))
    assert cli("train", "resume=old", "train.total_steps=32").code == 0
    assert json.loads(Path("old/summary.json").read_text())["policies"]["dqn"]["arrivals"] == 300
