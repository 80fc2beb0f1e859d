# @package _global_
# This is surge, with a regime that policies must infer from the arrivals.
defaults:
  - surge

env:
  preset: surge_hidden
  regime_visible: false
