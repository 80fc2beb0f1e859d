preset: easy
max_steps: 50
initial_budget: 1000
job_arrival_rate: 2
initial_gpus: 1
job_revenue: 5.0
