# @package _global_
# PPO trains through rsl_rl's own runner.
defaults:
  - base_ppo

train:
  total_steps: 4_000_000
