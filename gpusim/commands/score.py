"""Score a policy from Python under the benchmark's protocol, beside the yardsticks."""

from gpusim.commands.inputs import read_inputs
from gpusim.commands.policies import beside_agent
from gpusim.commands.result import Result, in_run_folder
from gpusim.commands.services import plan_scoring
from gpusim.common.errors import GpusimError
from gpusim.policy import Policy
from gpusim.report.verdict import with_verdict
from gpusim.rl.policy import fitted_to
from gpusim.settings.run import RunSettings
from gpusim.storage.folder_lock import RunFolderLock
from gpusim.workloads.workload import OwnWorkload

NAME = "policy"
PROTOCOL_SEED = 1000


def score(policy: Policy, label: str, settings: RunSettings, workload: OwnWorkload = None) -> Result:
    if not callable(policy):
        raise GpusimError(
            f"a {type(policy).__name__} is no policy; pass a function from an observation to GPU deltas, "
            "such as an adapter's policy(model)"
        )
    if not isinstance(label, str) or not label.isprintable() or not label:
        raise GpusimError("label names the algorithm; give one line of text")
    if NAME in (settings.policies or ()):
        raise GpusimError(f"the scored policy is named {NAME}; rename the other one, or write a folder as ./{NAME}")

    def work(lock: RunFolderLock) -> Result:
        inputs = read_inputs(settings, workload)
        others = beside_agent(inputs)
        scoring = plan_scoring(inputs, others)
        lock.open(python_workload=inputs.problem.has_python_workload, filled=inputs.settings)
        summary, contents = scoring({NAME: fitted_to(policy, inputs.problem.spec)})
        return Result(with_verdict(summary | {"label": label}), contents)

    return in_run_folder(settings, "compare", False, work)
