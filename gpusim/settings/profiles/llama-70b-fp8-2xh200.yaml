version: 1
iteration_s: 0.01329
prompt_token_s: 7.261e-05
decode_request_s: 2.967e-05
context_token_s: 3.725e-08
prompt_quadratic_s: 1.326e-10
ttft_overhead_s: 0.02355
kv_cache_tokens: 557056
max_num_seqs: 1024
max_num_batched_tokens: 8192
gpus_per_replica: 2
runs: 15
held_out: every 4th load of each shape
held_out_error:
  tpot_s:
    points: 15
    median: 0.0261
    worst: 0.1539
  ttft_s:
    points: 15
    median: 0.0312
    worst: 0.1034
cache_is_a_minimum: true
measurements: ai-dynamo/aiconfigurator 095f58a, Apache-2.0; Llama-3.1-70B in FP8 on vLLM, on two H200
