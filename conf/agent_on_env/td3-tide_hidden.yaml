# @package _global_
defaults:
  - td3-surge_hidden
