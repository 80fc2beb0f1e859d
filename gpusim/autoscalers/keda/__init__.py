"""KEDA's ScaledObject."""
