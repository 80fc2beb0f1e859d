# @package _global_
# A hidden regime needs memory. A surge is seen late, so the queue grows long, and the best fleet lies far below the
# anchor. The noise shrinks as the reach grows, since it is a share of the reach.
agent:
  encoder: gru
  privileged_critic: true
  reach: 2.0
  stddev: 0.12
  target_noise: 0.015
  discount: 0.93
  learning_rate: 8e-3
  target_rate: 0.03

train:
  total_steps: 5_000_000
