version: 1
iteration_s: 0.01647
prompt_token_s: 5.02e-05
decode_request_s: 5.025e-05
context_token_s: 6.517e-08
prompt_quadratic_s: 1.696e-09
ttft_overhead_s: 0.03352
kv_cache_tokens: 299106
max_num_seqs: 1024
max_num_batched_tokens: 8192
gpus_per_replica: 2
runs: 15
held_out: every 4th load of each shape
held_out_error:
  tpot_s:
    points: 12
    median: 0.0141
    worst: 0.1037
  ttft_s:
    points: 12
    median: 0.0289
    worst: 0.2623
measurements: ai-dynamo/aiconfigurator 095f58a, Apache-2.0; Llama-3.1-70B in FP8 on vLLM, on two H100
