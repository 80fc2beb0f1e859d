defaults:
  - base

kind: daily
