# @package _global_
# Double, duelling DQN.
defaults:
  - base_dqn

train:
  total_steps: 1_500_000
