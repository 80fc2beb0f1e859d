# @package _global_
defaults:
  - td3-tide
