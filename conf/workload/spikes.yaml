defaults:
  - base

kind: spikes
