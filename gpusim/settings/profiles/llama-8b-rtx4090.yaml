version: 1
iteration_s: 0.01534
prompt_token_s: 9.092e-05
decode_request_s: 9.092e-05
context_token_s: 1.354e-07
prompt_quadratic_s: 0.0
ttft_overhead_s: 0.01
kv_cache_tokens: 41408
max_num_seqs: 256
max_num_batched_tokens: 2048
gpus_per_replica: 1
model: meta-llama/Llama-3.1-8B
requests: 300
held_out: the last 200 of 300 requests
held_out_error:
  tpot_s:
    points: 200
    median: 0.0372
    worst: 0.4401
  ttft_s:
    points: 200
    median: 0.017
    worst: 0.3478
measurements: casys-kaist/LLMServingSim 5daddb2, MIT; vLLM 0.19 on one RTX 4090
