# @package _global_
# Back-propagation through the fluid model.
defaults:
  - base_bptt

train:
  total_steps: 20_000_000
