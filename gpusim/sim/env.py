"""The env that users step: a batch of clusters with its state and its random stream."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.common.files import check_version
from gpusim.runtime import Runtime
from gpusim.runtime.memory import require_memory
from gpusim.runtime.trees import from_named_tensors, map_tensors, named_tensors, tree_where
from gpusim.settings.run import RunSettings
from gpusim.sim.critic import critic_features
from gpusim.sim.lateness import Lateness, Undecided, forgotten, record_of
from gpusim.sim.params import Params
from gpusim.sim.source import Draws, Restart, Source
from gpusim.sim.spec import EnvSpec
from gpusim.sim.state import State, initial_state, observe
from gpusim.sim.step import episode_ends, step, whole_gpus
from gpusim.sim.tensors import is_finite
from gpusim.storage.migrations import clusters_from_v2, env_from_v1
from gpusim.workloads.demand import Arrivals, Cursor, next_positions
from gpusim.workloads.poisson_table import Stream
from gpusim.workloads.regimes import RegimeDemand

STATE_VERSION = 3


class Episodes(NamedTuple):
    """The running episodes, which are all that a reset replaces."""

    state: State
    cursor: Cursor
    drawn: dict[str, Any]  # this episode's values, as in `Restart`


class _Carry(NamedTuple):
    episodes: Episodes
    saw_bad_input: Tensor  # bool [clusters]
    stream: Stream | None  # the table sampler's key and counter
    undecided: Undecided = ()  # `transition` neither takes nor gives these.


class _Constants(NamedTuple):
    listed: dict[str, Tensor]  # float64 [clusters] each parameter that is given as a list
    numbers: Tensor | None  # int32 [clusters] 0, 1, ... for the table sampler


class ClusterEnv(VecEnv):
    """`num_envs` clusters stepped at once. A finished cluster resets inside the same step.

    No tensor that a method returns is ever changed afterwards. Build one with `gpusim.make_env`.
    """

    num_actions = 1
    device: torch.device
    max_episode_length: int

    def __init__(
        self,
        spec: EnvSpec,
        num_envs: int,
        runtime: Runtime,
        seed: int = 0,
        settings: RunSettings | None = None,
        has_critic: bool = False,
        latency_limit: tuple[str, float] | None = None,
    ) -> None:
        """`has_critic` adds `obs["critic"]`. `latency_limit`, a latency and its seconds, adds `extras["cost"]`."""
        size = spec.model.working_bytes * num_envs
        require_memory(size, runtime.device, f"env.num_envs={num_envs}", "use fewer clusters")
        self.spec, self.num_envs, self.runtime, self.device = spec, num_envs, runtime, runtime.device
        self.settings = settings  # `make_policy` reads the settings that the env was made from.
        self.is_seeded = True  # It is false if the seed is only the default, which parallel workers would share.
        self.overrides: dict[str, Any] = {}  # The caller typed these keys, unlike those that come from a preset.
        self.has_critic, self.latency_limit = has_critic, latency_limit
        self._lateness = None if latency_limit is None else Lateness(spec, *latency_limit)
        self._batch_size = torch.Size([num_envs])
        self.max_episode_length = spec.longest_episode
        self.cfg = {"num_envs": num_envs, "seed": seed}
        self._source = Source(spec, num_envs, runtime.generator(seed, "env"))
        numbers = None if spec.table is None else torch.arange(num_envs, dtype=torch.int32, device=self.device)
        self._constants = _Constants(spec.listed, numbers)
        self.eager_step_s = 5e-4 + 2e-10 * size  # This estimate decides when compiling pays.
        self._advance = runtime.compile_fn(self.transition, eager_s=self.eager_step_s, is_pure=True)
        episodes = self._new_episodes(spec.listed, self._source.restart(), num_envs)
        self._carry = _Carry(
            episodes, torch.zeros(num_envs, dtype=torch.bool, device=self.device), self._source.new_stream()
        )

    def reset(self, seed: int | None = None, *, where: Tensor | None = None) -> TensorDict:
        """Start the episodes again: all, or those `where` a mask is true. A `seed` restarts the random stream too."""
        if seed is not None:
            self.is_seeded = True
            self._source = Source(self.spec, self.num_envs, self.runtime.generator(seed, "env"))
        episodes = self._new_episodes(self.spec.listed, self._source.restart(), self.num_envs)
        if where is not None:
            where = self.per_cluster(where, "the mask's values") > 0
            episodes = tree_where(where, episodes, self._carry.episodes)
        undecided = forgotten(self._carry.undecided, where)
        self._carry = _Carry(episodes, self._carry.saw_bad_input, self._source.new_stream(), undecided)
        return self.get_observations()

    def get_observations(self) -> TensorDict:
        return self.pack(self._observe(self.params, self.episodes.state, self.episodes.cursor))

    def step(
        self, actions: Tensor, arrivals: Tensor | None = None
    ) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """Add or release GPUs, and advance one step.

        Args:
            actions: [num_envs] or [num_envs, 1] GPUs to add. Floats are rounded. See `raise_if_bad_input` for NaN.
            arrivals: [num_envs] jobs that arrive in place of the draw.

        Returns:
            obs, reward [num_envs], done [num_envs], and extras: `final_obs` (before any reset), `time_outs`,
            `jobs_processed`, `total_reward` (the episode's so far), `log`, and under an SLO `cost`.
        """
        actions = self.per_cluster(actions, "actions")
        if arrivals is None:
            return self.step_with(actions, self.draw())
        arrivals, (_, cursor, drawn) = self.per_cluster(arrivals, "arrivals"), self._carry.episodes
        valid = (arrivals >= 0) & (arrivals.double() < 2**31) & (arrivals % 1 == 0)
        self._carry = self._carry._replace(saw_bad_input=self._carry.saw_bad_input | ~valid)
        given = self._source.replaced(cursor, drawn, torch.where(valid, arrivals, 0).int())
        return self.step_with(actions, Draws(*given, self._source.restart()))

    def draw(self) -> Draws:
        """Make the random draws of the next step, for `step_with`."""
        _, cursor, drawn = self._carry.episodes
        cursor, arrivals = self._source.next(cursor, drawn) if self._carry.stream is None else (cursor, None)
        return Draws(cursor, arrivals, self._source.restart())

    def step_with(
        self, actions: Tensor, draws: Draws, advance: Callable[..., Any] | None = None
    ) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """Do the rest of `step`, which a CUDA graph can capture. `actions` is a tensor [num_envs] on the device.

        `advance` stands in for `transition`, so that a wrapper can compile its own work into the same kernel.
        """
        advance, drawn, undecided = advance or self._advance, self._carry.episodes.drawn, self._carry.undecided
        carry = self._carry._replace(undecided=()) if undecided else self._carry
        self._carry, obs, reward, done, extras = advance(carry, actions, draws, self._constants)
        if self._lateness is not None:
            params = self.spec.params._replace(**self.spec.listed, **drawn)
            undecided, extras["cost"] = self._lateness.count(params, undecided, extras.pop("record"), done)
            self._carry = self._carry._replace(undecided=undecided)
        final = extras["final_obs"]
        extras["log"] = {  # The logger of rsl_rl takes the means, so that a step need not.
            "Cluster/queue_size": final["queue_size"],
            "Cluster/active_gpus": final["active_gpus"],
            "Cluster/jobs_processed": extras["jobs_processed"],
        }
        extras["final_obs"] = self.pack(final)
        return self.pack(obs), reward, done, extras

    def agent_setting(self, key: str, default: Any) -> Any:
        """Return the `agent.` setting if it was overridden. A preset's own agent must not change what others see."""
        is_typed = not {"agent", f"agent.{key}"}.isdisjoint(self.overrides)
        return getattr(self.settings.agent, key) if self.settings and is_typed else default

    def raise_if_bad_input(self) -> None:
        """Read and clear the flag that a step sets when it treats a bad value as 0, since it cannot wait to raise."""
        if self._carry.saw_bad_input.any():
            self._carry = self._carry._replace(saw_bad_input=torch.zeros_like(self._carry.saw_bad_input))
            raise GpusimError(
                "the env was given a NaN or infinite action, or arrivals that are not a count, and used 0; "
                "check the policy, or lower agent.learning_rate"
            )

    @property
    def episodes(self) -> Episodes:
        """Return the running episodes, which are a new object after every change."""
        return self._carry.episodes

    @property
    def params(self) -> Params:
        """Return the numbers of the running episodes."""
        return self.spec.params._replace(**self.spec.listed, **self.episodes.drawn)

    @property
    def snapshot(self) -> Any:
        """Return every tensor that a step replaces. Setting it puts the clusters back, but not the generator."""
        return self._carry

    @snapshot.setter
    def snapshot(self, carry: Any) -> None:
        self._carry = carry

    @property
    def episode_length_buf(self) -> Tensor:
        return self._carry.episodes.state.time_step

    @episode_length_buf.setter
    def episode_length_buf(self, steps: Tensor) -> None:
        """Run each cluster from a fresh start to this step, modulo its own horizon, as `init_at_random_ep_len` asks.

        Its queue, fleet, budget and place in the load then agree with its clock. It follows the agents' anchor, within
        what lets its budget last the episode. A cluster that is already at that step is left alone.
        """
        steps = self.per_cluster(steps, "episode lengths").long()
        obs = self.reset(where=steps != self.episode_length_buf)
        params, anchor = self.params, self.spec.model.view.anchor(self.spec.nominal)
        steps = steps % params.max_steps.long()
        for _ in range(int((steps - self.episode_length_buf).max())):
            before, is_behind = self.episodes, obs["time_step"] < steps
            affordable = obs["current_budget"] / (params.gpu_price * (params.max_steps - obs["time_step"]) + 1e-30)
            wanted = torch.minimum(anchor.locate(obs, 0.0)[0].ceil(), affordable.floor())
            self.step(wanted - obs["active_gpus"])
            undecided = forgotten(self._carry.undecided)  # The steps that are undone would stay among them.
            self._carry = self._carry._replace(
                episodes=tree_where(is_behind, self.episodes, before), undecided=undecided
            )
            obs = self.get_observations()

    def state_dict(self) -> dict[str, Any]:
        self.raise_if_bad_input()
        # A captured iteration of training overwrites these tensors.
        state, source = map_tensors(Tensor.clone, named_tensors(self._carry.episodes)), self._source.state_dict()
        stream = self._carry.stream and torch.stack(self._carry.stream)
        late = {} if self._lateness is None else {"undecided": [each.clone() for each in self._carry.undecided]}
        return {"version": STATE_VERSION, "state": state, "stream": stream, "source": source, **late}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        saved = saved if "version" in saved else env_from_v1(saved)
        check_version("the env's saved state", saved["version"], STATE_VERSION)
        own = named_tensors(self._carry.episodes)
        state = saved["state"] if saved["version"] >= 3 else clusters_from_v2(saved["state"], own)
        if any(name not in state or state[name].shape != each.shape for name, each in own.items()):
            raise GpusimError(
                "the saved state is of another env or number of clusters; make the env as it was made then"
            )
        episodes = from_named_tensors(state, self._carry.episodes)
        stream = None if saved["stream"] is None else Stream(*saved["stream"].to(self.device))
        undecided = () if self._lateness is None else self._lateness.restored(saved.get("undecided", ()))
        undecided = tuple(each.to(self.device) for each in undecided)
        self._carry = _Carry(episodes, self._carry.saw_bad_input, stream, undecided)
        self._source.load_state_dict(saved["source"])

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the compiled code, which cannot be pickled and is built again."""
        arguments = (self.spec, self.num_envs, self.runtime, self.cfg["seed"], self.settings)
        return {
            "arguments": (*arguments, self.has_critic, self.latency_limit),
            "state": self.state_dict(),
            "is_seeded": self.is_seeded,
            "overrides": self.overrides,
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        ClusterEnv.__init__(self, *saved["arguments"])
        self.load_state_dict(saved["state"])
        self.is_seeded, self.overrides = saved["is_seeded"], saved["overrides"]

    def transition(
        self, carry: _Carry, actions: Tensor, draws: Draws, constants: _Constants
    ) -> tuple[_Carry, dict[str, Tensor], Tensor, Tensor, dict[str, Any]]:
        """Do the pure part of a step, which is compiled."""
        (state, _, drawn), stream, (cursor, arrivals, restart) = carry.episodes, carry.stream, draws
        if arrivals is None:
            assert stream is not None and constants.numbers is not None
            cursor, arrivals = self._draw_from_table(stream, cursor, constants.numbers)
            stream = Stream(stream.key, stream.step + 1)
        model, params = self.spec.model, self.spec.params._replace(**constants.listed, **drawn)
        state, outcome = step(model, params, state, whole_gpus(model, actions), arrivals)
        done, time_out = episode_ends(model, params, state.time_step, state.budget)
        fresh = self._new_episodes(constants.listed, restart, len(done))
        episodes = tree_where(done, fresh, Episodes(state, cursor, drawn))
        extras: dict[str, Any] = {
            "final_obs": self._observe(params, state, cursor),
            "time_outs": time_out,
            "jobs_processed": outcome.served.jobs,
            "total_reward": state.total_reward,
        }
        if self._lateness is not None:
            extras["record"] = record_of(outcome.served, state.incoming_jobs, arrivals, self._lateness.has_tokens)
        carry = _Carry(episodes, carry.saw_bad_input | ~is_finite(actions), stream)
        obs = self._observe(params._replace(**episodes.drawn), episodes.state, episodes.cursor)
        return carry, obs, outcome.reward.float(), done, extras

    def _observe(self, params: Params, state: State, cursor: Cursor) -> dict[str, Tensor]:
        obs = observe(self.spec.model, params, state)
        if self.has_critic:
            obs["critic"] = critic_features(self.spec, params, state, cursor, obs["policy"])
        return obs

    def _draw_from_table(self, stream: Stream, cursor: Cursor, numbers: Tensor) -> tuple[Cursor, Arrivals]:
        table, timeline = self.spec.table, self.spec.timeline
        assert table is not None
        rate_index = numbers if "arrival_rate" in self.spec.lists else None
        if isinstance(demand := self.spec.demand, RegimeDemand):
            assert cursor.chain_state is not None
            following = demand.following(cursor.chain_state, stream.uniform(~numbers))  # No draw uses these counters.
            jobs = table.draw(stream, numbers, cursor.chain_state)
            return Cursor(chain_state=following), demand.arrivals(jobs, following)
        if timeline is not None:
            cursor, (rate_index,) = next_positions(cursor, 1, timeline.part("fit"))
        return cursor, Arrivals(table.draw(stream, numbers, rate_index))

    def _new_episodes(self, listed: dict[str, Tensor], restart: Restart, clusters: int) -> Episodes:
        params = self.spec.params._replace(**listed, **restart.drawn)
        state = initial_state(self.spec.model, params, (clusters,), restart.start)
        return Episodes(state, restart.cursor, restart.drawn)

    def pack(self, obs: dict[Any, Any]) -> TensorDict:
        # The checked constructor would cost more than the whole compiled step of a few thousand clusters.
        return TensorDict._new_unsafe(obs, batch_size=self._batch_size, device=self.device, nested=False)

    def per_cluster(self, values: Any, name: str) -> Tensor:
        """Return `values` as a checked tensor [num_envs] on the device."""
        if not isinstance(values, Tensor) or values.device != self.device:
            values = torch.as_tensor(values, device=self.device)
        if values.shape not in ((self.num_envs,), (self.num_envs, 1)):
            n = self.num_envs
            raise GpusimError(f"{name} have shape {list(values.shape)}; pass one per cluster, as [{n}] or [{n}, 1]")
        if values.dtype not in (torch.int32, torch.int64, torch.float32, torch.float64):
            values = values.float()
        values = values.detach() if values.requires_grad else values
        return values[:, 0] if values.dim() == 2 else values
