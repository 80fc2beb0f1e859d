# @package _global_
# A language model runs on replicas that batch continuously.
defaults:
  - override /workload: daily
  - override /agent: bptt

assumed: [env.cold_start_s, env.min_gpus, env.max_gpus, env.gpu_hour_price]

env:
  preset: llm
  kind: llm
  step_s: 15
  window_s: 7200
  job_arrival_rate: 100
  cold_start_s: 180
  min_gpus: 1
  max_gpus: 256
  gpu_hour_price: 2.5
  wait_hour_penalty: 0.02

eval:
  replay_requests: 5000000
