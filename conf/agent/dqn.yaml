# @package _global_
# This DQN is double and duelling.
defaults:
  - base_dqn

train:
  total_steps: 1_500_000
