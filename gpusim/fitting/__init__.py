"""Fit a simulated fleet to a real fleet's history, and a serving profile to benchmarks."""
