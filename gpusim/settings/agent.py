"""The `agent` and `buffer` groups. Schedules are fractions of the run, so that they fit a run of any length."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from gpusim.settings.fields import Count, NonNegative, Plugin, Positive, Share, Whole, settings

Encoder = Literal["mlp", "cnn"]


@settings
class BufferSettings:
    capacity: Count = 512  # time steps, each of env.num_envs transitions
    plugin: Plugin | None = None  # `_target_`, a subclass of ReplayBuffer, and its own arguments


@settings
class LearnerSettings:
    hidden: tuple[Count, ...] = (64, 64)
    reach: Positive = 1.0  # how far an action can move the fleet from its anchor
    anchor: bool = True  # false: an action is the size of the fleet itself
    shaping: bool = True  # false: learn from the env's own reward
    discount: Share | None = None  # unset: by the env
    learning_rate: Positive = 2e-3
    final_learning_rate_share: Share = 0.02


@settings
class OffPolicySettings(LearnerSettings):
    encoder: Encoder = "mlp"  # cnn: also read the recent history of the load
    batch_size: Count = 512
    updates_per_step: Count = 4
    n_steps: Count = 1
    target_rate: Share = 0.05
    random_share: Share = 0.002  # of the run, spent on uniform actions before learning starts
    warm_start_updates: Whole = 500  # on the demonstrations, if there are any


@settings
class DQNSettings(OffPolicySettings):
    name: Literal["dqn"] = "dqn"
    reach: Positive = 1.5  # more choices cost a discrete agent no precision
    initial_epsilon: Share = 0.3
    final_epsilon: Share = 0.05


@settings
class TD3Settings(OffPolicySettings):
    name: Literal["td3"] = "td3"
    stddev: NonNegative = 0.4
    final_scale: NonNegative = 0.25
    scale_schedule: tuple[tuple[Share, NonNegative], ...] | None = None  # (share of the run, scale) points
    target_noise: NonNegative = 0.03
    policy_delay: Count = 2


@settings
class SACSettings(OffPolicySettings):
    name: Literal["sac"] = "sac"
    initial_temperature: Positive = 0.05
    initial_entropy: float = 0.0
    final_entropy: float = -1.5


@settings
class PPOSettings(LearnerSettings):
    name: Literal["ppo"] = "ppo"
    rollout_steps: Count = 16
    epochs: Count = 4
    minibatches: Count = 4
    gae_lambda: Share = 0.8
    clip: Positive = 0.2
    entropy_bonus: NonNegative = 0.005
    initial_stddev: Positive = 0.4


@settings
class PGSettings(LearnerSettings):
    name: Literal["pg"] = "pg"
    learning_rate: Positive = 5e-3
    gae_lambda: Share = 0.5
    initial_stddev: Positive = 0.2


@settings
class BPTTSettings(LearnerSettings):
    name: Literal["bptt"] = "bptt"
    hidden: tuple[Count, ...] = (32, 32)
    learning_rate: Positive = 1e-2
    window: Count = 4  # cold starts of decisions that one gradient step learns from
    tail: Count = 3  # cold starts simulated beyond those, in which they pay off
    load_spread: Positive = 4.0  # training fleets get from 1/this to this times the load


@settings
class MBMPOSettings(LearnerSettings):
    name: Literal["mbmpo"] = "mbmpo"
    hidden: tuple[Count, ...] = (32, 32)
    learning_rate: Positive = 1e-3  # of the outer step
    final_learning_rate_share: Share = 0.1
    random_share: Share = 0.1  # of the run, in which the real env gets uniform actions
    models: Count = 5
    model_hidden: tuple[Count, ...] = (64, 64)
    tasks: Count = 10
    episodes_per_task: Count = 20
    inner_learning_rate: NonNegative = 1e-3
    outer_steps: Count = 8
    repeats: Count = 10  # rounds of imagined episodes for each batch of real ones
    clip: Positive = 0.5
    gae_lambda: Share = 0.5
    initial_stddev: Positive = 0.2

    def __post_init__(self) -> None:
        if self.tasks % self.models:
            raise ValueError("every model needs as many tasks; make agent.tasks a multiple of agent.models")


@settings
class BCSettings(LearnerSettings):
    name: Literal["bc"] = "bc"
    reach: Positive = 1.5
    batch_size: Count = 512


@settings
class OwnAgentSettings(OffPolicySettings):
    """A user's class. It is given these, and the keys of `plugin` as its own arguments."""

    name: str
    plugin: Plugin
    encoder: Literal["mlp"] = "mlp"


def _tag(agent: Any) -> Any:
    keys = agent if isinstance(agent, dict) else getattr(agent, "__dict__", {})
    return "own" if "plugin" in keys else keys.get("name")


AGENTS = (DQNSettings, TD3Settings, SACSettings, PPOSettings, PGSettings, MBMPOSettings, BPTTSettings, BCSettings)
_UNKNOWN = "choose one of gpusim's with agent=, or name a class of your own with agent._target_"
AgentSettings = Annotated[
    Annotated[DQNSettings, Tag("dqn")]
    | Annotated[TD3Settings, Tag("td3")]
    | Annotated[SACSettings, Tag("sac")]
    | Annotated[PPOSettings, Tag("ppo")]
    | Annotated[PGSettings, Tag("pg")]
    | Annotated[MBMPOSettings, Tag("mbmpo")]
    | Annotated[BPTTSettings, Tag("bptt")]
    | Annotated[BCSettings, Tag("bc")]
    | Annotated[OwnAgentSettings, Tag("own")],
    Discriminator(_tag, custom_error_type="unknown_agent", custom_error_message=_UNKNOWN),
]
