defaults:
  - base

kind: trace
