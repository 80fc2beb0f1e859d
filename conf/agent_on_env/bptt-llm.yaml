# @package _global_
# A step costs four times as much as on inference.
train:
  total_steps: 6_000_000
