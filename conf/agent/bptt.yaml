# @package _global_
# This agent back-propagates the cost through the fluid model.
defaults:
  - base_bptt

train:
  total_steps: 20_000_000
