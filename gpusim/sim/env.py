"""The stateful face of the simulator."""

from typing import Any, NamedTuple

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from gpusim.errors import GpusimError
from gpusim.runtime import Runtime
from gpusim.runtime.memory import keep_freed_memory, require_memory
from gpusim.sim.observation import observe
from gpusim.sim.params import Model, Params
from gpusim.sim.source import Restart, Source
from gpusim.sim.state import State, initial_state, reset_where
from gpusim.sim.step import step
from gpusim.sim.supply import is_finite, whole_gpus
from gpusim.workloads.workload import Demand

LARGE_BATCH = 2**15


class _Carry(NamedTuple):
    state: State
    drawn: dict[str, Tensor]  # this episode's values of the parameters given as ranges
    saw_bad_input: Tensor  # float32 [num_envs], 0 or 1
    stream: Tensor | None  # of the table sampler


class ClusterEnv(VecEnv):
    """`num_envs` clusters stepped at once. A finished cluster resets inside the same step.

    No tensor that a method returns is ever changed afterwards. Build one with `gpusim.make_env`.
    """

    num_actions = 1
    device: torch.device
    max_episode_length: int

    def __init__(self, model: Model, num_envs: int, runtime: Runtime, seed: int = 0) -> None:
        size = model.params.working_bytes * num_envs
        require_memory(size, runtime.device, f"env.num_envs={num_envs}", "use fewer clusters")
        if runtime.device.type == "cpu" and num_envs > LARGE_BATCH:
            keep_freed_memory()
        self.model, self.num_envs, self.device = model, num_envs, runtime.device
        self.max_episode_length = model.longest_episode
        self.cfg = {"num_envs": num_envs, "seed": seed}
        self._runtime = runtime
        self._source = Source(model, num_envs, runtime.generator(seed, "env"), self.device)
        # Only the table is indexed in a classic step, and through a mask.
        self._advance = runtime.unit(self._transition, eager_s=3e-4 + 1e-10 * size, check_indices=model.table is None)
        self._carry = self._opened(torch.zeros(num_envs, device=self.device))

    def reset(self, seed: int | None = None, *, where: Tensor | None = None) -> TensorDict:
        """Start the episodes again: all, or those `where` a mask is true. A `seed` restarts the random stream too."""
        if seed is not None:
            self._source = Source(self.model, self.num_envs, self._runtime.generator(seed, "env"), self.device)
        old, new = self._carry, self._opened(self._carry.saw_bad_input)
        if where is not None:
            state, drawn = _restarted(self._per_cluster(where, "the mask's values") > 0, new.state, new.drawn, old)
            new = new._replace(state=state, drawn=drawn)
        self._carry = new
        return self.get_observations()

    def get_observations(self) -> TensorDict:
        return self._pack(observe(self._params(self._carry.drawn), self._carry.state))

    def step(
        self, actions: Tensor, arrivals: Tensor | None = None
    ) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """Add or release GPUs, and advance one step.

        Args:
            actions: [num_envs] or [num_envs, 1] GPUs to add. Floats are rounded. See `raise_if_bad_input` for NaN.
            arrivals: [num_envs] jobs that arrive in place of the draw.

        Returns:
            obs, reward [num_envs], done [num_envs], and extras: `final_obs` (before any reset), `time_outs`,
            `jobs_processed` and `total_reward` (the episode's so far).
        """
        actions, carry = self._per_cluster(actions, "actions"), self._carry
        if arrivals is None:
            demand = self._source.demand(carry.state, carry.drawn) if carry.stream is None else None
        else:
            arrivals = self._per_cluster(arrivals, "arrivals")
            valid = (arrivals >= 0) & (arrivals.double() < 2**31) & (arrivals % 1 == 0)
            carry = carry._replace(saw_bad_input=torch.where(valid, carry.saw_bad_input, 1.0))
            demand = Demand(torch.where(valid, arrivals, 0).int())
        self._carry, obs, reward, done, extras = self._advance(carry, actions, demand, self._source.restart())
        extras["final_obs"], extras["time_outs"] = self._pack(extras["final_obs"]), extras["time_outs"].view(torch.bool)
        return self._pack(obs), reward, done.view(torch.bool), extras

    def raise_if_bad_input(self) -> None:
        """A step cannot wait on the device, so it treats bad values as 0 and sets a flag. This reads and clears it."""
        if self._carry.saw_bad_input.any():
            self._carry = self._carry._replace(saw_bad_input=torch.zeros_like(self._carry.saw_bad_input))
            raise GpusimError(
                "the env was given a NaN or infinite action, or arrivals that are not a count, and used 0; "
                "check the policy, or lower agent.learning_rate"
            )

    @property
    def episode_length_buf(self) -> Tensor:
        return self._carry.state.time_step

    @episode_length_buf.setter
    def episode_length_buf(self, steps: Tensor) -> None:
        self._carry = self._carry._replace(state=self._carry.state._replace(time_step=steps.int()))

    def state_dict(self) -> dict[str, Any]:
        self.raise_if_bad_input()
        state, drawn, _, stream = self._carry
        return {"state": state._asdict(), "drawn": drawn, "stream": stream, "source": self._source.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = {name: value.to(self.device) for name, value in saved["state"].items() if value is not None}
        drawn = {name: value.to(self.device) for name, value in saved["drawn"].items()}
        stream = None if saved["stream"] is None else saved["stream"].to(self.device)
        self._carry = self._carry._replace(state=State(**state), drawn=drawn, stream=stream)
        self._source.load_state_dict(saved["source"])

    def _transition(
        self, carry: _Carry, actions: Tensor, demand: Demand | None, restart: Restart
    ) -> tuple[_Carry, dict[str, Tensor], Tensor, Tensor, dict[str, Any]]:
        params, stream = self._params(carry.drawn), carry.stream
        if demand is None:
            assert self.model.table is not None and stream is not None
            demand = Demand(self.model.table.draw(stream))
            stream = stream + torch.arange(2, device=self.device)
        final, outcome = step(params, carry.state, whole_gpus(actions, params), demand)
        state, drawn = _restarted(outcome.done, self._first_state(restart), restart.drawn, carry._replace(state=final))
        extras = {
            "final_obs": observe(params, final),
            "time_outs": _as_bytes(outcome.time_out),
            "jobs_processed": outcome.service.served,
            "total_reward": final.total_reward,
        }
        carry = _Carry(state, drawn, torch.where(is_finite(actions), carry.saw_bad_input, 1.0), stream)
        return carry, observe(self._params(drawn), state), outcome.reward.float(), _as_bytes(outcome.done), extras

    def _opened(self, saw_bad_input: Tensor) -> _Carry:
        restart = self._source.restart()
        return _Carry(self._first_state(restart), restart.drawn, saw_bad_input, self._source.new_stream())

    def _first_state(self, restart: Restart) -> State:
        return initial_state(self._params(restart.drawn), (self.num_envs,), self.device, restart.opening)

    def _params(self, drawn: dict[str, Any]) -> Params:
        return self.model.params._replace(**drawn) if drawn else self.model.params

    def _pack(self, obs: dict[Any, Any]) -> TensorDict:
        # The checked constructor would cost more than the whole compiled step of a few thousand clusters.
        return TensorDict._new_unsafe(obs, batch_size=torch.Size([self.num_envs]), device=self.device, nested=False)

    def _per_cluster(self, values: Any, name: str) -> Tensor:
        if not isinstance(values, Tensor) or values.device != self.device:
            values = torch.as_tensor(values, device=self.device)
        if values.shape not in ((self.num_envs,), (self.num_envs, 1)):
            n = self.num_envs
            raise GpusimError(f"{name} have shape {list(values.shape)}; pass one per cluster, as [{n}] or [{n}, 1]")
        if values.dtype not in (torch.int32, torch.int64, torch.float32, torch.float64):
            values = values.float()
        values = values.detach() if values.requires_grad else values
        return values[:, 0] if values.dim() == 2 else values


def _restarted(mask: Tensor, first: State, drawn: dict[str, Tensor], old: _Carry) -> tuple[State, dict[str, Tensor]]:
    mixed = {name: torch.where(mask, drawn[name], value) for name, value in old.drawn.items()}
    return reset_where(mask, first, old.state), mixed


def _as_bytes(mask: Tensor) -> Tensor:
    """Compiled CPU code stores bytes with vector instructions, and bools one by one."""
    return torch.where(mask, 1.0, 0.0).to(torch.uint8)
