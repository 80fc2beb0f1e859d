"""The `gpusim` command. It parses and prints; `gpusim.commands` does the work."""

import sys
from collections.abc import Sequence

from gpusim.cli.terminal import print_error, terminal
from gpusim.common import __version__
from gpusim.common.errors import GpusimError

COMMANDS = {
    "train": ("Train an agent, and score it beside the rules.", "env=medium agent=dqn seed=0 out=runs/a"),
    "compare": (
        "Score rules, the optimum and saved runs on the same arrivals.",
        "env=medium 'policies=[static,optimal,runs/a]'",
    ),
    "tune": (
        "Find the cheapest autoscaler settings that meet an SLO.",
        "env=inference workload.path=load.csv slo.p95_wait_s=5 out=runs/c",
    ),
    "pull": (
        "Read a live fleet from a Prometheus, for check and tune.",
        """pull.url=http://prometheus:9090 'pull.selector={namespace="chat"}' pull.days=14 out=chat""",
    ),
    "check": (
        "Hold the simulation against a real fleet's history, and fit its settings.",
        "workload.path=load.csv current=hpa.yaml observed=fleet.csv",
    ),
    "calibrate": (
        "Fit an LLM serving profile to benchmarks of one replica.",
        "'benchmarks=sweeps/*.json' out=profile.yaml",
    ),
    "aggregate": ("Sum up a sweep's runs over their seeds.", "runs=runs/sweep"),
    "trace": ("Print what is read from a traffic file, as JSON.", "workload.path=load.csv"),
    "serve": (
        "Run a policy on a live fleet, and offer its replicas as a gauge.",
        """run=runs/a serve.prometheus=http://prometheus:9090 'serve.selector={namespace="chat"}' serve.port=9100""",
    ),
    "export": ("Write a run's policy as one ONNX file, or the manifests that serve a policy.", "run=runs/a"),
    "record": ("Record a policy's steps as a demonstration file.", "env=medium record.policy=optimal out=optimal.npz"),
    "doctor": ("Check that torch, the device and the compiler work.", "device=cuda"),
}
_OPTIONS = """\
options:
  --cfg job         print every setting with its value, and stop
  --config-dir DIR  also look in DIR for config files, and for the modules that they name
  --multirun, -m    run once for each combination of values, as in seed=0,1,2"""


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with terminal():
        try:
            return _run(command, rest)
        except (GpusimError, OSError) as error:
            return print_error(error)
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130


def _run(command: str, rest: list[str]) -> int:
    if command in ("-h", "--help", "--version") or (command in COMMANDS and {"-h", "--help"} & set(rest)):
        print(f"gpusim {__version__}" if command == "--version" else _help(command))
        return 0
    if command not in COMMANDS:
        raise GpusimError(f"there is no command '{command}'; choose from {', '.join(COMMANDS)}")
    from gpusim.cli.launch import launch  # Hydra is slow to import, and --help does not need it.

    return launch(command, rest)


def _help(command: str) -> str:
    if command in COMMANDS:
        purpose, example = COMMANDS[command]
        usage = f"usage: gpusim {command} [key=value ...]"
        return f"{usage}\n\n{purpose}\n\nexample:\n  gpusim {command} {example}\n\n{_OPTIONS}"
    listing = "\n".join(f"  {name:11}{purpose}" for name, (purpose, _) in COMMANDS.items())
    return (
        "usage: gpusim COMMAND [key=value ...]\n\nSimulate, tune and learn GPU-cluster autoscaling.\n\n"
        f"commands:\n{listing}\n\n`gpusim COMMAND --help` gives an example."
    )
