import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch

from gpusim.storage.checkpoints import load_checkpoint

SMALL = ("device=cpu", "agent=td3", "env.num_envs=16", "agent.hidden=[8]", "agent.batch_size=16", "eval.episodes=16")
SMALL += ("env.max_steps=10",)
AS_DOCUMENTED = ("-m", "torch.distributed.run"), ("-m", "gpusim", "train")
# Ranks that are forked from the launcher share its imports, which take longer than the run.
PRELOADED = "import gpusim.commands.train; from torch.distributed.run import main; main()"
FORKED = ("-c", PRELOADED, "--start-method=fork"), ("--run-path", "rank.py")
RANK = "import sys; from gpusim.cli import main; assert main(['train', *sys.argv[1:]]) == 0"


def torchrun(launcher, program, *arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    command = [sys.executable, *launcher, "--nproc-per-node=2", *address, *program]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.Popen([*command, *arguments], env=os.environ | loopback, stderr=subprocess.PIPE, text=True)


def steps_saved():
    return load_checkpoint("run")["progress"]["steps"] if Path("run/checkpoint.pt").exists() else 0


def test_two_ranks_stay_equal_and_resume_after_one_dies(cli):
    keys = (*SMALL, "policies=[]", "train.max_seconds=100", "train.checkpoint_s=0.2", "out=run")
    with torchrun(*AS_DOCUMENTED, *keys) as job:
        while job.poll() is None and not steps_saved():
            time.sleep(0.1)
        next(rank for rank in psutil.Process(job.pid).children() if rank.environ()["RANK"] == "1").kill()
        errors = job.communicate(timeout=60)[1]
    assert job.returncode != 0 and "error: another rank has stopped" in errors
    assert "2 process" in cli.error("train", "resume=run")

    total = (steps_saved() // 320 * 10 + 65) * 32  # It ends within an episode, since all episodes start alike.
    Path("rank.py").write_text(RANK)
    with torchrun(*FORKED, "resume=run", f"train.total_steps={total}", "train.log_lines=1") as job:
        errors = job.communicate(timeout=120)[1]
    assert job.returncode == 0, errors
    assert json.loads(Path("run/summary.json").read_text())["steps"] == total
    assert len(list(Path("run").glob("events.*"))) == 2  # rank 0's, from each launch

    ranks = load_checkpoint("run")["ranks"]
    first, second = (dict(rank["learner"]["agent"]) for rank in ranks)
    own, other = first.pop("_extra_state"), second.pop("_extra_state")
    assert own["updates"] >= 200 and not torch.equal(own["generator"], other["generator"])
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(*(rank["env"]["state"]["incoming_jobs"] for rank in ranks))
    assert not torch.equal(*(rank["learner"]["buffer"]["generator"] for rank in ranks))
