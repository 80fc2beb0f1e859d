version: 1
iteration_s: 0.01577
prompt_token_s: 5.895e-05
decode_request_s: 2.236e-05
context_token_s: 2.206e-08
prompt_quadratic_s: 1.962e-09
ttft_overhead_s: 0.03309
kv_cache_tokens: 557056
max_num_seqs: 1024
max_num_batched_tokens: 16384
gpus_per_replica: 1
runs: 15
held_out: every 4th load of each shape
held_out_error:
  tpot_s:
    points: 15
    median: 0.0109
    worst: 0.0771
  ttft_s:
    points: 15
    median: 0.0537
    worst: 0.5947
cache_is_a_minimum: true
measurements: ai-dynamo/aiconfigurator 095f58a, Apache-2.0; Llama-3.1-70B in FP8 on vLLM, on one B200
