"""Rule-based autoscalers, batched so that every cluster can hold different settings."""
