# @package _global_
# Spiky services need several times their load in reserve, and the task already spreads the loads.
agent:
  reach: 8
  load_spread: 1
