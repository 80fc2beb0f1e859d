"""Adapters for other RL libraries. They show the features, and take actions in [-1, 1] or discrete ones."""

FEATURE_LIMIT = 100.0  # No feature can reach this limit, since those of fleets are logarithms of float32 values.
