# @package _global_
defaults:
  - dqn-surge
