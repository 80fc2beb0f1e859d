# @package _global_
# Soft actor-critic with a learned temperature.
defaults:
  - base_sac

train:
  total_steps: 1_000_000
