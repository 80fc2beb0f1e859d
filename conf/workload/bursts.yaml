defaults:
  - base

kind: bursts
