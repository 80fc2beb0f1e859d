# @package _global_
# Short requests share the slots of a GPU.
defaults:
  - override /workload: daily
  - override /agent: bptt

assumed: [env.cold_start_s, env.slots_per_gpu, env.min_gpus, env.max_gpus, env.gpu_hour_price]

env:
  preset: inference
  kind: inference
  step_s: 15
  window_s: 7200
  job_arrival_rate: 100
  cold_start_s: 180
  slots_per_gpu: 16
  min_gpus: 1
  max_gpus: 256
  gpu_hour_price: 2.5
  wait_hour_penalty: 0.5
