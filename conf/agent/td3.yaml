# @package _global_
# Twin delayed DDPG explores with annealed Gaussian noise.
defaults:
  - base_td3

train:
  total_steps: 1_500_000
