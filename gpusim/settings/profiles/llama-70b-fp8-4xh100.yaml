version: 1
iteration_s: 0.01111
prompt_token_s: 4.453e-05
decode_request_s: 5.041e-05
context_token_s: 2.879e-08
prompt_quadratic_s: 6.269e-11
ttft_overhead_s: 0.01531
kv_cache_tokens: 557056
max_num_seqs: 1024
max_num_batched_tokens: 8192
gpus_per_replica: 4
runs: 15
held_out: every 4th load of each shape
held_out_error:
  tpot_s:
    points: 15
    median: 0.0167
    worst: 0.0767
  ttft_s:
    points: 15
    median: 0.0299
    worst: 0.0863
cache_is_a_minimum: true
measurements: ai-dynamo/aiconfigurator 095f58a, Apache-2.0; Llama-3.1-70B in FP8 on vLLM, on four H100
