# This buffer samples in proportion to priorities. beta rises to 1 over the run.
defaults:
  - base

_target_: gpusim.PrioritizedReplayBuffer
alpha: 0.6
beta: 0.4
