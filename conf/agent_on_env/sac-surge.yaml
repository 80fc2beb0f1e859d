# @package _global_
# Exploration noise costs more on surge and tide, since a released GPU takes a cold start to come back.
agent:
  learning_rate: 6e-3
  initial_entropy: -0.5
  final_entropy: -2.0
