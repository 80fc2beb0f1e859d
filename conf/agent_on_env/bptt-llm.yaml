# @package _global_
# The run is shorter, since a step of llm costs four times as much as one of inference.
train:
  total_steps: 6_000_000
