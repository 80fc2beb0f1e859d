# @package _global_
# GPUs have a cold start, and the arrival rate jumps between two regimes without warning.
defaults:
  - override /agent: td3

env:
  preset: surge
  max_steps: 100
  initial_gpus: 1
  max_gpus: 24
  cold_start_s: 2
  job_revenue: 5.0
  regime_rates: [3, 12]
  regime_transitions:
    - [0.95, 0.05]
    - [0.1, 0.9]
