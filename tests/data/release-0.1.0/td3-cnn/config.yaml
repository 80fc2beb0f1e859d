format_version: 1
seed: 0
device: cpu
compile: auto
out: td3-cnn
resume: null
run: null
split: test
policies: []
plugins: {}
current: null
current_signal: null
env:
  kind: inference
  num_envs: 4
  sampler: torch
  step_s: 15.0
  max_steps: 30.0
  window_s: 7200.0
  initial_budget: 9.0
  job_arrival_rate: 100.0
  cold_start_s: 180.0
  slots_per_gpu: 16
  min_gpus: 1
  max_gpus: 256
  initial_gpus: null
  queue_limit: null
  drop_wait_s: 300.0
  job_revenue: 0.0
  gpu_hour_price: 2.5
  wait_hour_penalty: 0.5
  gpu_step_price: 2.5
  wait_step_penalty: 1.0
workload:
  kind: daily
  scale: 1.0
  test_days: null
  days: 0.1
  shape_seed: 0
  daily_swing: 0.6
  weekend_dip: 0.3
  peak: 3.0
  every_s: 7200.0
  lasts_s: 600.0
  plugin: null
  duration_s: null
  durations: null
  duration_sigma: 1.0
  job_gpus: null
  path: null
  time_column: null
  time_unit: null
  date_order: null
  time_zone: null
  decimal: null
  duration_column: null
  duration_unit: null
  gpus_column: null
  tokens_in_column: null
  tokens_out_column: null
  tokens_in_per_s: null
  tokens_out_per_s: null
  value_column: null
  values: null
  series: null
  bin_s: null
  gaps: null
  zeros_are_gaps: false
buffer:
  capacity: 8
agent:
  hidden:
  - 8
  reach: 1.0
  discount: null
  learning_rate: 0.002
  final_learning_rate_share: 0.02
  encoder: cnn
  batch_size: 16
  updates_per_step: 4
  n_steps: 1
  target_rate: 0.05
  random_share: 0.002
  warm_start_updates: 500
  name: td3
  stddev: 0.4
  final_scale: 0.25
  scale_schedule: null
  target_noise: 0.03
  policy_delay: 2
train:
  total_steps: 80
  max_seconds: null
  log_lines: 1
  checkpoint_s: 30.0
  demonstrations: null
eval:
  episodes: 16
  draws: 1
  warm_up_s: null
slo:
  p95_wait_s: null
rules:
  static:
    gpus: null
  queue:
    extra_gpus: null
  hpa:
    min_replicas: null
    max_replicas: null
    metric:
      signal: concurrency
      type: AverageValue
      aggregate: sum
      target: null
      activation_threshold: 0.0
    other_metrics: []
    behavior: null
  keda:
    min_replica_count: null
    max_replica_count: null
    idle_replica_count: null
    polling_interval: 30
    cooldown_period: 300
    initial_cooldown_period: 0
    metric:
      signal: concurrency
      type: AverageValue
      aggregate: sum
      target: null
      activation_threshold: 0.0
    other_metrics: []
    behavior: null
  kpa:
    min_scale: null
    max_scale: null
    metric: concurrency
    target: null
    container_concurrency: 0
    target_utilization_percentage: 70.0
    window: 60.0
    panic_window_percentage: 10.0
    panic_threshold_percentage: 200.0
    scale_down_delay: 0.0
    activation_scale: 1
    scale_to_zero_pod_retention_period: 0.0
    max_scale_up_rate: 1000.0
    max_scale_down_rate: 2.0
    enable_scale_to_zero: true
    scale_to_zero_grace_period: 30.0
  ray_serve:
    min_replicas: null
    max_replicas: null
    target_ongoing_requests: null
    upscale_delay_s: 30.0
    downscale_delay_s: 600.0
    downscale_to_zero_delay_s: null
    look_back_period_s: 30.0
    aggregation_function: mean
    upscaling_factor: 1.0
    downscaling_factor: 1.0
  predictive:
    min_gpus: null
    smoothing_s: 30.0
    trend_s: 900.0
    trend_share: 0.5
    headroom: 0.15
    spare_gpus: 0.0
    backlog_s: 600.0
    release_s: 300.0
tune:
  candidates: 1024
record:
  policy: optimal
  steps: 512
