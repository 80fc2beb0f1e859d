"""These signals come from the gauges that only an LLM engine has. Each is summed over the ready replicas."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpusim.autoscalers.histograms import VLLM_TPOT, VLLM_TTFT, Histogram, quantile
from gpusim.sim.service import Observation, Service
from gpusim.sim.spec import EnvSpec

# Each replica has its own level of these signals, so their mean describes a fleet.
LEVELS = ("utilisation", "gpu_busy", "queue_time", "kv_usage", "ttft_p95", "tpot_p95")


def _latency_signals(histogram: Histogram) -> dict[str, Callable[[Observation], Tensor]]:
    name = histogram.latency.lower()

    def square(obs: Observation) -> Tensor:
        mean, deviation = obs[f"{name}_s"], obs[f"{name}_deviation_s"]
        return mean * mean + deviation * deviation

    def p95(obs: Observation) -> Tensor:
        mean = obs[f"{name}_s"]
        return quantile(histogram, 0.95, mean.sign(), mean, square(obs)) * obs["ready_gpus"]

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
    **_latency_signals(VLLM_TTFT),
    **_latency_signals(VLLM_TPOT),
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
