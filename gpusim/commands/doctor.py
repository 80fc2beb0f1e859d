"""Check that torch, the device and the compiler work."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import nn

from gpusim.common import __version__
from gpusim.common.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.rl.agents.dqn import DQN
from gpusim.rl.agents.learner import seeded_weights
from gpusim.rl.cnn import HistoryCNN
from gpusim.rl.history import VIEW_SHAPE
from gpusim.rl.networks import Adam, mlp
from gpusim.runtime import Runtime, resolve_device
from gpusim.runtime.compiling import missing_compiler
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import Range
from gpusim.settings.run import RunSettings

REINSTALL = "reinstall torch for this machine's driver, or use device=cpu"
Finding = tuple[bool, str]  # whether the check passed, and what was measured


class Line(NamedTuple):
    verdict: Literal["PASS", "FAIL", "SKIP"]
    name: str
    text: str


def describe_machine() -> list[str]:
    lines = [f"gpusim {__version__}, torch {torch.__version__}, CUDA {torch.version.cuda or 'not built in'}"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        lines.append(f"cuda:{index} is {gpu.name}, with {gpu.total_memory / 2**30:.1f} GiB")
    return lines


def run_checks(settings: RunSettings) -> Iterator[Line]:
    try:
        device = resolve_device(settings.device)
    except GpusimError as error:
        if not re.fullmatch(r"cuda(:\d+)?", settings.device):
            raise
        yield Line("FAIL", "GPU", str(error))
        yield from (Line("SKIP", name, "there is no device to run on; mend the line above") for name in CHECKS)
        return
    if device.type == "cuda":
        yield Line("PASS", "GPU", f"the checks run on {device}")
    else:
        remedy = "use device=cuda" if torch.cuda.is_available() else "for one, install its driver and torch for CUDA"
        yield Line("SKIP", "GPU", f"none is in use, so the checks run on the CPU; {remedy}")

    for name, (check, remedy) in CHECKS.items():
        if check in (compiler, compiled_step) and not settings.compile:
            yield Line("SKIP", name, "compile=false; remove it")
        elif check is compiler and (why := missing_compiler(device)):
            yield Line("SKIP", name, why)
        else:
            try:
                passed, measured = check(device)
            except Exception as error:  # A broken installation can raise anything.
                passed, measured = False, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            yield Line("PASS", name, measured) if passed else Line("FAIL", name, f"{measured}; {remedy}")


def matrix_product(device: torch.device) -> Finding:
    left, right = _normal("cpu", 2, 256, 256)
    error = float((torch.matmul(left.to(device), right.to(device)).cpu() - left.double() @ right.double()).abs().max())
    return error < 0.1, f"off by at most {error:.1e} from the CPU's in float64"  # This allows for TF32.


def learning(device: torch.device) -> Finding:
    with seeded_weights(0):
        network = mlp(4, 1, [32]).to(device)
    inputs, optimiser, losses = _normal(device, 256, 4), Adam(network.parameters(), 1e-2), []
    for _ in range(100):
        loss = (network(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean()
        optimiser.minimise(loss)
        losses.append(loss.detach())
    fall = 1 - float(losses[-1] / losses[0])
    return fall > 0.1, f"a small network's loss fell by {fall:.0%} in 100 steps"


def dqn(device: torch.device) -> Finding:
    agent, states = DQN(4, 3, capacity=64, device=device), _normal(device, 64, 4)
    before = nn.utils.parameters_to_vector(agent.agent.actor.parameters()).detach()
    agent.remember(states, agent.act(states), states[:, 0], states.roll(1, 0), states[:, 1] > 1)
    loss = agent.replay()
    change = float((nn.utils.parameters_to_vector(agent.agent.actor.parameters()).detach() - before).abs().max())
    return math.isfinite(loss) and change > 0, f"replay gave a loss of {loss:.3g} and moved a weight by {change:.1e}"


def cnn(device: torch.device) -> Finding:
    with seeded_weights(0):
        network = HistoryCNN(3, 5, [16]).to(device)
    reading = network.read(_normal(device, 8, *VIEW_SHAPE), _normal(device, 8, 3))
    gradients = torch.autograd.grad([each.square().sum() for each in reading], list(network.parameters()))
    good = sum(bool(each.isfinite().all() & each.any()) for each in gradients)
    return good == len(gradients), f"{good} of {len(gradients)} weight tensors got a finite gradient other than 0"


def arrivals(device: torch.device) -> Finding:
    """Check Poisson draws to five standard errors, where CUDA is most in doubt: a call a step, at rates of 30 to 50."""
    idle = torch.zeros(1024, device=device)
    clusters = EnvSettings(num_envs=len(idle), max_steps=50.0, job_arrival_rate=Range(30, 50))
    env = Problem.of(RunSettings(device=str(device), compile=False, env=clusters)).make_env()
    steps = [env.step(idle)[3]["final_obs"] for _ in range(300)]
    scores = torch.stack([(obs["incoming_jobs"] - obs["expected_jobs"]) / obs["expected_jobs"].sqrt() for obs in steps])
    mean, variance, lag = float(scores.mean()), float(scores.var()), float((scores[1:] * scores[:-1]).mean())
    passed = all(abs(error) < 5 / math.sqrt(scores.numel()) for error in (mean, (variance - 1) / math.sqrt(2), lag))
    return passed, f"standardised, they have mean {mean:+.4f}, variance {variance:.4f} and lag-1 correlation {lag:+.4f}"


def compiler(device: torch.device) -> Finding:
    def function(values: torch.Tensor) -> torch.Tensor:
        return (values.sin() * 2).clamp_min(0)

    compiled = Runtime(device, compile=True).compile_fn(function)
    # It takes several calls for a CUDA graph to be captured and launched.
    error = max(float((compiled(row) - function(row)).abs().max()) for row in _normal(device, 6, 64))
    return error < 1e-4, f"compiled code is off by at most {error:.1e} from eager"


def compiled_step(device: torch.device) -> Finding:
    clusters = EnvSettings(num_envs=100, sampler="table", max_steps=5.0, initial_budget=40.0, job_arrival_rate=5.0)
    settings = (RunSettings(device=str(device), compile=mode, env=clusters) for mode in (False, True))
    envs, wrong = [Problem.of(each).make_env() for each in settings], 0
    for actions in _normal(device, 12, 100) * 3:
        eager, compiled = (env.step(actions)[1] for env in envs)
        wrong += int(((eager - compiled).abs() > 1e-4).sum())
    return wrong == 0, f"{wrong} of 1,200 rewards differ from the eager step's"


CHECKS: dict[str, tuple[Callable[[torch.device], Finding], str]] = {
    "matrix product": (matrix_product, REINSTALL),
    "learning": (learning, REINSTALL),
    "DQN": (dqn, REINSTALL),
    "history CNN": (cnn, REINSTALL),
    "arrivals": (arrivals, REINSTALL),
    "torch.compile": (compiler, "check the C++ compiler, and Triton on CUDA, or use compile=false"),
    "compiled step": (compiled_step, "reinstall llvmlite, or on CUDA torch, or use compile=false"),
}


def _normal(device: torch.device | str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)
