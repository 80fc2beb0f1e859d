# @package _global_
# Exploration noise costs more on surge and tide, since a released GPU takes a cold start to come back.
agent:
  learning_rate: 6e-3
  stddev: 0.2
