version: 1
iteration_s: 0.006587
prompt_token_s: 1.934e-05
decode_request_s: 2.755e-05
context_token_s: 4.197e-08
prompt_quadratic_s: 1.036e-09
ttft_overhead_s: 0.01031
kv_cache_tokens: 467196
max_num_seqs: 1024
max_num_batched_tokens: 8192
gpus_per_replica: 1
runs: 149
held_out: whole request shapes
held_out_error:
  tpot_s:
    points: 139
    median: 0.0313
    worst: 0.4191
  ttft_s:
    points: 139
    median: 0.0649
    worst: 1.4297
  completed_per_s:
    points: 6
    median: 0.0644
    worst: 0.1441
measurements: llm-inferno/model-trainer 047f0ae, Apache-2.0; Llama-3.1-8B on vLLM, GPU not stated
