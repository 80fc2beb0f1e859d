"""These tests check Slurm's power saving against cases derived from its source, and check its two kinds of file."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import yaml

from gpusim import GpusimError
from gpusim.autoscalers.catalogue import build, resolve
from gpusim.autoscalers.reading import read_manifest
from gpusim.evaluation.scores import score_all
from gpusim.settings.rules import SlurmSettings
from tests.helpers import problem

SLURM = {"resume_timeout": 60, "suspend_timeout": 30, "resume_rate": 300, "suspend_rate": 60}
CONF = """# Our cluster
ClusterName=lab
SuspendProgram=/usr/sbin/down.sh
resumeprogram=/usr/sbin/up.sh
SuspendTime=1800   # half an hour
ResumeTimeout=900
SuspendExcNodes=login1,cpu[1-8]:2,gpu[001-004]
NodeName=DEFAULT CPUs=96 State=CLOUD
NodeName=cpu[1-8]
NodeName=gpu[001-016] \\
    Gres=gpu:h100:8(S:0-1),shard:16
PartitionName=cpu Nodes=cpu[1-8] SuspendTime=60
PartitionName=all Nodes="cpu[1-8],gpu[001-016]" Default=YES
"""
PARALLELCLUSTER = """Region: us-east-1
Scheduling:
  Scheduler: slurm
  SlurmQueues:
    - Name: cpu
      ComputeResources: [{Name: c, InstanceType: c5.xlarge, MaxCount: 99}]
    - Name: gpu  # training
      ComputeResources:
        - Name: a100
          Instances:
            - InstanceType: p4d.24xlarge
          MaxCount: 16
"""


def fleet(tmp_path, jobs, until_s, boot_s=0, nodes=1, **keys):
    """Return the nodes that are up and ready, by second. A step's decision sees the jobs that came before it."""
    rows = "".join(f"{time},{duration},{gpus}\n" for time, duration, gpus in [(0, 10, 8), *jobs, (until_s, 10, 1)])
    (log := tmp_path / "jobs.csv").write_text("time_s,duration_s,gpus\n" + rows)
    env = (
        f"env.cold_start_s={boot_s}",
        "env.cold_start_sigma=0",
        "env.step_s=10",
        "env.gpus_per_node=8",
        f"env.max_gpus={8 * nodes}",
    )
    built = problem(
        "env=batch", f"workload.path={log}", "split=all", "workload.test_days=0", "env.initial_gpus=0", *env
    )
    policy = build([resolve(SlurmSettings(**keys), built.spec)], built.spec)
    lines = score_all(built.scored, [(policy, 1)])[0].timeline
    return tuple(np.repeat(lines[name] // 8, 10) for name in ("requested", "ready"))


def test_an_idle_node_is_suspended_after_its_timer_and_cannot_be_woken_while_it_shuts_down(tmp_path):
    up, _ = fleet(tmp_path, [(20, 980, 8), (1620, 10, 8)], 1800)  # The node is idle from 1,000 s.
    assert up[[1600, 1610, 1730, 1740]].tolist() == [1, 0, 0, 1]


def test_a_node_that_boots_for_too_long_is_marked_down(tmp_path):
    woken = 10
    up, ready = fleet(tmp_path, [], 300, boot_s=180, **SLURM)
    assert up[[woken, woken + 60, woken + 70]].tolist() == [1, 1, 0] and not ready.any()
    assert fleet(tmp_path, [], 300, boot_s=180)[1].argmax() == woken + 180


@pytest.mark.parametrize(("rate", "expected"), [(300, [50, 100, 120]), (0, [120] * 3), (3, [1, 1, 2])])
def test_nodes_wake_at_the_resume_rate(tmp_path, rate, expected):
    up, _ = fleet(tmp_path, [(0, 900, 8)] * 119, 100, nodes=200, resume_rate=rate)
    assert up[[10, 20, 30]].tolist() == expected


def test_nodes_that_are_kept_on_or_never_suspended_stay(tmp_path):
    jobs = [(0, 100, 8)] * 3
    assert [
        fleet(tmp_path, jobs, 1100, nodes=9, **keys)[0][1000] for keys in ({}, {"min_nodes": 2}, {"suspend_time": None})
    ] == [0, 2, 4]


def test_spare_nodes_stay_on_beside_the_busy_ones(tmp_path):
    jobs = [(0, 100, 8)] * 3 + [(20, 2900, 8)]
    assert [fleet(tmp_path, jobs, 1100, nodes=9, **{key: 2})[0][1000] for key in ("min_nodes", "spare_nodes")] == [2, 3]


def read(tmp_path, text, name="slurm.conf"):
    (tmp_path / name).write_text(text, newline="")
    return read_manifest(str(tmp_path / name))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_slurm_conf_is_edited_in_place(tmp_path, line_end):
    manifest = read(tmp_path, CONF.replace("\n", line_end))
    assert manifest.rule == SlurmSettings(
        suspend_time=1800, min_nodes=4, max_nodes=16, **SLURM | {"resume_timeout": 900}
    )
    assert manifest.found.node_gpus == 8 and "also holds for nodes without GPUs" in manifest.notes[0]
    assert manifest.with_settings(manifest.rule) == manifest.text
    tuned = dataclasses.replace(manifest.rule, suspend_time=300, min_nodes=3, max_nodes=12)
    expected = CONF.replace("=1800", "=300").replace("001-016", "001-012")
    expected = expected.replace("login1,cpu[1-8]:2,gpu[001-004]", "login1,cpu[1-8]:2,gpu[001-003]")
    assert manifest.with_settings(tuned) == expected.replace("\n", line_end)


@pytest.mark.parametrize(
    "text",
    [
        CONF,
        "NodeName=n[1-9] Gres=gpu:4",
        "SuspendTime=INFINITE\nNodeName=a[1-4] Gres=gpu:2\nNodeName=b[1-2]x[1-2] Gres=gpu:2\nSuspendExcNodes=a1",
        "NodeName=n[1-9]\nPartitionName=a Nodes=n[1-4] SuspendTime=70\nPartitionName=b Nodes=ALL SuspendTime=70\n",
    ],
)
@pytest.mark.parametrize("least", [0, 2])
def test_what_is_written_reads_back(tmp_path, text, least):
    manifest = read(tmp_path, text)
    tuned = manifest.found.writable(dataclasses.replace(manifest.rule, suspend_time=120, min_nodes=least, max_nodes=5))
    assert read(tmp_path, manifest.with_settings(tuned)).rule == tuned and tuned.suspend_time == 120


@pytest.mark.parametrize(
    "apart",
    ["", "SuspendTime=900\nSuspendExcParts=own\n", "SuspendTime=900\nSuspendExcNodes=gpu[01-04]\n"],
)
def test_nodes_on_the_premises_stay_on(tmp_path, apart):
    nodes = "NodeName=gpu[01-04] Gres=gpu:8\nNodeName=aws[01-12] Gres=gpu:8 State=CLOUD\n"
    partitions = "PartitionName=own Nodes=gpu[01-04]\nPartitionName=aws Nodes=aws[01-12] SuspendTime=900\n"
    manifest = read(tmp_path, apart + nodes + partitions)
    assert (manifest.rule.suspend_time, manifest.rule.min_nodes, manifest.rule.max_nodes) == (900, 4, 16)
    tuned = manifest.found.writable(dataclasses.replace(manifest.rule, suspend_time=60, min_nodes=0, max_nodes=10))
    text = manifest.with_settings(tuned)
    assert tuned.min_nodes == 4 and read(tmp_path, text).rule == tuned
    assert "aws[01-06] SuspendTime=60" in text and (apart or text.count("SuspendTime") == 1)


@pytest.mark.parametrize(
    ("name", "more", "expected"),
    [
        ("two_groups", "SuspendExcNodes=a[1-4],b[1-4]:2", {"min_nodes": 6, "spare_nodes": 2}),
        ("two_groups", "SuspendExcNodes=a[1-4]:0", {"min_nodes": 4, "spare_nodes": 0}),
        ("two_groups", "PartitionName=q Nodes=ALL SuspendTime=30", {"suspend_time": 30}),
        ("nodeset_exempt", "", {"min_nodes": 4, "spare_nodes": 4}),
        ("default_partition", "", {"suspend_time": 3600}),
        ("node_suspendtime", "", {"suspend_time": 7200}),
        ("resume_infinite", "", {"resume_timeout": 65_535}),
    ],
)
def test_a_file_is_read_as_slurm_reads_it(tmp_path, name, more, expected):
    manifest = read(tmp_path, (Path(__file__).parents[1] / "data" / "slurm" / f"{name}.conf").read_text() + more)
    assert expected.items() <= dataclasses.asdict(manifest.rule).items()
    tuned = dataclasses.replace(manifest.rule, suspend_time=120, min_nodes=3, spare_nodes=0)
    assert read(tmp_path, manifest.with_settings(tuned)).rule == tuned


def test_settings_under_which_no_node_can_wake_are_not_tuned(cli):
    Path("slurm.conf").write_text("SuspendTime=600\nNodeName=n[1-16] Gres=gpu:8\n")
    assert "raise ResumeTimeout" in cli.error("tune", "env=batch", "workload.days=1", "current=slurm.conf")


def test_a_parallelcluster_config_is_edited_in_place(tmp_path):
    manifest = read(tmp_path, PARALLELCLUSTER, "cluster.yaml")
    assert (manifest.rule, manifest.found.node_gpus) == (SlurmSettings(min_nodes=0, max_nodes=16), 8)
    text = manifest.with_settings(SlurmSettings(suspend_time=300, min_nodes=2, max_nodes=12))
    scheduling = yaml.safe_load(text)["Scheduling"]
    resource = scheduling["SlurmQueues"][1]["ComputeResources"][0]
    assert (scheduling["SlurmSettings"], resource["MinCount"], resource["MaxCount"]) == (
        {"ScaledownIdletime": 5},
        2,
        12,
    )
    assert "# training" in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("SuspendTime=10m", "no whole number"),
        ("NodeName=a Gres=gpu:4\nNodeName=b Gres=gpu:8", "one size"),
        ("NodeName=a[1-999999999]", "over 200,000 nodes"),
        ("NodeName=a[x]", "no range"),
        ("Scheduling: {Scheduler: awsbatch}", "not slurm"),
    ],
)
def test_a_file_that_cannot_be_simulated_is_refused(tmp_path, text, message):
    with pytest.raises(GpusimError, match=message):
        read(tmp_path, text)


def test_tune_recommends_slurm_for_long_jobs_and_its_file_scores_the_same(cli):
    small = ("env=batch", "workload.days=0.4", "tune.candidates=8", "eval.draws=1", "tune.margin=0")
    small += ("eval.warm_up_s=1800",)
    assert cli.summary("tune", *small, out="new")["recommended"]["file"] == "slurm.conf"
    Path("slurm.conf").write_text(CONF)
    summary = cli.summary("tune", *small, "current=slurm.conf", "policies=[slurm]")
    assert summary["policies"]["slurm_tuned"]["settings"]["min_nodes"] >= 4  # The file keeps four nodes on.
    again = cli.summary("compare", "run=run", "policies=[run/slurm.conf]", out="again")
    assert again["policies"]["run/slurm.conf"]["cost"] == summary["policies"]["slurm_tuned"]["cost"]
