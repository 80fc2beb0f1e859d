# @package _global_
# Model-based meta-policy optimisation spends computation to save real transitions, so it collects few at a time.
defaults:
  - base_mbmpo

env:
  num_envs: 16

train:
  total_steps: 12_000
