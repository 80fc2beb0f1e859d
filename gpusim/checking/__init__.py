"""Holding the simulation against a real fleet's history."""
