"""Faces for other libraries. They show the features, take the codec's actions in [-1, 1], and pay the env's reward."""

FEATURE_LIMIT = 100.0  # no feature can reach it: those of fleets are logarithms of float32 values
