# The defaults and their meanings are in gpusim/settings. The files here hold only what differs from them.
defaults:
  - base
  - workload: poisson
  - buffer: replay
  - agent: dqn
  - env: medium
  - optional agent_on_env: ${agent}-${env}
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${sweep_folder:${out},runs/${now:%Y%m%d-%H%M%S}-sweep}
    subdir: ${hydra.job.num}
  job:
    chdir: false
  job_logging:
    version: 1
    root: null
    disable_existing_loggers: false
