# @package _global_
defaults:
  - dqn-tide
