"""Build the learner that the settings name."""

from dataclasses import replace
from pathlib import Path

from gpusim.agents.bc import BCLearner
from gpusim.agents.bptt import BPTTLearner
from gpusim.agents.demonstrations import Demonstrations
from gpusim.agents.dqn import DQNAgent
from gpusim.agents.learner import Learner, Task
from gpusim.agents.mbmpo.learner import MBMPOLearner
from gpusim.agents.off_policy import OffPolicyAgent, OffPolicyLearner
from gpusim.agents.pg import PGLearner
from gpusim.agents.ppo import PPOLearner
from gpusim.agents.sac import SACAgent
from gpusim.agents.td3 import TD3Agent
from gpusim.errors import GpusimError, log
from gpusim.settings.agent import (
    BCSettings,
    BPTTSettings,
    DQNSettings,
    MBMPOSettings,
    OffPolicySettings,
    PGSettings,
    PPOSettings,
    SACSettings,
    TD3Settings,
)
from gpusim.settings.run import RunSettings, TrainSettings

FEW_UPDATES = 100


def build_learner(task: Task, settings: RunSettings, resuming: bool = False) -> Learner:
    agent, path = settings.agent, settings.train.demonstrations
    if path is not None and not isinstance(agent, OffPolicySettings | BCSettings):
        raise GpusimError(f"agent={agent.name} cannot use demonstrations; choose dqn, td3, sac or bc")
    if path is not None and isinstance(agent, OffPolicySettings) and agent.encoder == "cnn":
        raise GpusimError("agent.encoder=cnn cannot use demonstrations; remove one of the two")
    if task.runtime.ranks.size > 1 and not isinstance(agent, OffPolicySettings):
        raise GpusimError(f"agent={agent.name} trains in one process; drop torchrun, or choose dqn, td3 or sac")
    off_policy: OffPolicyAgent
    match agent:
        case PPOSettings():
            return PPOLearner(task, agent)
        case PGSettings():
            return PGLearner(task, agent)
        case MBMPOSettings():
            return MBMPOLearner(task, agent)
        case BPTTSettings():
            return _bptt(task, agent, settings.train)
        case BCSettings():
            if path is None:
                raise GpusimError("agent=bc learns from a file; add train.demonstrations=FILE (see `gpusim record`)")
            return BCLearner(task, agent, Demonstrations.load(Path(path), task.env))
        case DQNSettings():
            # A random release takes a whole cold start to undo, so epsilon is a chance per cold start.
            steps = 1 + task.env.model.params.supply.cold_start
            agent = replace(
                agent, initial_epsilon=agent.initial_epsilon / steps, final_epsilon=agent.final_epsilon / steps
            )
            off_policy = DQNAgent(task.num_features, task.codec.levels, agent, task.runtime, task.seed)
        case TD3Settings():
            off_policy = TD3Agent(task.num_features, agent, task.runtime, task.seed)
        case SACSettings():
            off_policy = SACAgent(task.num_features, agent, task.runtime, task.seed)
    learner = OffPolicyLearner(task, off_policy, settings.buffer.capacity)
    if path is not None and not resuming:
        learner.warm_start(Demonstrations.load(Path(path), task.env))
    return learner


def _bptt(task: Task, agent: BPTTSettings, train: TrainSettings) -> Learner:
    """Its window is measured in cold starts, so a fine step leaves a run of the usual length few updates."""
    learner = BPTTLearner(task, agent)
    if train.max_seconds is None and (updates := -(-train.total_steps // learner.transitions)) < FEW_UPDATES:
        log.warning(f"agent=bptt will make only {updates} update(s); raise train.total_steps, or lower env.num_envs")
    return learner
