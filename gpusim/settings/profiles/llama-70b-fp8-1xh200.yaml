version: 1
iteration_s: 0.02048
prompt_token_s: 0.0001324
decode_request_s: 3.659e-05
context_token_s: 7.561e-08
prompt_quadratic_s: 1.132e-10
ttft_overhead_s: 0.01947
kv_cache_tokens: 323945
max_num_seqs: 1024
max_num_batched_tokens: 8192
gpus_per_replica: 1
runs: 15
held_out: every 4th load of each shape
held_out_error:
  tpot_s:
    points: 15
    median: 0.0121
    worst: 0.222
  ttft_s:
    points: 15
    median: 0.0222
    worst: 0.8613
measurements: ai-dynamo/aiconfigurator 095f58a, Apache-2.0; Llama-3.1-70B in FP8 on vLLM, on one H200
