"""The best possible policy, where it can be computed exactly."""
