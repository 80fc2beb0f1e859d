"""These signals come from the gauges that only an LLM engine has. Each is summed over the ready replicas."""

from collections.abc import Callable
from statistics import NormalDist

import torch
from torch import Tensor

from gpusim.sim.service import Observation, Service
from gpusim.sim.spec import EnvSpec

P95_SCORE = NormalDist().inv_cdf(0.95)
# Each replica has its own level of these signals, so their mean describes a fleet.
LEVELS = ("utilisation", "kv_usage", "ttft_p95", "tpot_p95")


def lognormal_quantile(count: Tensor, total: Tensor, squares: Tensor, score: Tensor | float) -> Tensor:
    """Return the quantile at z-score `score` of a lognormal with this count, sum and sum of squares, or 0 if empty."""
    count, total = count.clamp_min(1e-30), total.clamp_min(0)
    variance = (squares * count / (total * total + 1e-60) - 1).clamp(0, 1e6).float().log1p()
    return total / count * (score * variance.sqrt() - variance / 2).exp()


def _latency_signals(name: str) -> dict[str, Callable[[Observation], Tensor]]:
    def square(obs: Observation) -> Tensor:
        mean, deviation = obs[f"{name}_s"], obs[f"{name}_deviation_s"]
        return mean * mean + deviation * deviation

    def p95(obs: Observation) -> Tensor:
        mean = obs[f"{name}_s"]
        return lognormal_quantile(torch.ones_like(mean), mean, square(obs), P95_SCORE) * obs["ready_gpus"]

    return {
        f"{name}_p95": p95,
        f"{name}_sum": lambda obs: obs["completions_per_s"] * obs[f"{name}_s"],  # the rate of a histogram's sum
        f"{name}_squares": lambda obs: obs["completions_per_s"] * square(obs),
    }


TOKEN_SIGNALS: dict[str, Callable[[Observation], Tensor]] = {
    "kv_usage": lambda obs: obs["kv_usage"] * obs["ready_gpus"],
    "token_rate": lambda obs: obs["prompt_tokens_per_s"] + obs["output_tokens_per_s"],
    "prompt_token_rate": lambda obs: obs["prompt_tokens_per_s"],
    "output_token_rate": lambda obs: obs["output_tokens_per_s"],
    **_latency_signals("ttft"),
    **_latency_signals("tpot"),
}


def has_token_signals(service: Service | type[Service]) -> bool:
    """Return whether the service measures what these signals are computed from."""
    return "kv_usage" in service.measurements


def steady_token_signals(spec: EnvSpec, offered: float, ready: int) -> dict[str, float]:
    """Return the token signals with `offered` requests in the system. A service without tokens has none."""
    if not (gauges := spec.model.service.steady_gauges(spec.nominal, offered / max(ready, 1))):
        return {}
    obs = {name: value * (ready if name.endswith("_per_s") else 1) for name, value in gauges.items()}
    obs["ready_gpus"] = torch.tensor(ready)
    signals = {name: float(signal(obs)) for name, signal in TOKEN_SIGNALS.items()}
    return signals | {"completion_rate": float(obs["completions_per_s"])}
