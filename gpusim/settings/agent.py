"""The `agent` and `buffer` groups. Schedules are fractions of the run, so that they fit a run of any length."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from gpusim.settings.fields import Count, NonNegative, Plugin, Positive, Share, Whole, settings

Encoder = Literal["mlp", "cnn", "gru"]


@settings
class BufferSettings:
    capacity: Count = 512  #: Time steps that the buffer holds. Each has `env.num_envs` transitions.
    #: Your own subclass of `ReplayBuffer` and its arguments. Set it with `buffer._target_`.
    plugin: Plugin | None = None


@settings
class LearnerSettings:
    hidden: tuple[Count, ...] = (64, 64)  #: Widths of the hidden layers.
    reach: Positive = 1.0  #: Factor on how far an action can move the fleet from its anchor.
    anchor: bool = True  #: Whether an action is an offset from the anchor. If not, it is the fleet's size.
    shaping: bool = True  #: Whether the agent learns from the shaped reward. If not, it gets the env's own.
    #: Discount factor. If unset, the horizon is 20 steps plus two cold starts. `bptt` and `bc` use none.
    discount: Share | None = None
    learning_rate: Positive = 2e-3  #: Learning rate at the start. It falls linearly over the run.
    final_learning_rate_share: Share = 0.02  #: Final learning rate, as a share of the first.


@settings
class EncoderSettings(LearnerSettings):
    #: Encoder of the features. `cnn` also reads the recent history of the load, and `gru` is recurrent.
    encoder: Encoder = "mlp"
    gru_width: Count = 16  #: Size of the GRU's state.
    gru_updates: Count = 1200  #: Updates of the GRU in a run. It gets at most one for each step of all clusters.
    gru_learning_rate: Positive = 3e-2  #: Learning rate of the GRU at the start. It falls over its updates.


@settings
class OffPolicySettings(EncoderSettings):
    batch_size: Count = 512  #: Transitions in one update.
    updates_per_step: Count = 4  #: Updates after each step of all clusters.
    n_steps: Count = 1  #: Steps in an n-step return.
    target_rate: Share = 0.05  #: Share of the way to the online networks that the targets move in an update.
    random_share: Share = 0.002  #: Share of the run that is spent on uniform actions before learning starts.
    warm_start_updates: Whole = 500  #: Updates on `train.demonstrations` before the run starts.
    offline: bool = False  #: Whether the agent learns from `train.demonstrations` alone, and never steps the env.
    #: Weight of the cloning step that follows each offline update, and keeps the policy near the data.
    cloning_weight: NonNegative = 8.0


@settings
class DQNSettings(OffPolicySettings):
    name: Literal["dqn"] = "dqn"  #: Name of the agent. `agent=` sets it.
    reach: Positive = 1.5  # A wider range costs a discrete agent no precision, since it gets more choices.
    #: Chance of a random action at the start of the run: in each cold start, or each step if there is none.
    initial_epsilon: Share = 0.3
    final_epsilon: Share = 0.05  #: Chance of a random action at the end of the run.
    cloning_weight: NonNegative = 1.0  # A cross-entropy has larger gradients than the others' squared error.


@settings
class TD3Settings(OffPolicySettings):
    name: Literal["td3"] = "td3"  #: Name of the agent. `agent=` sets it.
    privileged_critic: bool = False  #: Whether the critic also sees `obs["critic"]`, which the actor never does.
    stddev: NonNegative = 0.4  #: Standard deviation of the exploration noise, before it is scaled.
    final_scale: NonNegative = 0.25  #: Scale of the exploration noise at the end of the run.
    #: Points `[share of the run, scale]` that replace the linear fall of the noise's scale.
    scale_schedule: tuple[tuple[Share, NonNegative], ...] | None = None
    target_noise: NonNegative = 0.03  #: Standard deviation of the noise that smooths the target policy.
    policy_delay: Count = 2  #: Updates of the critics for each update of the actor.


@settings
class SACSettings(OffPolicySettings):
    name: Literal["sac"] = "sac"  #: Name of the agent. `agent=` sets it.
    privileged_critic: bool = False  #: Whether the critic also sees `obs["critic"]`, which the actor never does.
    initial_temperature: Positive = 0.05  #: Temperature at the start. It then tracks the target entropy.
    initial_entropy: float = 0.0  #: Target entropy at the start of the run.
    final_entropy: float = -1.5  #: Target entropy at the end of the run.


@settings
class PPOSettings(EncoderSettings):
    name: Literal["ppo"] = "ppo"  #: Name of the agent. `agent=` sets it.
    encoder: Literal["mlp", "gru"] = "mlp"  #: Encoder of the features. `gru` is recurrent.
    privileged_critic: bool = False  #: Whether the critic also sees `obs["critic"]`, which the actor never does.
    rollout_steps: Count = 16  #: Steps that each cluster takes between updates.
    epochs: Count = 4  #: Passes over each rollout.
    minibatches: Count = 4  #: Minibatches in each pass over a rollout.
    gae_lambda: Share = 0.8  #: Lambda of generalised advantage estimation (GAE).
    clip: Positive = 0.2  #: Clipping range of the probability ratio in PPO's loss.
    entropy_bonus: NonNegative = 0.005  #: Weight of the policy's entropy in the loss.
    initial_stddev: Positive = 0.4  #: Standard deviation of the Gaussian policy at the start.


@settings
class PGSettings(LearnerSettings):
    name: Literal["pg"] = "pg"  #: Name of the agent. `agent=` sets it.
    learning_rate: Positive = 5e-3
    gae_lambda: Share = 0.5  #: Lambda of generalised advantage estimation (GAE).
    initial_stddev: Positive = 0.2  #: Standard deviation of the Gaussian policy at the start.


@settings
class BPTTSettings(LearnerSettings):
    name: Literal["bptt"] = "bptt"  #: Name of the agent. `agent=` sets it.
    hidden: tuple[Count, ...] = (32, 32)
    learning_rate: Positive = 1e-2
    window: Count = 4  #: Length of the decisions that one update learns from, in cold starts.
    tail: Count = 3  #: Time simulated after `agent.window`, in cold starts, so that its decisions can pay off.
    load_spread: Positive = 4.0  #: Training fleets get from 1/this to this times the load. A request log is not scaled.
    #: Whether, with an SLO, the agent learns the cheapest policy that meets it. If not, it maximises the return.
    constrained: bool = True


@settings
class MBMPOSettings(LearnerSettings):
    name: Literal["mbmpo"] = "mbmpo"  #: Name of the agent. `agent=` sets it.
    hidden: tuple[Count, ...] = (32, 32)
    learning_rate: Positive = 1e-3  #: Learning rate of the outer step, at the start of the run.
    final_learning_rate_share: Share = 0.1
    random_share: Share = 0.1  #: Share of the run in which the real env gets uniform actions.
    models: Count = 5  #: Dynamics models in the ensemble.
    model_hidden: tuple[Count, ...] = (64, 64)  #: Widths of each dynamics model's hidden layers.
    tasks: Count = 10  #: Tasks in one imagined batch. It must be a multiple of `agent.models`.
    episodes_per_task: Count = 20  #: Imagined episodes for each task.
    inner_learning_rate: NonNegative = 1e-3  #: Size of the policy-gradient step that adapts the policy to a task.
    outer_steps: Count = 8  #: Adam steps in one meta-update.
    repeats: Count = 10  #: Meta-updates, each on new imagined episodes, for each batch of real episodes.
    clip: Positive = 0.5  #: Clipping range of the probability ratio in PPO's loss.
    gae_lambda: Share = 0.5  #: Lambda of generalised advantage estimation (GAE).
    initial_stddev: Positive = 0.2  #: Standard deviation of the Gaussian policy at the start.

    def __post_init__(self) -> None:
        if self.tasks % self.models:
            raise ValueError("every model needs as many tasks; make agent.tasks a multiple of agent.models")


@settings
class BCSettings(LearnerSettings):
    name: Literal["bc"] = "bc"  #: Name of the agent. `agent=` sets it.
    reach: Positive = 1.5
    batch_size: Count = 512  #: Transitions in one update.


@settings
class OwnAgentSettings(OffPolicySettings):
    """A user's class is given these settings, and the keys of `plugin` as its own arguments."""

    name: str  #: Name of your own agent in tables. `agent._target_` sets it to the class's name.
    plugin: Plugin  #: Your own agent's class and its arguments. Set it with `agent._target_`.
    encoder: Literal["mlp"] = "mlp"  #: Encoder of the features. Your own agent cannot use the CNN or the GRU.


def has_privileged_critic(agent: LearnerSettings) -> bool:
    return getattr(agent, "privileged_critic", False)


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
