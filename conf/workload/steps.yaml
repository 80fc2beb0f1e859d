defaults:
  - base

kind: steps
