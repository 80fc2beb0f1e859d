"""Store what a release writes and answers. Run it once, with that release installed, and never again for it:

python -m tests.released.record tests/data/release-VERSION
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from gpusim import cli
from gpusim.config.messages import all_keys
from tests.released import cases


def run(*arguments):
    assert cli.main(list(arguments)) == 0, arguments


def write_loads():
    rates = "".join(f"{300 * index},{100 + 60 * np.sin(index / 2):.1f}\n" for index in range(24))
    Path("rates.csv").write_text("time_s,rps\n" + rates)
    times = np.random.default_rng(0).exponential(0.5, 300).cumsum()
    np.savetxt("requests.csv", times, "%.2f", header="time_s", comments="")


def record_run(name, scratch):
    run(*cases.train_arguments(name), f"out={name}")
    if name in cases.EXPORTED:
        run("export", f"run={name}")
    for path in (Path(name, "report.html"), *Path(name).glob("events.*")):
        path.unlink()
    config = Path(name, "config.yaml")
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    steps = json.loads(Path(name, "summary.json").read_text())["steps"]
    run("train", f"resume={name}", f"train.total_steps={2 * steps}", f"out={scratch / name}")
    return {"fleet_sizes": cases.fleet_sizes(name), "resumed_weights": cases.weight_sums(scratch / name)}


def record_command(name, scratch):
    run(*cases.COMMANDS[name], *cases.COMMON, f"out={scratch / 'command'}")
    summary = json.loads((scratch / "command" / "summary.json").read_text())
    shutil.rmtree(scratch / "command")
    return summary


def record_env_state(name):
    env = cases.make_env(name)
    for _ in range(7):
        env.step(torch.ones(4))
    torch.save(env.state_dict(), f"{name}/env.pt")
    return [env.step(-torch.ones(4))[1].tolist() for _ in range(30)]


def main(folder):
    folder.mkdir(parents=True)
    os.chdir(folder)
    write_loads()
    run("record", "env=medium", "env.num_envs=4", "record.steps=8", "out=optimal.npz")
    with tempfile.TemporaryDirectory() as scratch:
        answers = {
            "runs": {name: record_run(name, Path(scratch)) for name in cases.RUNS},
            "summaries": {name: record_command(name, Path(scratch)) for name in cases.COMMANDS},
            "rewards_after_env_state": {name: record_env_state(name) for name in ("dqn", "sac", "bptt")},
            "episodes": {
                f"{preset} {sampler}": cases.episode_digest(preset, sampler)
                for preset in ("easy", "medium", "hard")
                for sampler in ("torch", "table")
            },
            "observations": {name: cases.observation_types(name) for name in ("easy", "inference", "batch")},
            "signatures": cases.signatures(),
            "commands": list(cli.COMMANDS),
            "config_keys": sorted(set(all_keys())),
        }
    Path("answers.json").write_text(json.dumps(answers, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
