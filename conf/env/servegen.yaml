# @package _global_
# One policy must serve many of ServeGen's services and fleets, and is scored on services that it never saw.
defaults:
  - inference
  - override /workload: trace

assumed: []

env:
  preset: servegen
  cold_start_s: {low: 60, high: 300}
  metric_delay_s: {low: 15, high: 60}
  max_gpus: 2048

workload:
  paths: ServeGen/data/language
  mean_rate: 200
  scale: {low: 0.5, high: 1.5}
  duration_s: {low: 1, high: 3}
  test_days: 4
  time_column: 0
  time_unit: s
  value_column: 1
  values: rate
  arrival_cv_column: 2
  zeros_are_gaps: true
  gaps: interpolate
  # A service is found by its path in ServeGen, or else by a flat name. The order decides which are held out.
  services:
    - m-small/chunk-5-trace.csv|chunk-5-trace.csv
    - m-mid/chunk-101-trace.csv
    - m-mid/chunk-14-trace.csv  # held out
    - m-mid/chunk-30-trace.csv
    - m-mid/chunk-60-trace.csv
    - m-mid/chunk-93-trace.csv
    - m-small/chunk-14-trace.csv  # held out
    - m-small/chunk-26-trace.csv
    - m-small/chunk-27-trace.csv
    - m-small/chunk-8-trace.csv
    - m-large/chunk-100-trace.csv|m-large-100.csv  # held out
    - m-large/chunk-112-trace.csv|m-large-112.csv
    - m-large/chunk-142-trace.csv|m-large-142.csv
    - m-large/chunk-15-trace.csv|m-large-15.csv
    - m-large/chunk-20-trace.csv|m-large-20.csv  # held out
    - m-large/chunk-21-trace.csv|m-large-21.csv
    - m-large/chunk-34-trace.csv|m-large-34.csv
    - m-large/chunk-41-trace.csv|m-large-41.csv
    - m-large/chunk-48-trace.csv|m-large-48.csv  # held out
    - m-large/chunk-56-trace.csv|m-large-56.csv
    - m-large/chunk-66-trace.csv|m-large-66.csv
    - m-large/chunk-78-trace.csv|m-large-78.csv
    - m-large/chunk-82-trace.csv|m-large-82.csv  # held out
    - m-large/chunk-91-trace.csv|m-large-91.csv
    - m-mid/chunk-103-trace.csv|m-mid-103.csv
    - m-mid/chunk-105-trace.csv|m-mid-105.csv
    - m-mid/chunk-18-trace.csv|m-mid-18.csv  # held out
    - m-mid/chunk-31-trace.csv|m-mid-31.csv
    - m-mid/chunk-41-trace.csv|m-mid-41.csv
    - m-mid/chunk-48-trace.csv|m-mid-48.csv
    - m-mid/chunk-5-trace.csv|m-mid-5.csv  # held out
    - m-mid/chunk-53-trace.csv|m-mid-53.csv
    - m-mid/chunk-54-trace.csv|m-mid-54.csv
    - m-mid/chunk-55-trace.csv|m-mid-55.csv
    - m-mid/chunk-58-trace.csv|m-mid-58.csv  # held out
    - m-mid/chunk-84-trace.csv|m-mid-84.csv
    - m-mid/chunk-92-trace.csv|m-mid-92.csv
    - m-mid/chunk-95-trace.csv|m-mid-95.csv
    - m-mid/chunk-99-trace.csv|m-mid-99.csv  # held out
    - m-small/chunk-18-trace.csv|m-small-18.csv
    - m-small/chunk-31-trace.csv|m-small-31.csv
    - m-small/chunk-36-trace.csv|m-small-36.csv
    - m-small/chunk-39-trace.csv|m-small-39.csv  # held out
