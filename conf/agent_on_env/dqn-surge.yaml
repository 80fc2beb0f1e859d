# @package _global_
# Rare actions need a high learning rate to be learned, and a low one at the end to settle.
agent:
  learning_rate: 6e-3
  final_learning_rate_share: 0.002
  final_epsilon: 0.015
