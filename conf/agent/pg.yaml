# @package _global_
# Policy gradient learns from whole episodes, with a linear baseline.
defaults:
  - base_pg

train:
  total_steps: 4_000_000
