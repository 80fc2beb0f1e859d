# @package _global_
# Soft actor-critic learns its temperature.
defaults:
  - base_sac

train:
  total_steps: 1_000_000
