"""Demand: what arrives and when. It never depends on what a policy does."""
