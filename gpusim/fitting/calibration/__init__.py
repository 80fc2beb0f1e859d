"""This package fits a serving profile to the benchmarks of an LLM engine."""
