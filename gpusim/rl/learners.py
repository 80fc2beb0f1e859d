"""Build the learner that the settings name."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from gpusim.common.errors import GpusimError, log
from gpusim.common.plugins import construct
from gpusim.evaluation.problem import Problem
from gpusim.rl.agents.bc import BCLearner
from gpusim.rl.agents.bptt import BPTTLearner
from gpusim.rl.agents.constraint import Constraint
from gpusim.rl.agents.demonstrations import Demonstrations
from gpusim.rl.agents.dqn import DQNAgent
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import Learner, seeded_weights
from gpusim.rl.agents.mbmpo.learner import MBMPOLearner
from gpusim.rl.agents.off_policy import OffPolicyAgent
from gpusim.rl.agents.offline import OfflineLearner
from gpusim.rl.agents.pg import PGLearner
from gpusim.rl.agents.ppo import PPOLearner
from gpusim.rl.agents.recurrent import RecurrentLearner
from gpusim.rl.agents.replay_learner import ReplayLearner
from gpusim.rl.agents.sac import SACAgent
from gpusim.rl.agents.td3 import TD3Agent
from gpusim.rl.own_agent import OwnLearner
from gpusim.settings.agent import (
    BCSettings,
    BPTTSettings,
    BufferSettings,
    DQNSettings,
    EncoderSettings,
    MBMPOSettings,
    OffPolicySettings,
    OwnAgentSettings,
    PGSettings,
    PPOSettings,
    SACSettings,
    TD3Settings,
    has_privileged_critic,
)
from gpusim.settings.run import RunSettings, TrainSettings

FEW_UPDATES = 100


def build_learner(task: AgentEnv, settings: RunSettings, resuming: bool = False) -> Learner:
    _check(task, settings)
    plugin = getattr(settings.agent, "plugin", None) or settings.buffer.plugin
    if plugin and not plugin["_target_"].startswith("gpusim."):
        return OwnLearner(task, plugin["_target_"], partial(_with_encoder, task, settings, resuming))
    return _with_encoder(task, settings, resuming)


def _with_encoder(task: AgentEnv, settings: RunSettings, resuming: bool) -> Learner:
    if isinstance(settings.agent, EncoderSettings) and settings.agent.encoder == "gru":
        return RecurrentLearner(task.env, settings.agent, partial(_build, settings=settings, resuming=resuming))
    return _build(task, settings, resuming)


def _check(task: AgentEnv, settings: RunSettings) -> None:
    agent, path = settings.agent, settings.train.demonstrations
    is_privileged = has_privileged_critic(agent)
    plain = " agent.privileged_critic=false" * is_privileged
    if path is not None and not isinstance(agent, OffPolicySettings | BCSettings):
        raise GpusimError(f"agent={agent.name} cannot use demonstrations; choose dqn, td3, sac or bc")
    if path is not None and isinstance(agent, OffPolicySettings) and agent.encoder != "mlp":
        raise GpusimError(f"agent.encoder={agent.encoder} cannot use demonstrations; set agent.encoder=mlp{plain}")
    if path is not None and is_privileged:
        raise GpusimError("demonstrations lack the critic's features; set agent.privileged_critic=false")
    if is_privileged and not task.num_privileged:
        raise GpusimError("this env shows a critic no more than a policy; set agent.privileged_critic=false")
    if path is None and isinstance(agent, OffPolicySettings) and agent.offline:
        raise GpusimError("agent.offline learns from a file; add train.demonstrations=FILE (see `gpusim record`)")
    if settings.buffer.plugin is not None and not isinstance(agent, OffPolicySettings):
        raise GpusimError(f"agent={agent.name} replays nothing; remove the buffer, or choose dqn, td3 or sac")
    if task.runtime.ranks.size > 1 and not isinstance(agent, DQNSettings | TD3Settings | SACSettings):
        raise GpusimError(f"agent={agent.name} trains in one process; drop torchrun, or choose dqn, td3 or sac")


def _build(task: AgentEnv, settings: RunSettings, resuming: bool) -> Learner:
    agent, path = settings.agent, settings.train.demonstrations
    off_policy: OffPolicyAgent
    match agent:
        case PPOSettings():
            return PPOLearner(task, agent)
        case PGSettings():
            return PGLearner(task, agent)
        case MBMPOSettings():
            return MBMPOLearner(task, agent)
        case BPTTSettings():
            return _bptt(task, agent, settings)
        case BCSettings():
            if path is None:
                raise GpusimError("agent=bc learns from a file; add train.demonstrations=FILE (see `gpusim record`)")
            return BCLearner(task, agent, Demonstrations.load(Path(path), task.env))
        case DQNSettings():
            # A random release takes a whole cold start to undo, so epsilon is a probability per cold start.
            steps = 1 + task.env.spec.cold_start
            agent = replace(
                agent, initial_epsilon=agent.initial_epsilon / steps, final_epsilon=agent.final_epsilon / steps
            )
            off_policy = DQNAgent(task, agent)
        case TD3Settings():
            off_policy = TD3Agent(task, agent)
        case SACSettings():
            off_policy = SACAgent(task, agent)
        case OwnAgentSettings():
            with seeded_weights(task.seed):
                own = construct(agent.plugin, task, agent)
            if not isinstance(own, OffPolicyAgent):
                if path is not None or settings.buffer.plugin is not None:
                    raise GpusimError(f"{agent.name} is no OffPolicyAgent; remove the buffer and train.demonstrations")
                return own
            if not isinstance(getattr(own, "deployed", None), nn.Module):
                raise GpusimError(f"{agent.name} has no actor; set self.actor to a module from features to actions")
            off_policy = own.to(task.device)
    if agent.offline:
        assert path is not None
        return OfflineLearner(task, off_policy, settings.buffer, Demonstrations.load(Path(path), task.env))
    learner = ReplayLearner(task, off_policy, settings.buffer)
    if path is not None and not resuming:
        learner.warm_start(Demonstrations.load(Path(path), task.env))
    return learner


def _bptt(task: AgentEnv, agent: BPTTSettings, settings: RunSettings) -> Learner:
    """Build BPTT, and warn if it will make few updates. Its window spans cold starts, which short steps make long."""
    spec, train = task.env.spec, settings.train
    if not spec.model.service.is_differentiable:
        raise GpusimError("agent=bptt needs the gradient of env=inference or env=llm; for this env choose agent=dqn")
    constraint = Constraint(Problem.of_spec(settings, task.runtime, spec)) if settings.learns_slo else None
    learner = BPTTLearner(task, agent, constraint)
    if train.max_seconds is None and (updates := -(-train.total_steps // learner.transitions)) < FEW_UPDATES:
        log.warning(f"agent=bptt will make only {updates} update(s); raise train.total_steps, or lower env.num_envs")
    return learner


def own_network(saved: dict[str, Any], problem: Problem) -> nn.Module | None:
    """Build the network of a saved policy that had its own, from the agent that the command names, or return None."""
    agent = problem.settings.agent
    if saved["architecture"] is not None or not isinstance(agent, OwnAgentSettings):
        return None
    settings = replace(problem.settings, buffer=BufferSettings(capacity=1), train=TrainSettings())
    return build_learner(AgentEnv.of(problem.make_env(for_user=True), agent), settings).policy.actor
