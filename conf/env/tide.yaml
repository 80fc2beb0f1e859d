# @package _global_
# GPUs have a cold start, and the arrival rate cycles through low, rising, high and falling regimes.
defaults:
  - override /agent: td3

env:
  preset: tide
  max_steps: 100
  initial_gpus: 1
  max_gpus: 24
  cold_start_s: 2
  job_revenue: 5.0
  regime_rates: [2, 6, 14, 6]
  regime_transitions:
    - [0.9, 0.1, 0, 0]
    - [0, 0.6, 0.4, 0]
    - [0, 0, 0.85, 0.15]
    - [0.3, 0, 0, 0.7]
