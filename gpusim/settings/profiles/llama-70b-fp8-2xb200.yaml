version: 1
iteration_s: 0.01008
prompt_token_s: 4.593e-05
decode_request_s: 2.949e-05
context_token_s: 1.016e-08
prompt_quadratic_s: 9.437e-11
ttft_overhead_s: 0.03129
kv_cache_tokens: 557056
max_num_seqs: 1024
max_num_batched_tokens: 16384
gpus_per_replica: 2
runs: 15
held_out: every 4th load of each shape
held_out_error:
  tpot_s:
    points: 15
    median: 0.0076
    worst: 0.0289
  ttft_s:
    points: 15
    median: 0.0471
    worst: 0.1419
cache_is_a_minimum: true
measurements: ai-dynamo/aiconfigurator 095f58a, Apache-2.0; Llama-3.1-70B in FP8 on vLLM, on two B200
