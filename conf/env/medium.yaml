preset: medium
max_steps: 100
initial_budget: 800
job_arrival_rate: 5
initial_gpus: 1
job_revenue: 5.0
