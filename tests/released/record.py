"""Store what the newest release writes, and what it answers for the files of every release.

Add its folder to `cases.RELEASES`, and run this once with that release installed: python -m tests.released.record
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import torch

from gpusim import cli
from gpusim.commands.config.messages import all_keys
from gpusim.settings.profile import profile_yaml, read_profile
from tests.released import cases


def run(*arguments):
    assert cli.main(list(arguments)) == 0, arguments


def store(name, kept):
    """Copy the files of a run that users rely on, with paths that hold in any folder."""
    config = Path(name, "config.yaml")
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    left_out = shutil.ignore_patterns("*.html", "*.csv", "events.*", ".lock")
    shutil.copytree(name, kept / name, ignore=left_out)


def write_run(name, kept):
    run(*cases.train_arguments(name), f"out={name}")
    if name in cases.EXPORTED:
        run("export", f"run={name}")
    if name in cases.WITH_ENV_STATE:
        env = cases.make_env(name)
        for _ in range(7):
            env.step(torch.ones(4))
        torch.save(env.state_dict(), f"{name}/env.pt")
    store(name, kept)


def answer_run(name):
    steps = json.loads(Path(name, "summary.json").read_text())["steps"]
    run("train", f"resume={name}", f"train.total_steps={2 * steps}", f"out=resumed/{name}")
    return {"fleet_sizes": cases.fleet_sizes(name), "resumed_weights": cases.weight_sums(f"resumed/{name}")}


def answer_command(name, kept):
    run(*cases.COMMANDS[name], *cases.COMMON, "out=command")
    summary = json.loads(Path("command", "summary.json").read_text())
    if name in cases.STORED_COMMANDS:
        store(shutil.copytree("command", name), kept)
    shutil.rmtree("command")
    return summary


def main(kept):
    cases.copy_stored(".")
    Path("profile.yaml").write_text(profile_yaml(read_profile("llama-8b").slowed(1.25), {"model": "a slower 8B"}))
    shutil.copy("profile.yaml", kept)
    for name in cases.NEWEST_RUNS:
        write_run(name, kept)
    answers = {
        "runs": {name: answer_run(name) for name in cases.RUNS},
        "summaries": {name: answer_command(name, kept) for name in cases.COMMANDS},
        "rewards_after_env_state": {name: cases.rewards_after_env_state(name) for name in cases.WITH_ENV_STATE},
        "episodes": {
            f"{preset} {sampler}": cases.episode_digest(preset, sampler)
            for preset in ("easy", "medium", "hard", "surge", "tide")
            for sampler in ("torch", "table")
        },
        "observations": {name: cases.observation_types(name) for name in ("easy", "tide", "inference", "llm", "batch")},
        "signatures": cases.signatures(),
        "commands": list(cli.COMMANDS),
        "config_keys": sorted(set(all_keys())),
    }
    (kept / "answers.json").write_text(json.dumps(answers, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(cases.RELEASES[-1])
