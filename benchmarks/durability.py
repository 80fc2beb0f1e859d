"""Race two writers for one folder, and kill each command that writes at random moments. Nothing may be lost."""

import argparse
import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import onnx
import yaml

from gpusim.storage.checkpoints import load_checkpoint

FACTS = ("workload.duration_s=2", "env.slots_per_gpu=16", "env.gpus_per_replica=1")
FLEET = ("device=cpu", "compile=false", "workload.path=load.csv", "eval.draws=1", *FACTS)
TRAIN = (
    *("train", "device=cpu", "compile=false", "env.num_envs=32", "agent.hidden=[16]", "eval.episodes=64"),
    *("train.log_lines=2", "train.checkpoint_s=0", "train.total_steps=3200", "policies=[]"),
)
COMMANDS = {
    "train": (*TRAIN, "out=out"),
    "resume": ("train", "resume=out", "train.total_steps=6400"),
    "sweep": (*TRAIN, "--multirun", "seed=0,1", "out=out"),
    "compare": ("compare", "env=inference", *FLEET, "policies=[hpa]", "out=out"),
    "tune": ("tune", *FLEET, "policies=[hpa]", "tune.candidates=4", "out=out"),
    "check": ("check", *FLEET, "current=hpa.yaml", "observed=fleet.csv", "out=out"),
    "calibrate": ("calibrate", "benchmarks=runs.csv", "out=out/profile.yaml"),
    "trace": ("trace", "workload.path=load.csv", "out=out"),
    "export": ("export", "run=out"),
    "record": ("record", "device=cpu", "record.steps=256", "out=out/steps.npz"),
    "aggregate": ("aggregate", "runs=out"),
}
STARTS_FROM = {"resume": "train", "export": "train", "aggregate": "sweep"}
HPA = """apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
spec:
  maxReplicas: 20
  metrics: [{type: Pods, pods: {metric: {name: requests_running}, target: {type: AverageValue, averageValue: 10}}}]
"""
# Each function says whether a file is whole. TensorBoard's logs need none, as its reader stops at a cut record.
IS_WHOLE: dict[str, Callable[[Path], object]] = {
    ".pt": load_checkpoint,
    ".json": lambda path: json.loads(path.read_bytes()),
    ".yaml": lambda path: list(yaml.safe_load_all(path.read_bytes())),
    ".html": lambda path: path.read_bytes().rstrip().endswith(b"</html>"),
    ".csv": lambda path: len(set(map(len, csv.reader(path.read_text().splitlines())))) == 1,
    ".onnx": onnx.load,
    ".npz": lambda path: zipfile.ZipFile(path).testzip() is None,
}


def start(home: Path, arguments: tuple[str, ...]) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "gpusim", *arguments]
    return subprocess.Popen(command, cwd=home, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def finish(child: subprocess.Popen[str], may_say: str | None = None) -> bool:
    """Return whether the command succeeded. It may fail only with status 2 and the message `may_say`."""
    said = child.communicate()[1]
    if child.returncode and not (child.returncode == 2 and may_say and may_say in said):
        raise SystemExit(f"{child.args!r} ended with status {child.returncode}: {said[-500:]}")
    return not child.returncode


def stored(home: Path) -> dict[Path, int]:
    """Return each file's inode, which changes when it is written again."""
    try:
        return {path: path.stat().st_ino for path in (home / "out").rglob("*") if path.name != ".lock"}
    except FileNotFoundError:  # A file was renamed meanwhile.
        return {home: 0}


def require_whole(home: Path) -> None:
    for path in stored(home):
        if path.suffix in IS_WHOLE and not IS_WHOLE[path.suffix](path):
            raise SystemExit(f"{path} is not whole")


def prepare(home: Path, name: str) -> None:
    shutil.rmtree(home / "out", ignore_errors=True)
    if name in STARTS_FROM:
        if not (earlier := home / STARTS_FROM[name]).exists():
            finish(start(home, COMMANDS[STARTS_FROM[name]]))
            (home / "out").rename(earlier)
        shutil.copytree(earlier, home / "out")


def start_writing(home: Path, name: str) -> subprocess.Popen[str]:
    """Start a command, and return once it has touched its first file. Before that, a kill would prove nothing."""
    prepare(home, name)
    before, child = stored(home), start(home, COMMANDS[name])
    while child.poll() is None and stored(home) == before:
        time.sleep(0.001)
    return child


def kill_and_retry(home: Path, name: str, kills: int, rng: random.Random) -> int:
    """Kill and retry a command. Return how many of the kills left the work unfinished."""
    child, started = start_writing(home, name), time.time()
    finish(child)
    writing_s, whole = max(path.stat().st_mtime for path in stored(home)) - started, stored(home)
    unfinished = 0
    for _ in range(kills):
        child = start_writing(home, name)
        time.sleep(rng.uniform(0, max(writing_s, 0)))
        child.kill()
        child.communicate()
        require_whole(home)
        results = {path for path in whole if path.suffix in IS_WHOLE and "superseded" not in path.parts}
        is_done = results <= stored(home).keys()
        finish(start(home, COMMANDS[name]), "already exists" if is_done else None)
        require_whole(home)
        if missing := results - stored(home).keys():
            raise SystemExit(f"the retry of {name} left out {missing}")
        unfinished += not is_done
    return unfinished


def race(home: Path, races: int, rng: random.Random) -> int:
    """Return how often one of two writers was refused. Otherwise one began after the other had ended."""
    refused = 0
    for _ in range(races):
        prepare(home, "resume")
        first = start(home, COMMANDS["resume"])
        time.sleep(rng.choice([0, rng.uniform(0, 3)]))
        succeeded = [finish(child, "is writing in") for child in (start(home, COMMANDS["resume"]), first)]
        require_whole(home)
        if load_checkpoint(home / "out")["progress"]["steps"] != 6400:
            raise SystemExit("neither writer finished")
        refused += not all(succeeded)
    return refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", type=int, default=20)
    parser.add_argument("--kills", type=int, default=3, help="the kills of each command")
    parser.add_argument("--commands", nargs="*", choices=COMMANDS, default=list(COMMANDS))
    options, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        (home / "load.csv").write_text("time_s,rps\n0,10\n600,40\n1200,20\n")
        (home / "fleet.csv").write_text("time_s,replicas\n0,2\n600,6\n1200,4\n1700,4\n")
        runs = [
            f"{prompt},256,{n},{prompt / 20 + n},{8 + n * prompt / 9000}" for prompt in (256, 4096) for n in (1, 8, 32)
        ]
        (home / "runs.csv").write_text("\n".join(["input_tokens,output_tokens,concurrency,ttft_ms,tpot_ms", *runs]))
        (home / "hpa.yaml").write_text(HPA)
        print(f"{options.races} races, with one writer refused in {race(home, options.races, rng)}", flush=True)
        for name in options.commands:
            unfinished = kill_and_retry(home, name, options.kills, rng)
            print(f"{name}: {options.kills} kills, {unfinished} before its last file", flush=True)
    print("Every file was whole, and every retry worked.")


if __name__ == "__main__":
    main()
