applications:
  - name: chat
    import_path: chat:app
    runtime_env: {env_vars: {HF_TOKEN: abc}}
    deployments:
      - name: Chat
        max_ongoing_requests: 16
        ray_actor_options: {num_gpus: 2}
        autoscaling_config: {min_replicas: 1, initial_replicas: 2, max_replicas: 30, metrics_interval_s: 20}
