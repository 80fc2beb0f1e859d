# @package _global_
# Behaviour cloning learns from train.demonstrations. A step is one sampled transition.
defaults:
  - base_bc

train:
  total_steps: 4_000_000
