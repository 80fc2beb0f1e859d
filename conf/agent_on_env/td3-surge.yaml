# @package _global_
# Noise costs more there, since a released GPU takes a cold start to come back.
agent:
  learning_rate: 6e-3
  stddev: 0.2
