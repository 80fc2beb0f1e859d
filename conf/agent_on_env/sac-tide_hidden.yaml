# @package _global_
defaults:
  - sac-tide
