"""From benchmarks of an LLM engine to a serving profile."""
