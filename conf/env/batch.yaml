# @package _global_
# Long jobs hold whole GPUs, and start in order of arrival.
defaults:
  - override /workload: daily

assumed: [env.cold_start_s, env.max_gpus, env.gpu_hour_price]

env:
  preset: batch
  kind: batch
  step_s: 300
  window_s: 172800
  job_arrival_rate: 0.002
  cold_start_s: 300
  min_gpus: 0
  max_gpus: 128
  gpu_hour_price: 2.5
  wait_hour_penalty: 2.5

# Fewer candidates are tried, since a step costs time for every GPU of every candidate.
tune:
  candidates: 256
