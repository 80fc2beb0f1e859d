# @package _global_
defaults:
  - sac-surge
