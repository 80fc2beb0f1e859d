defaults:
  - base

kind: poisson
