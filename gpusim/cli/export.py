"""`gpusim export`"""

from pathlib import Path

from gpusim import config
from gpusim.cli.folders import stored_settings
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.export import export_onnx, input_names
from gpusim.files import load_checkpoint
from gpusim.policy.learned import load_policy
from gpusim.settings.run import RunSettings


def run(settings: RunSettings) -> None:
    if settings.run is None:
        raise GpusimError("there is nothing to export; add run=FOLDER, which `gpusim train` wrote")
    path = Path(settings.out or Path(settings.run, "policy.onnx")).expanduser()
    if path.exists():
        raise GpusimError(f"{path} already exists; choose another out=")
    policy = load_policy(settings.run)
    model = Problem.of(config.validate(stored_settings(settings.run, settings) | {"device": "cpu"}), quiet=True).model
    model.workload.require_unchanged(load_checkpoint(settings.run)["load"])
    path.parent.mkdir(parents=True, exist_ok=True)
    export_onnx(policy, model, path)
    print(f"Wrote {path}, with the inputs {', '.join(input_names(policy, model.params))}")
