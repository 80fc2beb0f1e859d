preset: hard
max_steps: 200
initial_budget: 500
job_arrival_rate: 12
initial_gpus: 1
job_revenue: 5.0
