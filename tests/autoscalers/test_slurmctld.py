"""A real slurmctld starts on every written file, and keeps as many nodes on as gpusim bills."""

import dataclasses
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gpusim.autoscalers.reading import read_manifest
from gpusim.autoscalers.slurm.hostlists import expand
from gpusim.autoscalers.slurm.manifest import write_slurm_conf
from gpusim.settings.rules import SlurmSettings

TESTS = Path(__file__).parents[1]
CASES = {path.stem: path.read_text() for path in sorted((TESTS / "data" / "slurm").iterdir())}
del CASES["node_suspendtime"]  # Only Slurm 26.05 takes it.
CASES |= {
    "counts_by_entry": CASES["two_groups"] + "SuspendExcNodes=a[1-4],b[1-4]:2\n",
    "foreign_count": CASES["foreign_comma"].replace("cpu[1-2,4]", "cpu[1-4]:1"),
    "shared_entry": CASES["foreign_comma"].replace("cpu[1-2,4]", "cpu1,g[2,4]"),
    "own_partition": CASES["two_groups"] + "PartitionName=q Nodes=a[1-4] SuspendTime=INFINITE\n",
}
CRASHES = CASES["comma_range"] + "SuspendExcNodes=g[01-04,11-14]:5\n"
HEAD = CASES["two_groups"].partition("ResumeTimeout")[0]


def gpu_nodes_left_on(folder, text):
    """Count the GPU nodes left on. They start powered up, at loopback addresses, with idle times of a second."""
    if "GPUSIM_SLURM" not in os.environ:
        pytest.skip("GPUSIM_SLURM is not set to a folder that .ci/install_slurm filled")

    def on_loopback(line):
        return f"{line[0]} NodeAddr={','.join(f'127.0.{line.start() % 250}.{n}' for n in range(len(expand(line[1]))))}"

    text = re.sub(r"SuspendTime=\d+", "SuspendTime=1", text).replace("State=CLOUD", "State=UNKNOWN")
    text = re.sub(r"(?m)^NodeName=(\S+)", on_loopback, re.sub(r"(?m)^SuspendRate=.*", "", text))
    folder.mkdir()
    (folder / "slurm.conf").write_text(text)
    script = [sys.executable, TESTS / "slurmctld.py", os.environ["GPUSIM_SLURM"], folder / "slurm.conf"]
    run = subprocess.run(["unshare", "--net", "--uts", *script], capture_output=True, text=True)
    return sum(not name.startswith("cpu") for name in run.stdout.split()) if run.returncode == 0 else run.stderr


def test_written_files_keep_the_billed_nodes_on(tmp_path):
    rng, billed = random.Random(0), {}
    for name, text in (CASES | {"crashes": CRASHES}).items():
        (path := tmp_path / f"{name}.conf").write_text(text)
        manifest = read_manifest(str(path))
        billed[manifest.with_settings(None)] = manifest.rule.min_nodes
        changes = {"suspend_time": 60, "min_nodes": rng.randint(1, 7), "max_nodes": rng.randint(3, 8), "spare_nodes": 0}
        tuned = manifest.found.writable(dataclasses.replace(manifest.rule, **changes))
        billed[manifest.with_settings(tuned)] = tuned.min_nodes
    for spare in (0, 2):
        new = write_slurm_conf(SlurmSettings(min_nodes=3, max_nodes=12, spare_nodes=spare), 8)
        billed[f"{HEAD}{new}PartitionName=p Nodes=ALL\n"] = 3
    with ThreadPoolExecutor(len(billed)) as pool:
        crash = pool.submit(gpu_nodes_left_on, tmp_path / "crash", CRASHES)
        left_on = pool.map(gpu_nodes_left_on, (tmp_path / str(index) for index in range(len(billed))), billed)
        assert dict(zip(billed, left_on, strict=True)) == billed
    assert "slurmctld exited" in crash.result()
