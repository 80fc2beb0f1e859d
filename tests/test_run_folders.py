"""A run folder loses nothing to a second writer, a crash or a full disk."""

import errno
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from gpusim.commands import config
from gpusim.common import files
from gpusim.common.errors import GpusimError
from gpusim.rl.training import Training
from gpusim.storage.checkpoints import load_checkpoint
from gpusim.storage.folder_lock import lock_run_folder
from tests.helpers import without

TRAIN = (
    "train",
    "device=cpu",
    "env.num_envs=32",
    "env.max_steps=10",
    "agent.hidden=[16]",
    "eval.episodes=16",
    "train.total_steps=256",
    "train.log_lines=1",
    "buffer.capacity=16",
    "policies=[]",
)
TUNE = ("tune", "device=cpu", "workload.days=0.02", "tune.candidates=4", "eval.draws=1", "policies=[static]")
TUNE += ("env.step_s=60", "eval.warm_up_s=120")
TRACE = ("trace", "workload.path=load.csv")
LOAD = "time_s,count\n0,900\n200,700\n400,500\n600,800\n"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def test_two_writers_of_one_file_each_leave_it_whole(tmp_path):
    path = tmp_path / "file"
    with files.atomic_write(path) as first:
        first.write(b"the first")
        files.write_text(path, "the second, which is longer")
        assert path.read_text() == "the second, which is longer"
    assert contents(tmp_path) == {"file": b"the first"}


def test_a_new_file_never_replaces_one_that_appeared_meanwhile(tmp_path):
    with pytest.raises(GpusimError, match="already exists"), files.atomic_write(tmp_path / "file", is_new=True):
        (tmp_path / "file").write_text("theirs")
    assert contents(tmp_path) == {"file": b"theirs"}


def test_a_second_writer_is_refused_until_the_first_dies(cli):
    cli.summary(*TRAIN)
    before = contents("run")
    holding = "from gpusim.storage.folder_lock import *\n"
    holding += "with lock_run_folder(Path('run')): print(flush=True); time.sleep(99)"
    with subprocess.Popen([sys.executable, "-c", holding], stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            for command in (("train", "resume=run"), (*TUNE, "out=run"), (*TRACE, "out=run"), ("export", "run=run")):
                assert "another gpusim command is writing in run" in cli.error(*command)
        finally:
            holder.kill()
    assert contents("run") == before
    assert cli("train", "resume=run").code == 0


def test_a_sweep_has_one_writer(cli):
    Path("sweep").mkdir()
    with lock_run_folder(Path("sweep")):
        assert "is writing in" in cli.error(*TUNE, "-m", "seed=0,1", "out=sweep")


class Killed(BaseException):
    pass


@pytest.mark.parametrize("command", [TRAIN, TUNE, TRACE], ids=lambda command: command[0])
def test_a_command_that_dies_at_any_write_works_when_run_again(cli, monkeypatch, command):
    Path("load.csv").write_text(LOAD)
    result, fsync = "trace.json" if command == TRACE else "summary.json", os.fsync
    assert cli(*command, "out=whole").code == 0
    for survived in itertools.count():
        writes = itertools.count()

        def die_in_time(descriptor, survived=survived, writes=writes):
            if next(writes) == survived:
                raise Killed
            fsync(descriptor)

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", die_in_time)
            try:
                cli(*command, f"out={survived}")
                break
            except Killed:
                Path(f"{survived}/.0123.partial").touch()  # which a real kill leaves
        assert cli(*command, f"out={survived}").code == 0
        assert contents(f"{survived}")[result] == contents("whole")[result]
        assert not list(Path(f"{survived}").glob("*.partial"))
    assert survived >= 3


def test_an_interrupted_tune_is_retried_and_never_trained_in(cli, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("gpusim.commands.tune.score_policies", interrupt)
        assert cli(*TUNE, "out=run").code == 130
    assert "is from `gpusim tune`" in cli.error("train", "resume=run")
    assert "recommended" in cli.summary(*TUNE, "seed=1")


def test_files_of_another_origin_are_never_replaced(cli):
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("my: settings\n")
    assert "already exists" in cli.error(*TUNE, "out=mine")
    assert contents("mine") == {"config.yaml": b"my: settings\n"}


def test_a_resume_sets_the_earlier_results_aside(cli, unconverted_exports):
    cli.summary(*TRAIN)
    cli("export", "run=run")
    before = contents("run")
    assert "superseded" in cli("train", "resume=run", "train.total_steps=512").err
    stale = ("summary.json", "report.html", "timeline.csv", "policy.onnx")
    assert contents("run/superseded/1") == {name: before[name] for name in stale}
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 512
    assert not Path("run/policy.onnx").exists()
    metadata = onnx.load("run/superseded/1/policy.onnx").metadata_props
    assert {each.key: each.value for each in metadata}["trained_steps"] == "256"


@pytest.mark.parametrize("env", ["medium", "inference", "batch"])
def test_a_run_outlives_the_place_of_its_trace(cli, unconverted_exports, env):
    rows = [f"{second},{3 + second % 7}" for second in range(0, 3000, 2)]
    Path("load.csv").write_text("\n".join(["time_s,duration_s", *rows]))
    cli.summary(*without(TRAIN, "buffer."), f"env={env}", "workload.path=load.csv")
    Path("load.csv").rename("moved.csv")
    assert cli("export", "run=run").code == 0
    assert "add workload.path=" in cli.error("train", "resume=run")

    Path("other.csv").write_text("\n".join(["time_s,duration_s", "0,99", *rows[1:]]))  # as many, over as long
    assert "trace has changed" in cli.error("train", "resume=run", "workload.path=other.csv")
    assert cli("train", "resume=run", "workload.path=moved.csv", "train.total_steps=512").code == 0
    assert "moved.csv" in Path("run/config.yaml").read_text()


def test_a_full_disk_gets_one_line_and_keeps_the_checkpoint(cli):
    resource = pytest.importorskip("resource")
    cli.summary(*TRAIN)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (Path("run/checkpoint.pt").stat().st_size // 2, usual[1]))
    try:
        message = cli.error("train", "resume=run", "train.total_steps=512")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert os.strerror(errno.EFBIG) in message and "checkpoint.pt" in message
    assert load_checkpoint("run")["progress"]["steps"] == 256
    assert cli("train", "resume=run").code == 0


def test_the_work_is_done_when_nobody_reads_the_output(cli, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as out, os.fdopen(os.dup(writer), "w") as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        status = cli(*TUNE, "out=run").code  # it warns of the short span before it starts
    assert status == 0 and Path("run/summary.json").is_file()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["tune.candidates=1000000"], "200000"),
        (["eval.draws=10000000"], "100000"),
        (["env.step_s=0.01", "env.cold_start_s=600"], "env.cold_start_s"),
    ],
)
def test_sizes_past_a_limit_are_refused_before_any_work(cli, settings, message):
    assert message in cli.error(*TUNE, *settings)
    assert not list(Path().iterdir())


def test_a_sweep_expands_the_home_folder(cli, monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").resolve()))
    assert cli(*TUNE, "-m", "seed=0", "out=~/my sweep").code == 0
    assert [path.name for path in Path().iterdir()] == ["home"]
    assert Path("home/my sweep/0/summary.json").is_file()


@pytest.mark.parametrize("name", ["runs/lr=0.1", "runs/résumé", "runs/a b (1)", "~/runs/a", "0.10", "運行"])
def test_any_run_name_can_be_listed(name):
    assert config.compose([f"policies=[static, {name},'a,b']"]).policies == ("static", name, "a,b")
    swept = config.expand_sweep(config.prepare([f"policies=[{name}],[hpa]", f"current={name},b"], sweep=True))
    assert {(job.policies, job.current) for job in swept} == set(itertools.product([(name,), ("hpa",)], [name, "b"]))


def test_the_suggested_command_works_when_pasted(cli, monkeypatch):
    advance = Training.advance

    def advance_and_stop(self):
        advance(self)
        os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "advance", advance_and_stop)
        said = cli(*TRAIN, "out=Zoë's run (1)").err
    words = shlex.split(said.partition("Continue with:")[2])
    assert cli(*words[words.index("train") :]).code == 0
    assert Path("Zoë's run (1)/summary.json").is_file()


def test_a_partial_file_of_the_user_is_not_taken_for_ours(cli):
    Path("mine").mkdir()
    Path("mine/download.partial").write_text("half")
    assert "already exists" in cli.error(*TUNE, "out=mine")
    assert contents("mine") == {"download.partial": b"half"}
