# @package _global_
# This is tide, with a regime that policies must infer from the arrivals.
defaults:
  - tide

env:
  preset: tide_hidden
  regime_visible: false
